/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The first half of a TCP race: open the flow, and copy the SYN to every link. */
#pragma once

#include "choice/links.h"
#include "forward/deliver.h"
#include "packet/reset.h"
#include "race/election.h"
#include "race/sampling.h"
#include "table/ports.h"

/* Whoever bound a socket to a link's address, or translated to it, meant that link. */
static __always_inline bool is_bound(const struct packet *syn)
{
	return syn->owner.is_link_address || !syn->steered;
}

/* Any other SYN from the flow's socket begins a new connection. */
static __always_inline bool repeats_syn(struct site *site, const struct packet *syn, const struct flow *flow)
{
	return flow->client_isn == syn->seq && flow->state != CLOSED &&
	       (flow->state == RACING || !is_stranded(site, flow, syn->family));
}

/*
 * The links that may join a race which nothing has answered. A standby tier does so only if the
 * better links are silent altogether, and not merely toward this destination.
 */
static __noinline __u32 newcomers_for(struct site *site, const struct packet *syn, const struct race *race)
{
	const struct rule *rule = rule_of(syn);
	__u32 working = working_links(site, syn), links, in_use;

	/* Slow is not dead. */
	if (!rule || age_us(race) < (__u32)patience_us(race->entrants & working, syn->family, names_links(rule)))
		return 0;
	links = permitted_links(site, syn, rule);
	in_use = top_tier(site, links, working, syn->family);
	return all_are_silent(race->entrants | in_use, syn->family, false) ? links : in_use;
}

__noinline enum outcome repeat_syn(struct __sk_buff *skb, struct packet *syn, struct flow *flow,
				   __u32 may_copy)
{
	struct site *config = only_entry(&site);

	if (!syn || !flow || !config)
		return IMPOSSIBLE;
	flow->race.retransmitted = true;
	flow->last_seen = syn->now;
	count_packet(skb, syn, flow, OUTBOUND);
	keep_flow(config, syn, flow);
	if (flow->state != RACING)
		return leave_by_own_link(config, syn, flow);
	/* A family's only link has no other to show it up, and may never have led to a host that could be probed. */
	if (!flow->confined && !is_bound(syn) && !is_several(config->usable[bounded(syn->family, 2)]))
		note_destination(syn, 0);
	/* Nothing has answered, so any link may join, unless data has gone out on one link. */
	if (may_copy && !is_bound(syn) && !flow->syn_payload && !syn->key.alias)
		flow->race.entrants |= newcomers_for(config, syn, &flow->race);
	if (!may_copy && is_several(flow->race.entrants))
		return DROPPED + UNDECIDED;
	return leave_by(syn, flow, flow->race.entrants, flow->race.owners);
}

/* The links are chosen only here, so that a retransmitted SYN takes no turn of a round robin. */
__noinline enum outcome draft_race(struct __sk_buff *skb, const struct packet *syn, __u32 may_copy)
{
	struct site *config = only_entry(&site);
	__u32 entrants, trial, started_us = now_us();
	struct flow *flow;

	if (!syn || !config || !(flow = draft_flow(skb, config, syn, RACING)))
		return IMPOSSIBLE;
	entrants = is_bound(syn) ? 1 << one_of(syn->owner.links, syn->link) : entrants_for(syn, may_copy);
	if (!entrants)
		return DROPPED + NO_LINK;
	flow->reported = syn->has_agent && may_report(config, started_us);
	/* The reported races show when a dead link returns, and only the agent can reset a silent one. */
	if (syn->has_agent && !flow->reported)
		entrants = best_of(config, entrants, syn);
	trial = flow->reported && is_several(entrants) ? claim_trial(config, entrants) : 0;
	flow->race = new_race(config, syn, trial ?: entrants, started_us);
	if (!is_bound(syn))
		follow_rule(flow, syn);
	if (trial)
		flow->affinity = BY_FLOW;
	flow->client_isn = flow->client_seq = flow->server_ack = syn->seq;
	/* A fragment does not show how much data follows. */
	flow->syn_payload = syn->fragmented ? 0xffff : syn->payload;
	flow->packets[OUTBOUND] = 1;
	flow->bytes[OUTBOUND] = syn->length;
	return NEXT;
}

/* Returns NEXT unless the SYN's family is lost. The agent then probes for it, and so finds out when it is back. */
__noinline enum outcome refuse_if_hopeless(struct __sk_buff *skb, struct packet *syn)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = syn ? rule_of(syn) : NULL;

	if (!config || !rule || is_bound(syn) || !has_lost_family(config, syn, rule))
		return NEXT;
	syn->key = KEY_OF(syn, SOURCE);
	if (rule->falls_back)
		note_destination(syn, 0);
	return answer_with_reset(skb, syn, OUTBOUND, NO_LINK);
}

/* Sets the SYN's `exits`. */
__noinline enum outcome start_race(struct __sk_buff *skb, struct packet *syn)
{
	struct site *config = only_entry(&site);
	struct flow *flow;
	__u32 entrants, picked;
	bool may_copy;

	if (!syn || !config)
		return IMPOSSIBLE;
	find_owner(syn);
	if (!syn->steered && !contains(syn->owner.links, syn->link))
		return PASS;
	may_copy = read_syn_options(skb, syn) && !syn->payload && !syn->fragmented;
	find_rule(skb, syn);
	if (config->distrust.lost_families)
		TRY(refuse_if_hopeless(skb, syn));
	flow = find_flow(config, syn, SOURCE);
	if (flow && repeats_syn(config, syn, flow))
		return repeat_syn(skb, syn, flow, may_copy);
	if (flow)
		forget(&syn->key, flow, ticket_of(&syn->key, flow));
	TRY(draft_race(skb, syn, may_copy));
	TRY(open_flow(config, syn, syn->port[SOURCE]));
	flow = only_entry(&draft);
	if (!flow)
		return IMPOSSIBLE;
	entrants = flow->race.entrants;
	picked = flow->race.picked ?: entrants;
	if (is_several(entrants))
		TALLY(races);
	/* With no winner to witness it, only this shows that the link leaves SYNs unanswered. */
	if (!is_several(picked) && !is_bound(syn))
		note_asked(one_of(picked, 0), syn->family, SERVICE_TCP, NULL);
	return leave_by(syn, flow, entrants, syn->owner.links);
}

/* The client's RST to a stray ACK, or its half of a simultaneous open. */
static __always_inline enum outcome send_while_racing(struct packet *p, const struct flow *flow)
{
	if (p->payload || p->fragmented)
		return DROPPED + UNDECIDED;
	return leave_by(p, flow, flow->race.entrants, flow->race.owners);
}
