/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Tells the agent about flows. An event is put together in `scratch`, to spare the stack. */
#pragma once

#include "packet/packet.h"

static __always_inline __u32 links_that(const struct race *race, const enum answer kind)
{
	return race->answers >> kind & ALL_LINKS;
}

static __always_inline struct event *blank_event(enum event_kind kind, __u32 link)
{
	struct event *event = only_entry(&scratch);

	if (event)
		*event = (struct event){ .kind = kind, .link = link };
	return event;
}

static __noinline void describe_flow(struct event *event, const struct flow_key *key, const struct flow *flow)
{
	event->key = *key;
	event->lan_address = flow->lan_address;
	event->lan_port = flow->lan_port;
	event->client_isn = flow->client_isn;
	event->at_us = now_us();
	event->client_seq = flow->client_seq;
	event->client_ack = flow->client_ack;
	event->server_ack = flow->server_ack;
	event->entrants = flow->race.entrants;
	event->owners = flow->race.owners | flow->keeps_address << flow->link;
	event->refused = links_that(&flow->race, HAS_REFUSED);
	event->answered = links_that(&flow->race, ANSWERED);
	event->favourite = flow->race.picked;
	event->algorithm = flow->algorithm;
	event->affinity = flow->affinity;
	event->choices = flow->choices;
	event->label = flow->label;
}

static __always_inline struct event *flow_event(enum event_kind kind, const struct flow_key *key,
						const struct flow *flow, __u32 link)
{
	struct event *event = blank_event(kind, link);

	if (event)
		describe_flow(event, key, flow);
	return event;
}

/* Returns whether the agent will hear of it. */
static __always_inline bool publish_bytes(struct event *event, __u64 size)
{
	if (!event || !agent_is_present_at(bpf_ktime_get_coarse_ns()))
		return false;
	if (!bpf_ringbuf_output(&events, event, size, 0))
		return true;
	TALLY(events_lost);
	return false;
}

static __always_inline bool publish(struct event *event)
{
	return publish_bytes(event, sizeof(*event));
}

static __always_inline void report(enum event_kind kind, const struct flow_key *key,
				   const struct flow *flow)
{
	publish(flow_event(kind, key, flow, flow->link));
}

/*
 * Publishes the event in `scratch` with the whole frame, always with room for an Ethernet header, for
 * the agent to replay. An agent that is far behind would only delay the frame, so it gets none.
 */
__noinline int publish_with_frame(struct __sk_buff *skb, const struct packet *p)
{
	struct held_frame *held = only_entry(&scratch);
	__u64 length = skb->len;

	if (!p || !held || length > MAX_HELD_FRAME ||
	    bpf_ringbuf_query(&events, BPF_RB_AVAIL_DATA) > EVENT_BYTES / 2)
		return false;
	length = bounded_size(length, MAX_HELD_FRAME);
	if (p->ip_at)
		return !bpf_skb_load_bytes(skb, 0, held->bytes, length) &&
		       publish_bytes(&held->event, sizeof(held->event) + length);
	((struct ethhdr *)held->bytes)->h_proto = skb->protocol;
	return !bpf_skb_load_bytes(skb, 0, held->bytes + ETH_HLEN, length) &&
	       publish_bytes(&held->event, sizeof(held->event) + ETH_HLEN + length);
}

/* The datapath can only answer a loser. The agent resets those that have stayed silent. */
static __always_inline void report_silent_losers(const struct flow_key *key, struct flow *flow)
{
	struct race *race = &flow->race;
	__u32 heard = links_that(race, ANSWERED) | links_that(race, HAS_REFUSED);
	__u32 silent = race->entrants & ~heard;
	struct event *event;

	if (!silent || flow->reported || key->protocol != IPPROTO_TCP || race->winner >= MAX_LINKS ||
	    !agent_is_present_at(bpf_ktime_get_coarse_ns()))
		return;
	silent &= ~__sync_fetch_and_or(&race->answers, silent << ANSWERED);
	/* Not in `scratch`, since a packet can interrupt a program that the agent calls. */
	event = silent ? bpf_ringbuf_reserve(&events, sizeof(*event), 0) : NULL;
	if (!event) {
		if (silent)
			TALLY(events_lost);
		return;
	}
	*event = (struct event){ .kind = STAYED_SILENT };
	describe_flow(event, key, flow);
	event->entrants = silent;
	bpf_ringbuf_submit(event, 0);
}
