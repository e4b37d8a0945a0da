/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Finds out what the fast path is to do with a packet: from the cache, or else from its flow. */
#pragma once

#include "choice/exemptions.h"
#include "packet/plain.h"
#include "table/lease.h"
#include "table/progress.h"

static __always_inline const struct port *entry_port(struct site *site, __u32 link, __u32 lan,
						     enum direction direction)
{
	return direction == OUTBOUND ? lan_at(site, lan) : &link_at(site, link)->port;
}

static __always_inline bool may_be_fast(struct site *site, const struct flow_key *key, const struct flow *flow,
					__u32 family, enum direction direction)
{
	if (!flow->offloaded || flow->state != ESTABLISHED || flow->lan == NO_LAN || is_exempt(site, flow) ||
	    !is_in_lease(site, flow->leased_at[direction], now_jiffies()) || is_stranded(site, flow, family))
		return false;
	/* A resolver's refusal over TCP has to be read. */
	if (direction == INBOUND)
		return !contains(site->watched, flow->link) &&
		       (key->protocol != IPPROTO_TCP || key->remote_port != DNS_PORT);
	if (contains(site->asking_conntrack, flow->link))
		return false;
	/* UDP can leave a sick link, which is the kernel's path's job. TCP has to stay. */
	if (key->protocol == IPPROTO_TCP)
		return contains(usable_links(site, family), flow->link);
	return contains(healthy_but(site, failing_at(site, service_of(IPPROTO_UDP, key->remote_port), family), family),
			flow->link);
}

static __always_inline void write_action(struct action *action, struct site *site,
					 const struct flow_key *key, const struct flow *flow, __u32 family,
					 const enum direction direction)
{
	const struct address *lan = &flow->lan_address, *wan = wan_address(site, flow, family);
	__be16 lan_port = bpf_htons(flow->lan_port), wan_port = bpf_htons(key->wan_port);
	bool is_outbound = direction == OUTBOUND;

	action->address = is_outbound ? *wan : *lan;
	copy_mac(action->lan_mac, flow->lan_mac);
	action->port = is_outbound ? wan_port : lan_port;
	action->leased_at = flow->leased_at[direction];
	action->seq = flow->client_seq;
	action->ack = is_outbound ? flow->client_ack : flow->server_ack;
	action->address_change = fold16(is_outbound ? address_change(lan, wan, family) :
						      address_change(wan, lan, family));
	action->port_change = fold16(is_outbound ? change(lan_port, wan_port) : change(wan_port, lan_port));
	action->link = flow->link;
	action->lan = flow->lan;
	action->whence = whence_of(site, flow, family);
	action->awaits_loss = flow->awaits_loss;
	action->step_bits = step_bits(site, flow);
	action->unused = 0;
}

/* For an inbound packet, whose address on the link has played no part in finding its flow, unless it is an alias. */
static __always_inline bool is_flows_address(struct site *site, const struct action *action,
					     const struct address *address, const enum family family)
{
	if (action->whence == CURRENT_ADDRESS)
		return same_address(address, &uplink_at(site, action->link, family)->address);
	if (action->whence == ALIAS_ADDRESS)
		return true;
	if (action->whence == OWN_ADDRESS)
		return same_address(address, &action->address);
	return same_address(address, &source_at(site, action->link, family, action->whence)->address);
}

/* All that the cache could not answer. */
struct query {
	struct flow_key key; /* with the port that the packet has */
	struct address source;
	struct segment segment;
	__u32 ifindex;
	__u64 hash;
};

/* The stack has no room for it. */
MAP(query_room, PERCPU_ARRAY, __u32, struct query, 1);

static __always_inline bool is_from(const struct flow *flow, const struct address *address, __u16 port)
{
	return flow && flow->state != CLOSED && flow->lan_port == port && same_address(&flow->lan_address, address);
}

static __always_inline struct flow *find_queried_flow(struct query *query, const enum direction direction)
{
	struct flow *flow = bpf_map_lookup_elem(&flows, &query->key);
	__u16 lan_port = query->key.wan_port, alias = query->key.alias;

	if (direction == INBOUND && alias && !flow) {
		query->key.alias = 0;
		flow = bpf_map_lookup_elem(&flows, &query->key);
	}
	if (direction == INBOUND)
		return flow && alias_id(flow->alias) == alias ? flow : NULL;
	if (is_from(flow, &query->source, lan_port))
		return flow;
	set_place(&query->key, moved_port(&query->key, &query->source));
	flow = query->key.wan_port ? bpf_map_lookup_elem(&flows, &query->key) : NULL;
	return is_from(flow, &query->source, lan_port) ? flow : NULL;
}

