/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Talking to the agent, and noticing that it is gone. */
#pragma once

#include "packet.h"

/* The agent beats four times a second. */
#define AGENT_GONE_NS 900000000

static __always_inline bool agent_is_present(void)
{
	struct heartbeat *beat = only_entry(&pulse);

	return beat && beat->heartbeat_ns &&
	       (__s64)(bpf_ktime_get_coarse_ns() - beat->heartbeat_ns) < AGENT_GONE_NS;
}

static __always_inline void describe_flow(struct event *event, enum event_kind kind,
					  const struct flow_key *key, const struct flow *flow,
					  __u32 link)
{
	__builtin_memset(event, 0, sizeof(*event));
	event->key = *key;
	event->lan_address = flow->lan_address;
	event->lan_port = flow->lan_port;
	event->client_isn = flow->client_isn;
	event->at_us = bpf_ktime_get_ns() / 1000;
	event->client_ack = flow->client_ack;
	event->server_ack = flow->server_ack;
	event->kind = kind;
	event->link = link;
	event->owners = flow->keeps_address << link;
	event->algorithm = flow->algorithm;
	event->affinity = flow->affinity;
	event->choices = flow->choices;
}

/* Only a link's first answer to a SYN that was sent once gives an RTT sample. */
static __always_inline struct event race_event(enum event_kind kind, const struct flow_key *key,
					       const struct transient *entry, __u32 link,
					       bool is_first)
{
	struct event event;

	describe_flow(&event, kind, key, &entry->flow, link);
	event.entrants = entry->race.entrants;
	event.owners = entry->race.owners;
	event.refused = entry->race.refused;
	event.answered = entry->race.answered;
	event.favourite = entry->race.picked;
	if (is_first && !entry->race.retransmitted)
		event.rtt_us = event.at_us - (__u32)(entry->race.started_ns / 1000) ?: 1;
	return event;
}

/* Returns whether the agent will hear of it. */
static __always_inline bool publish(void *event, __u64 size)
{
	if (!agent_is_present())
		return false;
	if (!bpf_ringbuf_output(&events, event, size, 0))
		return true;
	TALLY(events_lost);
	return false;
}

static __noinline void report(enum event_kind kind, const struct flow_key *key,
			      const struct flow *flow)
{
	struct held_frame *room = only_entry(&scratch);

	if (!room)
		return;
	describe_flow(&room->event, kind, key, flow, flow->link);
	publish(&room->event, sizeof(room->event));
}

/* Hands the agent the whole frame, always with room for an Ethernet header, to replay later. */
static __always_inline bool publish_with_frame(struct __sk_buff *skb, const struct packet *p,
					       const struct event *event)
{
	struct held_frame *held = only_entry(&scratch);
	__u64 length = skb->len;

	if (!held || length > MAX_HELD_FRAME)
		return false;
	held->event = *event;
	length = bounded_size(length, MAX_HELD_FRAME);
	if (p->ip_at)
		return !bpf_skb_load_bytes(skb, 0, held->bytes, length) &&
		       publish(held, sizeof(*event) + length);
	((struct ethhdr *)held->bytes)->h_proto = skb->protocol;
	return !bpf_skb_load_bytes(skb, 0, held->bytes + ETH_HLEN, length) &&
	       publish(held, sizeof(*event) + ETH_HLEN + length);
}
