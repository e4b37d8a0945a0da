/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Takes flows over from the tables that are being replaced. The agent asks for each in turn, and a
 * packet whose flow has not had its turn asks for that one. So traffic notices nothing.
 */
#pragma once

#include "table/ports.h"

/* In layout 1, a flow's port was the first free one of this many, which its socket decided. */
#define PORT_CHOICES_V1 16

static __always_inline __u16 port_choice_v1(const struct packet *p, __u32 choice)
{
	const pair *lan = (const pair *)&p->address[SOURCE];
	__u64 hash = mix(mix(lan[0] * 0x9e3779b97f4a7c15 ^ lan[1]) + (p->port[SOURCE] | choice << 16));

	return FIRST_UNPRIVILEGED_PORT + ((hash >> 32) * (65536 - FIRST_UNPRIVILEGED_PORT) >> 32);
}

static __always_inline bool read_v1(const struct flow_key *key, struct flow *flow)
{
	const struct transient_v1 *transient = bpf_map_lookup_elem(&transients_v1, key);
	const struct flow_v1 *old = bpf_map_lookup_elem(&flows_v1, key) ?: (const void *)transient;

	if (!old)
		return false;
	__builtin_memset(flow, 0, sizeof(*flow));
	*(struct flow_v1 *)flow = *old;
	flow->reported = key->protocol == IPPROTO_TCP;
	flow->resources = flow->offloaded && flow->lan != NO_LAN ? USED_FAST_PATH : 0;
	flow->offloaded |= key->protocol == IPPROTO_TCP && flow->state == ESTABLISHED;
	if (transient)
		flow->race = (struct race){
			.started_us = transient->started_ns / 1000,
			.first_refusal_us = transient->first_refusal_ns / 1000,
			.winner = transient->winner,
			.answers = transient->answered << ANSWERED | transient->refused << HAS_REFUSED,
			.entrants = transient->entrants,
			.owners = transient->owners,
			.picked = transient->picked,
			.retransmitted = transient->retransmitted,
		};
	return flow->state != PROMOTED_V1;
}

static __always_inline bool read_v2(const struct flow_key *key, struct flow *flow)
{
	const struct flow *old = bpf_map_lookup_elem(&flows_v2, key);

	if (old)
		*flow = *old;
	return old;
}

enum previous_flow { NO_SUCH_FLOW, WAS_TRANSIENT, WAS_ADMITTED };

/* Copies the flow into the caller's draft. */
__noinline enum previous_flow draft_previous(const struct flow_key *wanted, __u32 caller)
{
	struct flow *flow = bpf_map_lookup_elem(&draft, &caller);
	struct site *config = only_entry(&site);
	struct flow_key key;
	bool was_admitted;

	if (!wanted || !flow || !config)
		return NO_SUCH_FLOW;
	key = *wanted;
	if (!(previous_layout == 1 ? read_v1(&key, flow) : read_v2(&key, flow)))
		return NO_SUCH_FLOW;
	was_admitted = flow->resources & ADMISSION || bpf_map_lookup_elem(&flows_v1, &key);
	flow->resources = TABLE_ENTRY | (flow->resources & (USED_FAST_PATH | RECORDED));
	/* It stays until the agent expires it, which also tells conntrack. */
	if (was_admitted && flow->state != CLOSED)
		return WAS_ADMITTED;
	return is_live(config, &key, flow, now_seconds()) ? WAS_TRANSIENT : NO_SUCH_FLOW;
}

__noinline int count_adopted(struct flow *flow)
{
	struct host *host;

	if (!flow || owner_of(&flow->lan_address).is_link_address || is_router_source(&flow->lan_address))
		return 0;
	host = find_or_add_host(&flow->lan_address);
	if (host && !(__sync_fetch_and_or(&flow->resources, HOST_SHARE) & HOST_SHARE))
		__sync_fetch_and_add(&host->opened, 1);
	return 0;
}