/* The word of a flow with its link, its state and its LAN. */
static __always_inline __u64 state_word_of(const struct flow *flow)
{
	return *(const volatile pair *)&flow->lan_port;
}

/* Brings the flow and the cache up to date. Returns the flow if the packet may take the fast path. */
static __always_inline struct flow *consult_flow(struct query *query, struct action *action,
						 const enum direction direction)
{
	struct flow *flow = find_queried_flow(query, direction);
	struct site *config = only_entry(&site);
	__u32 family = family_of_address(&query->key.remote_address);
	__u64 state_word;

	if (!flow || !config)
		return NULL;
	/* These two first, so that whatever changes from here on outdates the action. */
	action->generation = *(volatile __u16 *)&config->generation;
	state_word = state_word_of(flow);
	if (flow->resources & CACHE_SLOT << direction && take_from(flow, CACHE_SLOT << direction))
		free_slots(query->hash, flow, direction);
	if (!may_be_fast(config, &query->key, flow, family, direction) ||
	    entry_port(config, flow->link, flow->lan, direction)->ifindex != query->ifindex)
		return NULL;
	if (query->key.protocol == IPPROTO_TCP)
		follow_segment(config, &query->key, flow, &query->segment);
	if (!(flow->resources & USED_FAST_PATH))
		__sync_fetch_and_or(&flow->resources, USED_FAST_PATH);
	write_action(action, config, &query->key, flow, family, direction);
	if (config->frozen || !fill_slot(config, query->hash, action))
		return flow;
	/* The atomic operations order this against a CPU that changed the flow and uncached it meanwhile. */
	__sync_fetch_and_or(&flow->resources, CACHE_SLOT << direction);
	if (state_word_of(flow) != state_word)
		uncache(&query->key, flow);
	return flow;
}

static __noinline struct flow *consult_outbound(struct query *query, struct action *action)
{
	return consult_flow(query, action, OUTBOUND);
}

static __noinline struct flow *consult_inbound(struct query *query, struct action *action)
{
	return consult_flow(query, action, INBOUND);
}

static __always_inline bool must_update_flow(const struct action *action, const struct segment *segment)
{
	__u32 moved = (action->ack ^ segment->ack) |
		      (segment->direction == OUTBOUND ? action->seq ^ segment->seq : 0);

	return moved >> action->step_bits || (segment->shows_loss && action->awaits_loss);
}

/* Where the packet is to be counted. One of the two is set if it may take the fast path. */
struct meter {
	struct cached_flow *slot;
	struct flow *flow;
};

static __always_inline struct meter find_action(struct site *site, const struct plain *p, __u32 ifindex,
						struct action *action, const enum family family,
						const enum direction direction)
{
	const enum end local = direction == OUTBOUND ? SOURCE : DESTINATION;
	struct segment segment = { p->seq + p->length - p->headers, p->ack, direction,
				   p->headers > ip_header_size(family) + PLAIN_TCP_HEADER };
	struct flow_key key = KEY_OF(p, local);
	struct cached_flow *slot;
	struct query *query;
	__u64 hash;

	if (direction == INBOUND && aliased_links(site, family))
		key.alias = alias_id(alias_at(&p->address[DESTINATION]));
	hash = cache_hash(site, &key, &p->address[SOURCE], family, direction);
	slot = find_cached(hash, action);
	if (slot && action->generation == site->generation &&
	    is_in_lease(site, action->leased_at, now_jiffies()) && !(slot->traffic & TRAFFIC_HALF_FULL) &&
	    !(p->protocol == IPPROTO_TCP && must_update_flow(action, &segment)))
		return (struct meter){ .slot = slot };
	query = only_entry(&query_room);
	if (!query)
		return (struct meter){};
	*query = (struct query){ key, p->address[SOURCE], segment, ifindex, hash };
	return (struct meter){
		.flow = direction == OUTBOUND ? consult_outbound(query, action) : consult_inbound(query, action),
	};
}

static __always_inline void count_traffic(struct meter meter, __u64 traffic, const enum direction direction)
{
	if (meter.slot)
		__sync_fetch_and_add(&meter.slot->traffic, traffic);
	else if (meter.flow)
		add_traffic(meter.flow, direction, traffic);
}
