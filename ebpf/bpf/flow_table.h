/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Where flows live. Established ones are in `flows`, which admits no more than it can hold. The
 * rest are in `transients`, where a flood can only evict its own kind.
 */
#pragma once

#include "agent.h"
#include "flow_cache.h"

/*
 * A flow's WAN port is the first free one in a sequence that starts with the LAN port and depends
 * on the LAN socket alone. Outbound packets walk the same sequence, so no second entry has to lead
 * from the LAN's side to the flow, and no half of a pair can get lost.
 */
#define PORT_CHOICES 16
#define FIRST_UNPRIVILEGED_PORT 1024

/* As long as Linux's TIME_WAIT, so that the port is not passed on while the server remembers it. */
#define CLOSED_SECONDS 60

static __always_inline __u16 port_choice(const struct address *lan, __u16 port, __u32 choice)
{
	__u64 hash;

	if (choice == 0)
		return port;
	hash = ((const pair *)lan)[0] * 0x9e3779b97f4a7c15 ^ ((const pair *)lan)[1];
	hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93 + (port | choice << 16);
	hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
	return FIRST_UNPRIVILEGED_PORT + ((hash >> 32) * (65536 - FIRST_UNPRIVILEGED_PORT) >> 32);
}

/* `local` is the packet's end on our side of the link. Macros, as both paths' packets use them. */
#define KEY_OF(p, local)                                  \
	((struct flow_key){                               \
		.remote_address = (p)->address[!(local)], \
		.remote_port = (p)->port[!(local)],       \
		.wan_port = (p)->port[local],             \
		.protocol = (p)->protocol,                \
	})

#define BELONGS_TO(entry, p, local)               \
	((entry)->lan_port == (p)->port[local] && \
	 same_address(&(entry)->lan_address, &(p)->address[local]))

static __always_inline __u32 datagram_timeout(struct site *site, __u8 protocol)
{
	return protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6 ? site->timeouts.icmp :
									site->timeouts.udp;
}

/* Signed, because another CPU may have stored a later second than the one read here. */
static __always_inline __s32 seconds_since(const __u32 *last_seen)
{
	__u32 now = now_seconds();

	return now - *last_seen;
}

/* Nothing sweeps `transients`: an old entry is simply no longer believed. */
static __always_inline bool is_live(struct site *site, const struct flow_key *key,
				    const struct flow *transient)
{
	__s64 idle = seconds_since(&transient->last_seen);

	if (key->protocol != IPPROTO_TCP)
		return transient->state != PROMOTED && idle <= datagram_timeout(site, key->protocol);
	if (transient->state == PROMOTED)
		return false;
	/* It found `flows` full or frozen, and moves there with its next packet. */
	if (transient->state == ESTABLISHED)
		return idle <= site->timeouts.tcp_established;
	return idle <= (transient->state == CLOSED ? CLOSED_SECONDS : site->timeouts.tcp_transitory);
}

/* A search's key, and which of the two maps had the flow. */
struct place {
	struct flow_key key;
	bool is_transient;
};

static __noinline struct flow *flow_at(struct site *site, struct place *place)
{
	struct flow *flow = bpf_map_lookup_elem(&flows, &place->key);

	place->is_transient = !flow;
	if (flow)
		return flow;
	flow = bpf_map_lookup_elem(&transients, &place->key);
	if (!flow || is_live(site, &place->key, flow))
		return flow;
	/* Another CPU may have promoted it between the two lookups. */
	place->is_transient = false;
	return bpf_map_lookup_elem(&flows, &place->key);
}

static __always_inline struct flow_key key_at_port(const struct packet *outbound, __u16 wan_port)
{
	struct flow_key key = KEY_OF(outbound, SOURCE);

	key.wan_port = wan_port;
	return key;
}

/* Returns the WAN port of the flow that the LAN socket at `local` has, or -1. */
__noinline int find_moved_port(const struct packet *p, __u32 local, __u32 choices)
{
	struct site *config = only_entry(&site);
	struct place place = {};

	if (!p || !config || p->kind == KIND_PORTLESS)
		return -1;
	local = bounded(local, 2);
	place.key = local == SOURCE ? KEY_OF(p, SOURCE) : KEY_OF(p, DESTINATION);
	for (__u32 choice = 1; choice < PORT_CHOICES && choice < choices; choice++) {
		struct flow *flow;

		place.key.wan_port = port_choice(&p->address[local], p->port[local], choice);
		flow = flow_at(config, &place);
		if (flow && BELONGS_TO(flow, p, local))
			return place.key.wan_port;
	}
	return -1;
}

