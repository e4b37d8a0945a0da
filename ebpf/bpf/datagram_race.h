/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What races of DNS queries and of QUIC Initials share. Their flow is opened like any other, on the
 * link that it would have without a race, which claims its port on every link. The race is kept
 * beside it, in `datagram_races`, so that a flow can have many at once and outlives their eviction.
 *
 * A race of several links does not tell the agent that they were asked: a QUIC server answers only
 * one address, and a resolver may serve only one.
 */
#pragma once

#include "datagram.h"
#include "race_finish.h"
#include "race_start.h"

#define NS_PER_MS 1000000LL
#define NS_PER_SECOND (1000 * NS_PER_MS)

static __always_inline __s64 age_of(const struct datagram_race *race)
{
	return bpf_ktime_get_ns() - race->started_ns;
}

static __always_inline bool is_enabled(const struct site *site, const enum raced_protocol protocol)
{
	return contains(site->raced_protocols, protocol);
}

/* Those of `links` whose fixed handicap is the least. No datagram is held for a head start. */
__noinline int least_handicapped(__u32 links)
{
	struct site *config = only_entry(&site);
	__u32 beaten = 0;

	/* The carry tells whether any bit is set, as in top_tier(). */
	for (__u32 link = 0; config && link < MAX_LINKS; link++)
		beaten |= ((config->less_handicapped[link] & links) + ALL_LINKS) >> MAX_LINKS << link;
	return links & ~beaten;
}

/*
 * Returns the links on which to race the packet, or 0 if it is not raced. A race of one, which is
 * not counted, keeps it off a handicapped or demoted link. After find_rule().
 */
__noinline int datagram_entrants(const struct packet *p, __u32 protocol)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	__u32 links;
	int winner;

	if (!config || !rule || !is_raced(rule->algorithm))
		return 0;
	/* Every query is a new race, so racing any would spread the host over the links. */
	if (protocol == RACED_DNS && rule->affinity != BY_FLOW && rule->affinity != SOFT)
		return 0;
	links = racing_links(p);
	/*
	 * A modem that has lost its line may answer queries itself, and a QUIC flow would leave a
	 * dead link in the middle of its handshake. Only the agent keeps this knowledge fresh.
	 */
	if (protocol == RACED_QUIC || agent_is_present())
		links = best_of(config, links, p->family);
	if (rule->algorithm == ADAPTIVE)
		links = links & ~config->demoted ?: links;
	links = least_handicapped(links);
	/* Without the agent, a link that was left out may be the only one that works. */
	winner = protocol == RACED_QUIC ? last_winner_for(p) : -1;
	return winner >= 0 && !contains(links, winner) ? 0 : links;
}

/* A flow needs no race to use its own link. */
static __always_inline __u32 unless_only(__u32 links, __u32 own_link)
{
	return links == 1u << bounded(own_link, MAX_LINKS) ? 0 : links;
}

/* `local` is the packet's end on our side of the link. */
static __always_inline struct datagram_race_key race_key(const struct packet *p,
							 const enum end local, __u16 wan_port,
							 __be16 query)
{
	struct datagram_race_key key = { .flow = KEY_OF(p, local), .query = query };

	key.flow.wan_port = wan_port;
	return key;
}

static __always_inline bool begin_race(const struct datagram_race_key *key, const struct packet *p,
				       __u32 entrants, __u32 subject,
				       const enum raced_protocol protocol)
{
	__u8 owning_links = owner_of(&p->address[SOURCE]).links;
	struct datagram_race race = {
		.started_ns = bpf_ktime_get_ns(),
		.winner = NO_WINNER,
		.subject = subject,
		.entrants = entrants,
		.owners = owning_links,
	};

	if (insert(&datagram_races, key, &race, BPF_ANY))
		return false;
	if (is_several(entrants))
		TALLY(datagram_races[protocol]);
	else
		note_asked(one_of(entrants, 0), p->family);
	return true;
}

/* The race in which a copy left from `address` by `link`, if any. */
static __noinline struct datagram_race *race_entered(const struct datagram_race_key *key,
						     const struct flow *flow, const struct packet *p,
						     const struct address *address)
{
	struct datagram_race *race = bpf_map_lookup_elem(&datagram_races, key);
	struct site *config = only_entry(&site);

	if (!race || !config || !contains(race->entrants, p->link))
		return NULL;
	return same_address(address, contains(race->owners, p->link) ?
					     &flow->lan_address :
					     &uplink_at(config, p->link, p->family)->address) ?
		       race :
		       NULL;
}

/* For a good answer. Returns whether it is the first. */
static __always_inline bool wins(struct datagram_race *race, const struct packet *p,
				 const enum raced_protocol protocol)
{
	__u32 link = bounded(p->link, MAX_LINKS);

	__sync_fetch_and_or(&race->answered, 1 << link);
	if (__sync_val_compare_and_swap(&race->winner, NO_WINNER, link) != NO_WINNER)
		return false;
	if (is_several(race->entrants))
		TALLY(datagram_wins[protocol][link]);
	else
		note_heard(link, p->family);
	return true;
}

/* Ends the race without a winner. Returns false if it had ended already. */
static __always_inline bool call_off(struct datagram_race *race)
{
	return __sync_val_compare_and_swap(&race->winner, NO_WINNER, ALL_REFUSED) == NO_WINNER;
}

/* The kernel would answer it with an ICMP error. Its later fragments go the same way. */
static __noinline int drop_answer(const struct packet *p, enum reason reason)
{
	if (p->fragmented)
		remember_fragment(p, INBOUND, &p->address[DESTINATION], FIRST_LOST_RACE);
	return drop(reason);
}

/* Like refusal_stands(): returns whether to deliver the refusal, which is otherwise counted. */
static __noinline bool datagram_refusal_stands(struct __sk_buff *skb, const struct packet *p,
					       struct datagram_race *race)
{
	__u32 link = bounded(p->link, MAX_LINKS);
	__u32 earlier = __sync_fetch_and_or(&race->refused, 1 << link);
	__u64 now = bpf_ktime_get_ns();
	__u64 since = __sync_val_compare_and_swap(&race->first_refusal_ns, 0, now) ?: now;
	struct event event = { .kind = DATAGRAM_REFUSED, .link = link };
	struct site *config = only_entry(&site);

	if (config && race->winner == NO_WINNER && race->entrants & ~(earlier | 1 << link) &&
	    (__s64)(now - since) < config->refusal_wait_ms * NS_PER_MS * REFUSAL_WAIT_FACTOR) {
		if (!earlier)
			publish_with_frame(skb, p, &event);
		drop_answer(p, REFUSAL_HELD);
		return false;
	}
	if (call_off(race))
		return true;
	drop_answer(p, LOST_RACE);
	return false;
}

/* Not a verdict: the packet is to be translated for the flow's client, whichever its link. */
#define DELIVER (-3)

/* An ICMP error about one of the copies. Returns a verdict, DELIVER or NOT_JUDGED. */
static __always_inline int judge_error(struct __sk_buff *skb, const struct packet *p,
				       const struct packet *quote, const struct flow *flow, __be16 query)
{
	struct datagram_race_key key = race_key(quote, SOURCE, quote->port[SOURCE], query);
	struct datagram_race *race = race_entered(&key, flow, p, &quote->address[SOURCE]);

	if (!race)
		return NOT_JUDGED;
	if (!p->refuses)
		return race->winner == NO_WINNER ? DELIVER : drop(LOST_RACE);
	return datagram_refusal_stands(skb, p, race) ? DELIVER : TC_ACT_SHOT;
}
