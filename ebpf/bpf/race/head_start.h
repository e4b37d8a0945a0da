/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Head starts. A SYN-ACK that a better-placed link may still beat goes to the agent, which knows how
 * long it has to wait and replays it then. Only a link's first answer is ever held.
 */
#pragma once

#include "choice/calls.h"
#include "race/election.h"
#include "race/forecast.h"

/* Only a link's first answer to a SYN that was sent once gives an RTT sample. */
static __always_inline struct event *answer_event(enum event_kind kind, const struct packet *p,
						  const struct flow *flow, bool is_first)
{
	struct event *event = flow_event(kind, &p->key, flow, p->link);

	if (!event)
		return NULL;
	event->ttl = p->ttl;
	if (is_first && !flow->race.retransmitted)
		event->rtt_us = event->at_us - flow->race.started_us ?: 1;
	return event;
}

/* `favourite` is the link that the affinity remembers, as a set. */
static __always_inline bool must_wait(struct site *site, const struct packet *syn_ack,
				      const struct flow *flow, __u32 favourite, bool is_strict)
{
	__u32 link = bounded(syn_ack->link, MAX_LINKS);
	__u32 rivals = contenders_of(site, &flow->race, syn_ack->family) & ~(1 << link);
	__u32 better_placed = outranking(site, link, syn_ack->family);

	if (flow->algorithm != ADAPTIVE)
		return rivals & (better_placed | favourite | site->less_handicapped[link]);
	if (contains(site->demoted, link))
		better_placed |= ~site->demoted;
	/* Beyond the races that it hears of, the agent could not keep up, and knows too little of the load. */
	if (!flow->reported)
		return rivals & (better_placed | favourite | site->less_handicapped[link]);
	if (is_strict && favourite)
		return rivals & (better_placed | favourite);
	return rivals && (rivals & better_placed || !is_sure_to_win(syn_ack, flow, rivals & ~site->demoted, favourite));
}

/* If the agent cannot take the frame, the first answer wins. If it does, it follows the race from here. */
static __always_inline enum outcome hold_answer(struct __sk_buff *skb, const struct packet *syn_ack,
						struct flow *flow, __u32 favourite, enum affinity affinity)
{
	struct event *event = answer_event(HELD, syn_ack, flow, true);

	if (!event)
		return NEXT;
	event->favourite = favourite;
	event->affinity = affinity;
	if (!publish_with_frame(skb, syn_ack))
		return NEXT;
	flow->reported = true;
	return DROPPED + HEAD_START;
}
