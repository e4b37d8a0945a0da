/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The one election behind the races of SYNs, DNS queries and QUIC Initials. The first good answer
 * wins. A refusal counts only once every link has refused, or the others have had their time.
 */
#pragma once

#include "choice/distrust.h"
#include "choice/liveness.h"
#include "table/flows.h"

/* After find_owner(). */
static __always_inline struct race new_race(struct site *site, const struct packet *p, __u32 entrants,
					    __u32 started_us)
{
	return (struct race){
		.started_us = started_us,
		.winner = NO_WINNER,
		.entrants = entrants,
		.owners = p->owner.links,
		.picked = entrants & working_links(site, p),
	};
}

static __always_inline __u32 age_us(const struct race *race)
{
	return now_us() - race->started_us;
}

/* Whether a copy left from `address` by the packet's link. */
static __always_inline bool has_entered(struct site *site, const struct race *race,
					const struct flow *flow, const struct packet *p,
					const struct address *address)
{
	if (!contains(race->entrants, p->link))
		return false;
	return contains(race->owners, p->link) ?
		       same_address(address, &flow->lan_address) :
		       same_address(address, address_on(site, &flow->lan_address, flow->label, p->link, p->family));
}

/* Notes the packet's link among those with this kind of answer. Returns those that were there before. */
static __always_inline __u32 record(struct race *race, const enum answer kind, const struct packet *p)
{
	return __sync_fetch_and_or(&race->answers, 1 << bounded(p->link, MAX_LINKS) << kind) >> kind &
	       ALL_LINKS;
}

/* `winner` is a link, or ALL_REFUSED. Returns false if the race had ended already. */
static __always_inline bool elect(struct race *race, __u32 winner)
{
	return __sync_val_compare_and_swap(&race->winner, NO_WINNER, winner) == NO_WINNER;
}

/* The links worth waiting for: those that work, and have not refused. */
static __always_inline __u32 contenders_of(struct site *site, const struct race *race, __u32 family)
{
	return race->entrants & healthy_but(site, failing_at(site, SERVICE_TCP, family), family) &
	       ~links_that(race, HAS_REFUSED);
}

/*
 * Elects the refusal if it stands. Until then the agent holds it, and replays it when the wait is over.
 * Without the agent, the client's next attempt provokes it again.
 */
__noinline enum outcome judge_refusal(struct __sk_buff *skb, struct packet *p, const struct flow *flow,
				      struct race *race)
{
	struct site *config = only_entry(&site);
	__u32 earlier, refused, now = now_us() ?: 1, since;
	struct event *event;
	bool is_tcp;
	__s64 wait;

	if (!p || !flow || !race || !config)
		return IMPOSSIBLE;
	is_tcp = p->key.protocol == IPPROTO_TCP;
	earlier = record(race, HAS_REFUSED, p);
	refused = earlier | 1 << bounded(p->link, MAX_LINKS);
	since = __sync_val_compare_and_swap(&race->first_refusal_us, 0, now) ?: now;
	wait = (__s64)config->refusal_wait_ms * US_PER_MS * (is_tcp ? 1 : REFUSAL_WAIT_FACTOR);
	event = flow_event(is_tcp ? REFUSED : DATAGRAM_REFUSED, &p->key, flow, p->link);
	/* A SYN-ACK that is being held has won against a refusal already. */
	if (race->winner != NO_WINNER || links_that(race, ANSWERED) & ~refused) {
		if (is_tcp && flow->reported && earlier != refused)
			publish(event);
		return DROPPED + LOST_RACE;
	}
	if (race->entrants & ~refused && (__s32)(now - since) < wait) {
		if (!earlier)
			publish_with_frame(skb, p);
		return DROPPED + REFUSAL_HELD;
	}
	if (!elect(race, ALL_REFUSED))
		return DROPPED + LOST_RACE;
	/* A bandit must hear that its pick has failed. */
	if (is_tcp && config->measuring && flow->reported)
		publish(event);
	p->elected = true;
	return NEXT;
}
