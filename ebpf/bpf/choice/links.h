/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Which links a new flow may take: by its rule, then the tiers, then the links' health. If it is not
 * raced, its affinity or else its algorithm picks one of those. All of it comes after find_rule() and
 * find_owner(), and every result is a set of links.
 */
#pragma once

#include "choice/calls.h"
#include "choice/distrust.h"
#include "choice/grades.h"
#include "choice/liveness.h"
#include "choice/rules.h"

static __always_inline bool is_raced(enum algorithm algorithm)
{
	return algorithm == RACE || algorithm == ADAPTIVE;
}

static __always_inline bool has_strict_affinity(const struct rule *rule)
{
	return rule->affinity != BY_FLOW && rule->affinity != SOFT;
}

static __always_inline __u32 allowed_by(const struct rule *rule)
{
	return rule->falls_back ? ALL_LINKS : rule->links;
}

static __always_inline bool names_links(const struct rule *rule)
{
	return rule->links != ALL_LINKS;
}

/* The operator has put its links in order, which no other rule's flow may overturn. */
static __always_inline bool follows_own_order(const struct rule *rule)
{
	return names_links(rule) && rule->algorithm == FAILOVER;
}

/* Every link that the flow may use at all. A draining one is the last resort. */
static __always_inline __u32 permitted_links(struct site *site, const struct packet *p, const struct rule *rule)
{
	__u32 links = usable_links(site, p->family) & allowed_by(rule) & ~p->wrapper;

	return links & ~site->shunned[bounded(p->family, 2)] ?: links;
}

/* The links that one of `links` is ahead of. `ahead` has a set for each link. */
static __always_inline __u32 behind(const link_set ahead[MAX_LINKS], __u32 links)
{
	const __u64 ones = 0x0101010101010101;
	__u64 sets = 0;

	for (int i = 0; i < 2; i++)
		sets |= (__u64)bpf_ntohl(((const word *)ahead)[i]) << 32 * (1 - i);
	/* All eight at once: the top bit of each byte that is not empty, and then those bits in a row. */
	sets &= links * ones;
	sets = (((sets & 0x7f * ones) + 0x7f * ones) | sets) >> 7 & ones;
	return sets * 0x8040201008040201 >> 56;
}

/* Those of `links` that no `working` one among them outranks. */
static __always_inline __u32 top_tier(struct site *site, __u32 links, __u32 working, __u32 family)
{
	return links & ~behind(site->outranking[bounded(family, 2)], links & working);
}

/* A link believed dead races too, as it costs one SYN and shows at once when the link returns. */
__noinline int racing_links(const struct packet *p)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	__u32 links, healthy;

	if (!config || !rule)
		return 0;
	links = permitted_links(config, p, rule);
	healthy = links & working_links(config, p);
	if (healthy & rule->links || !healthy)
		links = links & rule->links ?: links;
	links = top_tier(config, links, healthy, p->family);
	/* Without the agent, nothing would ever let a benched link back in. */
	if (p->has_agent)
		links = links & ~config->benched[bounded(p->family, 2)] ?: links;
	if (is_dns_stream(p, DESTINATION) && !has_strict_affinity(rule))
		links = links & healthy & links_to_resolver(p) ?: links;
	return links;
}

struct shares {
	__u16 of[MAX_LINKS];
};

/* Splits the range of `ticket` among `links` by their shares, and returns the link that holds it. */
static __always_inline int draw_link(const struct shares *shares, __u32 links, __u32 ticket)
{
	__u32 total = 0, drawn = 0;
	__s64 left;

#pragma nounroll
	for (__u32 link = 0; link < MAX_LINKS; link++)
		total += shares->of[link] * bounded(links >> link, 2);
	left = (__u64)ticket * total >> 32;
#pragma nounroll
	for (__u32 link = 0; link < MAX_LINKS; link++) {
		left -= shares->of[link] * bounded(links >> link, 2);
		drawn += left >= 0;
	}
	return one_of(links, drawn);
}

/* Multiples of this lie evenly spread over the 32-bit numbers, however few of them one takes. */
#define GOLDEN_STEP 0x9e3779b9u

/* For the algorithms that spread flows over the links. Each call takes a round robin's turn. */
__noinline int pick_link(const struct packet *p, __u32 links)
{
	struct shares shares = { { 1, 1, 1, 1, 1, 1, 1, 1 } };
	struct site *config = only_entry(&site);
	struct rule *rule = p ? rule_of(p) : NULL;
	__u32 ticket = bpf_get_prandom_u32(), count = count_bits(links);

	if (!config || !rule || !count)
		return 0;
	if (rule->algorithm == ROUND_ROBIN || rule->algorithm == WEIGHTED) {
		/* With one count, a DNS query before each connection would put them all on one link. */
		__u32 turn = __sync_fetch_and_add(&rule->turns[p->kind == KIND_TCP], 1);

		ticket = turn % count * (~0u / count) + ~0u / count / 2;
		if (rule->algorithm == WEIGHTED) {
			__builtin_memcpy(&shares, config->weights, sizeof(shares));
			ticket = turn * GOLDEN_STEP;
		}
	} else if (rule->algorithm != RANDOM) {
		struct pair_key pair = { p->address[SOURCE], p->address[DESTINATION] };
		struct odds *learned_odds = bpf_map_lookup_elem(&odds, &pair);

		if (learned_odds)
			__builtin_memcpy(&shares, learned_odds, sizeof(shares));
	}
	return 1 << draw_link(&shares, links, ticket);
}

