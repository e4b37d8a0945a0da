/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * A QUIC flow's Initials go out on every link until the server is heard on one, which keeps the flow.
 * The server cannot be told to forget the other copies; docs/how-it-works.md says what it makes of them.
 */
#pragma once

#include "packet/quic.h"
#include "race/datagram.h"

/* After this long, a datagram that cannot be copied ends a race that nothing has answered. */
#define INITIAL_PATIENCE_US (2 * US_PER_SECOND)

/* For a packet without a flow. Whether its socket has a mapping is asked later. After find_rule(). */
__noinline int may_race_quic(struct __sk_buff *skb, const struct packet *p)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	struct reading reading = {};

	if (!config || !rule || p->kind != KIND_UDP || !needs_mapping(p) ||
	    !has_only_initials(skb, p, &reading))
		return false;
	if ((recall_link(p, rule->affinity) | recall_call(p)) & best_of(config, racing_links(p), p))
		return false;
	return unless_only(datagram_entrants(p, RACED_QUIC), single_link(p)) != 0;
}

/* Ends the race with the flow on the link that it now has. */
__noinline enum outcome end_quic_race(const struct packet *p, struct flow *flow)
{
	struct mapping *mapping;

	if (!p || !flow)
		return IMPOSSIBLE;
	mapping = stored_mapping(&p->key, p->family);
	if (mapping && mapping->lan_port == flow->lan_port &&
	    same_address(&mapping->lan_address, &flow->lan_address))
		mapping->link = flow->link;
	remember_link(p, flow);
	flow->races = RACED_INITIALS;
	return NEXT;
}

/* For a flow that races: sets the packet's `exits`, unless the race is over. */
__noinline enum outcome race_initial(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);
	struct reading client_id = {};
	struct race *race;
	bool is_initial;
	__u32 entrants;

	if (!p || !flow || !config)
		return IMPOSSIBLE;
	race = &flow->race;
	is_initial = has_only_initials(skb, p, &client_id);
	if (!race->entrants && is_initial) {
		find_rule(skb, p);
		find_owner(p);
		entrants = unless_only(datagram_entrants(p, RACED_QUIC), 1 << bounded(flow->link, MAX_LINKS));
		if (entrants)
			*race = new_datagram_race(config, p, entrants, 0, RACED_QUIC);
	}
	if (!race->entrants || race->winner == ALL_REFUSED)
		return end_quic_race(p, flow);
	if (is_initial) {
		/* Each time, as the socket may have given up and begun another connection. */
		race->subject = client_id.hash;
		return leave_by(p, flow, race->entrants, race->owners);
	}
	/*
	 * Even one copy of 0-RTT data is too many: it may run on a loser's server, and the client,
	 * hearing nothing of it, would send it to the winner's too.
	 */
	if ((__s32)age_us(race) < INITIAL_PATIENCE_US || !elect(race, ALL_REFUSED))
		return DROPPED + UNDECIDED;
	return end_quic_race(p, flow);
}

/* What this does not drop is handled like any other packet of its flow. */
__noinline enum outcome judge_quic_answer(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);

	if (!p || !flow || !config || !has_entered(config, &flow->race, flow, p, &p->address[DESTINATION]))
		return NEXT;
	if (flow->race.winner == ALL_REFUSED && flow->link == p->link)
		return end_quic_race(p, flow);
	if (flow->race.winner == NO_WINNER && !is_addressed_to(skb, p, flow->race.subject))
		return DROPPED + UNDECIDED;
	if (!wins(&flow->race, p, RACED_QUIC))
		return DROPPED + LOST_RACE;
	put_on_link(config, flow, p->link, p->family, flow->race.owners);
	return end_quic_race(p, flow);
}