static __always_inline void establish_adopted(struct flow *flow)
{
	flow->offloaded = true;
	flow->state = ESTABLISHED;
	grant_admission(flow);
}

/* Whether an old program has opened the socket's next connection, or has decided the race of this one. */
static __always_inline bool is_overtaken(const struct flow *flow, const struct flow *old)
{
	if (flow->lan_port != old->lan_port || !same_address(&flow->lan_address, &old->lan_address))
		return false;
	if (flow->client_isn == old->client_isn)
		return flow->state == RACING && old->state != RACING;
	/* Microseconds wrap within a connection's life, so they only break a tie. */
	if (flow->last_seen != old->last_seen)
		return (__s32)(old->last_seen - flow->last_seen) > 0;
	return (__s32)(old->race.started_us - flow->race.started_us) > 0;
}

/* In place, since forget() would also delete what the old programs still need. */
__noinline int overwrite(const struct flow_key *key, struct flow *flow, const struct flow *old)
{
	if (!key || !flow || !old)
		return 0;
	uncache(key, flow);
	/* Two CPUs may get here. */
	if (__sync_lock_test_and_set(&flow->client_isn, old->client_isn) != old->client_isn)
		settle_flow(key, flow);
	release(flow, ADMISSION | HOST_SHARE | USED_FAST_PATH | RECORDED | KILLED);
	__sync_fetch_and_or(&flow->resources, old->resources & (USED_FAST_PATH | RECORDED));
	__builtin_memcpy(flow, old, offsetof(struct flow, resources));
	__builtin_memcpy(&flow->screening, &old->screening, sizeof(*flow) - offsetof(struct flow, screening));
	return 0;
}

__noinline int adopt(const struct flow_key *wanted, __u32 caller)
{
	struct flow *old = bpf_map_lookup_elem(&draft, &caller), *flow;
	enum previous_flow previous;
	struct flow_key key;
	bool is_new;

	if (!previous_layout || !wanted || !old || !(previous = draft_previous(wanted, caller)))
		return 0;
	key = *wanted;
	is_new = insert_flow(&key, old);
	flow = bpf_map_lookup_elem(&flows, &key);
	if (!flow)
		return 0;
	if (!is_new) {
		/* While the programs are being swapped, the old ones go on with the flow. */
		if (key.protocol != IPPROTO_TCP)
			return 0;
		if (flow->state == OPENING && old->state == ESTABLISHED && flow->client_isn == old->client_isn)
			establish_adopted(flow);
		if (!is_overtaken(flow, old))
			return 0;
		overwrite(&key, flow, old);
	}
	if (!is_over(&key, flow))
		count_adopted(flow);
	if (previous == WAS_ADMITTED && needs_admission(&key, flow))
		grant_admission(flow);
	else
		enqueue(&key, flow);
	return 0;
}

/* Returns the place that the socket's flow had in the previous layout 2, or 0. */
__noinline int moved_port_v2(const struct packet *p)
{
	struct arrival_key lan_side;
	__u32 *port;

	if (!p)
		return 0;
	lan_side = arrival_of(p, SOURCE);
	port = bpf_map_lookup_elem(&ports_v2, &lan_side);
	return port ? *port : 0;
}

static __always_inline void adopt_flow_of(struct packet *p, const enum end local)
{
	if (!previous_layout || p->kind > KIND_PORTLESS)
		return;
	p->key = KEY_OF(p, local);
	adopt(&p->key, FOR_PACKET);
	if (local == DESTINATION) {
		if ((p->key.alias = alias_id(alias_at(&p->address[DESTINATION]))))
			adopt(&p->key, FOR_PACKET);
		return;
	}
	for (__u32 choice = 1; choice < (previous_layout == 1 ? PORT_CHOICES_V1 : 2); choice++) {
		set_place(&p->key, previous_layout == 1 ? port_choice_v1(p, choice) : moved_port_v2(p));
		adopt(&p->key, FOR_PACKET);
	}
}