/* The links among which one is picked: those that work, or else are alive, if there are any. */
static __always_inline __u32 best_of(struct site *site, __u32 links, const struct packet *p)
{
	return links & working_links(site, p) ?: links & healthy_links(site, p->family) ?: links;
}

/* For when the agent is away, and the races are the only news of which link works. */
__noinline int last_winner_for(const struct packet *p)
{
	struct learned *facts = only_entry(&learned);
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	__u32 link, links, better;

	if (!config || !facts || !rule)
		return 0;
	link = bounded(facts->last_winner[bounded(p->family, 2)], MAX_LINKS);
	links = permitted_links(config, p, rule) & rule->links;
	better = is_raced(rule->algorithm) ? outranking(config, link, p->family) : ~(1 << link);
	return contains(links, link) && all_seem_dead(links & better, p->family) ? 1 << link : 0;
}

/* The first of `links` in the rule's order. */
__noinline int first_in_order(const struct packet *p, __u32 links)
{
	const struct rule *rule = p ? rule_of(p) : NULL;

	for (int place = 0; rule && place < MAX_LINKS; place++)
		if (contains(links, bounded(rule->order[place], MAX_LINKS)))
			return 1 << bounded(rule->order[place], MAX_LINKS);
	return 1 << one_of(links, 0);
}

/* All that can be said of a flow that is not raced without changing anything. */
struct shortlist {
	enum basis basis;
	__u32 links; /* several only for BASIS_DRAW */
};

static __always_inline struct shortlist shortlist_for(const struct packet *p, struct site *config,
						      const struct rule *rule)
{
	__u32 links = best_of(config, racing_links(p), p), remembered = 0, best, winner, preferred;
	enum service service = service_of(p->protocol, p->port[DESTINATION]);
	enum basis basis;

	if (!links)
		return (struct shortlist){ BASIS_NO_LINK, 0 };
	links = links & ~config->distrust.lying ?: links;
	best = p->has_agent && is_raced(rule->algorithm) ? (__u32)best_graded(p, links & ~config->demoted ?: links) : links;
	winner = p->has_agent ? 0 : last_winner_for(p);
	if (rule->affinity == SOFT && service <= SERVICE_UDP && !follows_own_order(rule))
		remembered = links & recall_call(p);
	if (remembered && (!winner || !all_seem_dead(remembered, p->family)))
		return (struct shortlist){ BASIS_CALL, remembered };
	/* A head start means nothing to an algorithm that has no race. UDP but DNS follows TCP all the same. */
	if (rule->affinity != SOFT || (service == SERVICE_UDP && !follows_own_order(rule)) ||
	    (service == SERVICE_TCP && is_raced(rule->algorithm)))
		remembered = links & recall_link(p, rule->affinity);
	if (rule->affinity == SOFT && remembered & ~best)
		remembered &= recall_recent_link(p) & ~poor_links(p->family);
	if (remembered && (!winner || !all_seem_dead(remembered, p->family)))
		return (struct shortlist){ BASIS_AFFINITY, remembered };
	if (winner)
		return (struct shortlist){ BASIS_LAST_WINNER, winner };
	if (rule->algorithm == FAILOVER)
		return (struct shortlist){ BASIS_FAILOVER, first_in_order(p, links) };
	if (!is_raced(rule->algorithm))
		return (struct shortlist){ BASIS_DRAW, links };
	preferred = bounded(config->preferred[bounded(p->family, 2)], MAX_LINKS);
	basis = best == links ? BASIS_PREFERRED : BASIS_MEASURED;
	best = best & p->owner.links ?: best;
	if (contains(best, preferred))
		return (struct shortlist){ basis, 1 << preferred };
	return (struct shortlist){ basis, first_in_order(p, best & ~config->demoted ?: best) };
}

/* The link for traffic that is not raced, if there is any. */
__noinline int single_link(const struct packet *p)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	struct shortlist list;

	if (!config || !rule)
		return 0;
	list = shortlist_for(p, config, rule);
	return list.basis == BASIS_DRAW ? (__u32)pick_link(p, list.links) : list.links;
}

/* The links that a SYN is copied to. */
static __always_inline __u32 entrants_for(const struct packet *syn, __u32 may_copy)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = rule_of(syn);
	__u32 links, dead, remembered, link;

	if (!config || !rule)
		return 0;
	links = may_copy ? racing_links(syn) : 0;
	dead = links & ~working_links(config, syn);
	if (may_copy && is_raced(rule->algorithm)) {
		if (!has_strict_affinity(rule))
			return links;
		remembered = recall_link(syn, rule->affinity);
		return links & remembered & ~dead ? remembered | dead : links;
	}
	link = single_link(syn);
	return link ? link | dead : 0;
}

/* Its client had better try the other family. A flow that must not be probed for is its link's only test. */
static __always_inline bool has_lost_family(struct site *site, const struct packet *syn, const struct rule *rule)
{
	return syn->has_agent && contains(site->distrust.lost_families, syn->family) &&
	       (rule->falls_back || !permitted_links(site, syn, rule));
}

/* Gives a flow, which may have its link already, what it needs to know of its rule. */
static __always_inline void follow_rule(struct flow *flow, const struct packet *p)
{
	const struct rule *rule = rule_of(p);

	if (!rule)
		return;
	flow->label = label_of(p);
	flow->choices = rule->links;
	flow->algorithm = rule->algorithm;
	flow->affinity = rule->affinity;
	flow->confined = !rule->falls_back;
	flow->exemptions |= rule->exempts ? BY_RULE : 0;
}