static __always_inline struct flow *find_at_own_port(struct site *site, const struct packet *p,
						     const enum end local, struct place *place)
{
	struct flow *flow;

	place->key = KEY_OF(p, local);
	flow = flow_at(site, place);
	return flow && BELONGS_TO(flow, p, local) ? flow : NULL;
}

static __always_inline struct flow *find_at_moved_port(struct site *site, const struct packet *p,
						       const enum end local, struct place *place)
{
	int port = find_moved_port(p, local, PORT_CHOICES);

	if (port < 0)
		return NULL;
	place->key.wan_port = port;
	return flow_at(site, place);
}

/* A new entry for the packet's flow, for the caller to complete and insert. */
static __noinline struct transient *draft_flow(const struct packet *p, enum flow_state state)
{
	struct transient *entry = only_entry(&draft);

	if (!entry)
		return NULL;
	__builtin_memset(entry, 0, sizeof(*entry));
	entry->flow.lan_address = p->address[SOURCE];
	entry->flow.lan_port = p->port[SOURCE];
	entry->flow.state = state;
	entry->flow.lan = NO_LAN;
	entry->flow.unsteered = !p->steered;
	/* As long ago as a clock that wraps can say. */
	entry->flow.leased_at[OUTBOUND] = entry->flow.leased_at[INBOUND] = now_jiffies() ^ 1u << 31;
	entry->flow.last_seen = now_seconds();
	return entry;
}

static __always_inline void put_on_link(struct site *site, struct flow *flow, __u32 link,
					__u32 family, __u32 owners)
{
	flow->keeps_address = contains(owners, link);
	flow->link_epoch = uplink_at(site, link, family)->epoch;
	flow->link = link;
}

/* A flow that fell back on a link outside its rule leaves that link for any better tier. */
static __always_inline void widen_choices(struct flow *flow)
{
	if (flow->choices && !contains(flow->choices, flow->link))
		flow->choices = ALL_LINKS;
}

/* The link's address has changed under the flow, or the link is no longer one of ours. */
static __always_inline bool is_stranded(struct site *site, const struct flow *flow, __u32 family)
{
	return flow->link_epoch != uplink_at(site, flow->link, family)->epoch;
}

static __always_inline void strand(struct site *site, const struct flow_key *key, struct flow *flow,
				   __u32 family)
{
	flow->link_epoch = uplink_at(site, flow->link, family)->epoch - 1;
	uncache(key, flow);
}

static __always_inline const struct address *wan_address(struct site *site,
							 const struct flow *flow, __u32 family)
{
	return flow->keeps_address ? &flow->lan_address :
				     &uplink_at(site, flow->link, family)->address;
}

static __always_inline bool has_fewer_flows_than(__u32 limit)
{
	struct flow_counts *count = only_entry(&census);

	return count && (__s64)(count->created - count->removed) < limit;
}

/* Without the agent nothing expires, so the map's own eviction has to make the room. */
static __always_inline bool has_room(__u32 limit)
{
	return has_fewer_flows_than(limit) || !agent_is_present();
}

/* Copies a transient flow into `flows`. Returns it in whichever map it is then. */
static __noinline struct flow *promote(struct place *place, struct flow *transient, __u32 limit)
{
	struct flow_counts *count = only_entry(&census);
	struct site *config = only_entry(&site);
	struct flow *flow;

	if (!count || !config || config->frozen || !has_room(limit))
		return transient;
	if (!bpf_map_update_elem(&flows, &place->key, transient, BPF_NOEXIST))
		__sync_fetch_and_add(&count->created, 1);
	flow = bpf_map_lookup_elem(&flows, &place->key);
	if (!flow)
		return transient;
	transient->state = PROMOTED;
	place->is_transient = false;
	return flow;
}

static __always_inline void forget(const struct flow_key *key, struct flow *flow)
{
	struct flow_counts *count = only_entry(&census);

	flow->state = CLOSED;
	uncache(key, flow);
	if (!bpf_map_delete_elem(&flows, key) && count)
		__sync_fetch_and_add(&count->removed, 1);
}

/* Moves a finished flow out of `flows`, after which the pointer is another flow's. */
static __noinline void retire(const struct place *place, struct flow *flow)
{
	struct transient *remnant;

	flow->state = CLOSED;
	if (place->is_transient)
		return;
	remnant = bpf_map_lookup_elem(&transients, &place->key);
	if (remnant) {
		/* The race's record stays, since a short flow can end before its losers answer. */
		remnant->flow = *flow;
	} else if ((remnant = only_entry(&draft))) {
		remnant->flow = *flow;
		remnant->race = (struct race){};
		insert(&transients, &place->key, remnant, BPF_ANY);
	}
	forget(&place->key, flow);
}
