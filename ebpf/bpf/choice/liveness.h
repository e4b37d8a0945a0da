/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What the agent needs to judge a link: is it answered, whom can it ask, and what did they say. */
#pragma once

#include "table/events.h"

/* In jiffies, whatever HZ is: the news only has to be much rarer than packets. */
#define BETWEEN_DESTINATIONS 4
#define BETWEEN_REPEATS 1024
/* For a CPU that reports only a sample of its races, which has no lack of destinations. */
#define BETWEEN_SAMPLED_DESTINATIONS 128

static __always_inline void note_heard(__u32 link, __u32 family, enum service service)
{
	struct learned *facts = only_entry(&learned);
	struct activity *all = only_entry(&activity);
	__u32 jiffies = now_jiffies();

	if (!facts || !all)
		return;
	stamp(&hop_at(facts, link, family)->heard_at, jiffies);
	stamp(&activity_at(all, link, family)->heard_at[bounded(service, SERVICES)], jiffies);
}

/* `peer` is the host of a UDP flow that has been answered before, or else NULL. */
static __always_inline void note_asked(__u32 link, __u32 family, enum service service, const struct address *peer)
{
	struct learned *facts = only_entry(&learned);
	struct activity *all = only_entry(&activity);
	__u32 jiffies = now_jiffies();
	struct uplink_activity *own;

	if (!facts || !all)
		return;
	stamp(&hop_at(facts, link, family)->asked_at, jiffies);
	own = activity_at(all, link, family);
	if (peer)
		stamp(&own->peers_at[bounded(peer->octets[15] ^ peer->octets[14], MAX_PEERS)], jiffies);
	else
		stamp(&own->asked_at[bounded(service, SERVICES)], jiffies);
}

/* For most of a second, and if `despite_flows`, though a flow has asked since. */
__noinline int all_are_silent(__u32 links, __u32 family, __u32 despite_flows)
{
	struct learned *facts = only_entry(&learned);
	struct site *config = only_entry(&site);
	__u32 jiffies = now_jiffies();

	for (__u32 link = 0; facts && config && link < MAX_LINKS; link++) {
		const struct hop *hop = hop_at(facts, link, family);
		__u32 silence = jiffies - hop->heard_at;

		if (contains(links, link) &&
		    (silence / 3 < config->hop_check_jiffies ||
		     (despite_flows && jiffies - hop->asked_at >= silence)))
			return false;
	}
	return true;
}

/* The datapath's own, rough verdict, for when the agent is away. */
static __always_inline bool all_seem_dead(__u32 links, __u32 family)
{
	return all_are_silent(links, family, true);
}

/* Tells the agent now and then whom the LAN talks to. */
static __always_inline void note_destination(const struct packet *p, __u32 link)
{
	__u32 jiffies = now_jiffies(), destination = words(&p->address[DESTINATION])[3];
	struct learned *facts = only_entry(&learned);
	struct cpu_state *cpu;
	struct event *event;
	struct hop *hop;

	if (!facts)
		return;
	hop = hop_at(facts, link, p->family);
	if (jiffies - hop->told_at < (hop->told_of == destination ? BETWEEN_REPEATS : BETWEEN_DESTINATIONS))
		return;
	cpu = only_entry(&per_cpu);
	if (cpu && cpu->is_sampling && jiffies - hop->told_at < BETWEEN_SAMPLED_DESTINATIONS)
		return;
	hop->told_at = jiffies;
	hop->told_of = destination;
	event = blank_event(DESTINATION_USED, link);
	if (event)
		event->key = p->key;
	publish(event);
}

/* For an outbound packet on the kernel's path. A bare ACK expects no answer. */
static __always_inline void note_sent(const struct packet *p, const struct flow *flow)
{
	enum service service = service_of(p->protocol, p->port[DESTINATION]);

	if (flow->path == UNSTEERED)
		return;
	if (p->kind != KIND_TCP || p->payload)
		note_asked(flow->link, p->family, service,
			   service == SERVICE_UDP && flow->state == ESTABLISHED ? &p->address[DESTINATION] : NULL);
	/* Probes take every link, and would show the host the addresses that a rule hides from it. */
	if (!flow->confined)
		note_destination(p, flow->link);
}

/* Probes pass by the firewall in both directions, so that its rules cannot condemn a link. */
static __always_inline bool report_probe_answer(const struct packet *p, __u8 protocol, __u32 number)
{
	struct event *event = blank_event(PROBE_ANSWERED, p->link);

	if (!event)
		return false;
	event->key.remote_address = p->address[SOURCE];
	event->key.protocol = protocol;
	event->client_isn = number;
	event->ttl = p->ttl;
	event->at_us = now_us();
	return publish(event);
}

/* An echo or a SYN-ACK. */
static __always_inline bool take_probe_answer(const struct packet *p)
{
	if (p->kind == KIND_ECHO_REPLY)
		return report_probe_answer(p, p->protocol, p->seq);
	return p->kind == KIND_TCP && has_flags(p, SYN | ACK, SYN | ACK) && (p->ack - 1 - PROBE_ISN) >> 16 == 0 &&
	       report_probe_answer(p, IPPROTO_TCP, p->ack - 1 - PROBE_ISN);
}

/* Only the host's own error shows that a UDP probe has got there. */
static __always_inline bool take_probe_error(const struct packet *p, const struct packet *quote)
{
	__u32 number = quote->port[DESTINATION] - PROBE_PORT;

	return quote->kind == KIND_UDP && quote->port[SOURCE] == PROBE_ID && number < PROBE_PORTS &&
	       same_address(&p->address[SOURCE], &quote->address[DESTINATION]) &&
	       report_probe_answer(p, IPPROTO_UDP, number);
}
