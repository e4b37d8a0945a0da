/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Finds, inserts and removes flows. Each has one entry in `flows` for its whole life, at its WAN
 * port. If that is not its LAN port, an entry in `ports` leads there. That one is only believed if the
 * flow agrees, and a flow that cannot have it is not opened.
 */
#pragma once

#include "table/admission.h"
#include "table/previous.h"
#include "table/records.h"
#include "table/sources.h"

static __always_inline __u32 datagram_timeout(const struct site *site, __u8 protocol)
{
	return protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6 ? site->timeouts.icmp :
									site->timeouts.udp;
}

/* The agent expires admitted flows. Any other is simply no longer believed. */
static __always_inline bool is_live(const struct site *site, const struct flow_key *key,
				    const struct flow *flow, __u32 now)
{
	__u32 timeout = site->timeouts.tcp_transitory;

	if (key->protocol != IPPROTO_TCP)
		timeout = datagram_timeout(site, key->protocol);
	else if (flow->state == ESTABLISHED)
		timeout = site->timeouts.tcp_established;
	else if (flow->state == CLOSED)
		timeout = CLOSED_SECONDS;
	return flow->resources & ADMISSION || is_within(timeout, flow->last_seen, now);
}

/* It only rests, so that late packets are still translated and its port is not passed on at once. */
static __always_inline bool is_over(const struct flow_key *key, const struct flow *flow)
{
	return flow->state == CLOSED || (is_dns(key) && flow->state == ESTABLISHED);
}

static __always_inline struct flow *live_flow(const struct site *site, const struct flow_key *key, __u32 now)
{
	struct flow *flow = bpf_map_lookup_elem(&flows, key);

	return flow && is_live(site, key, flow, now) ? flow : NULL;
}

/* The live flow at the packet's key. */
static __always_inline struct flow *flow_at(const struct site *site, const struct packet *p)
{
	struct flow_key key = p->key;

	return live_flow(site, &key, p->now);
}

/* For a packet that has come to `address`. */
static __always_inline struct flow *flow_at_address(const struct site *site, struct packet *p,
						    const struct address *address)
{
	struct flow *flow;

	if (aliased_links(site, p->family) && (p->key.alias = alias_id(alias_at(address))) &&
	    (flow = flow_at(site, p)))
		return flow;
	p->key.alias = 0;
	return flow_at(site, p);
}

/* What `ports` holds. */
static __always_inline __u32 place_of(const struct flow_key *key)
{
	return key->wan_port | (__u32)key->alias << 16;
}

static __always_inline void set_place(struct flow_key *key, __u32 place)
{
	key->wan_port = place;
	key->alias = place >> 16;
}

static __always_inline void set_lan_side(struct arrival_key *lan_side, const struct flow_key *key,
					 const struct address *lan_address, __u16 lan_port)
{
	lan_side->local_address = *lan_address;
	lan_side->remote_address = key->remote_address;
	lan_side->local_port = lan_port;
	lan_side->remote_port = key->remote_port;
	lan_side->protocol = key->protocol;
}

static __always_inline __u64 *port_filter_for(const struct address *lan_address, __u32 lan_port)
{
	__u32 index = mix(((const pair *)lan_address)[1] + lan_port) >> (64 - PORT_FILTER_BITS);

	return bpf_map_lookup_elem(&port_filter, &index);
}

__noinline int look_up_port(const struct flow_key *key, const struct address *lan_address)
{
	struct arrival_key lan_side;
	__u32 *port;

	if (!key || !lan_address)
		return 0;
	set_lan_side(&lan_side, key, lan_address, key->wan_port);
	port = bpf_map_lookup_elem(&ports, &lan_side);
	return port ? *port : 0;
}

/* For a key that still has the LAN's port. Returns its place, or 0 if it did not have to move. */
static __always_inline __u32 moved_port(const struct flow_key *key, const struct address *lan_address)
{
	__u64 *entries = port_filter_for(lan_address, key->wan_port);

	return entries && *entries ? look_up_port(key, lan_address) : 0;
}

/* Returns whether `ports` now leads to the key's port. */
__noinline int link_port(const struct flow_key *key, const struct address *lan_address, __u32 lan_port,
			 __u32 may_replace)
{
	struct arrival_key lan_side;
	__u32 port, *known;
	__u64 *entries;

	if (!key || !lan_address || !(entries = port_filter_for(lan_address, lan_port)))
		return false;
	set_lan_side(&lan_side, key, lan_address, lan_port);
	port = place_of(key);
	__sync_fetch_and_add(entries, 1);
	if (!bpf_map_update_elem(&ports, &lan_side, &port, BPF_NOEXIST))
		return true;
	__sync_fetch_and_add(entries, -1);
	known = may_replace ? bpf_map_lookup_elem(&ports, &lan_side) : NULL;
	if (known)
		*known = port;
	return known != NULL;
}

/* Leaves an entry that a later flow has made. */
__noinline int unlink_port(const struct flow_key *key, const struct address *lan_address, __u32 lan_port)
{
	struct arrival_key lan_side;
	__u64 *entries;
	__u32 *port;

	if (!key || !lan_address || !(entries = port_filter_for(lan_address, lan_port)))
		return 0;
	set_lan_side(&lan_side, key, lan_address, lan_port);
	port = bpf_map_lookup_elem(&ports, &lan_side);
	if (port && *port == place_of(key) && !bpf_map_delete_elem(&ports, &lan_side))
		__sync_fetch_and_add(entries, -1);
	return 0;
}

/* The flow of the LAN socket at the packet's `local` end. It sets the packet's key. */
static __always_inline struct flow *find_flow(const struct site *site, struct packet *p,
					      const enum end local)
{
	struct flow *flow;
	__u32 place;

	p->key = KEY_OF(p, local);
	flow = flow_at(site, p);
	if (flow && BELONGS_TO(flow, p, local))
		return flow;
	place = moved_port(&p->key, &p->address[local]);
	if (!place)
		return NULL;
	set_place(&p->key, place);
	flow = flow_at(site, p);
	return flow && BELONGS_TO(flow, p, local) ? flow : NULL;
}

/* One insertion claims the port, on all links and against all CPUs. Returns whether it has. */
static __always_inline bool insert_flow(const struct flow_key *key, const struct flow *flow)
{
	if (bpf_map_update_elem(&flows, key, flow, BPF_NOEXIST))
		return false;
	if (flow->lan_port == place_of(key) || link_port(key, &flow->lan_address, flow->lan_port, true))
		return true;
	bpf_map_delete_elem(&flows, key);
	return false;
}

#define NO_TICKET (-1)

/*
 * Tells the flow from any that later gets its memory, which an LRU map reuses at once. A new flow's
 * bytes arrive there in no order, so only a second lookup shows that they are whole and at this key.
 */
__noinline __s64 ticket_of(const struct flow_key *key, struct flow *flow)
{
	struct flow_key own_key;
	__s64 ticket;

	if (!key || !flow)
		return NO_TICKET;
	own_key = *key;
	/* Atomic, so that no later read overtakes it. */
	ticket = __sync_fetch_and_add(&flow->ticket, 0);
	return bpf_map_lookup_elem(&flows, &own_key) == flow ? ticket : NO_TICKET;
}

/* For one atomic operation on both. */
union resources_and_ticket {
	struct {
		__u32 resources;
		__u32 ticket;
	};
	__u64 both;
};

/* Returns the resources that the flow had, or none if it is not the one with this ticket any more. */
static __always_inline __u32 take_out(struct flow *flow, __s64 ticket)
{
	for (int tries = 0; tries < 3; tries++) {
		union resources_and_ticket held = { .both = *(volatile pair *)&flow->resources }, ended = held;

		if (held.ticket != ticket || !(held.resources & TABLE_ENTRY))
			break;
		ended.resources &= ~(TABLE_ENTRY | ADMISSION | HOST_SHARE);
		if (__sync_val_compare_and_swap((pair *)&flow->resources, held.both, ended.both) == held.both)
			return held.resources;
	}
	return 0;
}

/* Removes the flow, if it still has the ticket. Whoever judges a flow by its age reads that first. */
__noinline int forget(const struct flow_key *key, struct flow *flow, __s64 ticket)
{
	struct flow_key own_key;
	__u32 resources;

	if (!key || !flow || !(resources = take_out(flow, ticket)))
		return 0;
	flow->state = CLOSED;
	if (resources & CACHE_SLOTS)
		uncache(key, flow);
	settle_flow(key, flow);
	give_back(flow, resources);
	report_silent_losers(key, flow);
	if (flow->lan_port != place_of(key))
		unlink_port(key, &flow->lan_address, flow->lan_port);
	own_key = *key;
	delete_from_previous(&own_key);
	bpf_map_delete_elem(&flows, &own_key);
	return 0;
}

static __always_inline void count_packet(const struct __sk_buff *skb, const struct packet *p,
					 struct flow *flow, const enum direction direction)
{
	add_traffic(flow, direction, traffic_of(p->length, headers_of(p), segments_of(skb, p->length - headers_of(p))));
}

static __always_inline void put_on_link(struct site *site, struct flow *flow, __u32 link,
					__u32 family, __u32 owners)
{
	flow->keeps_address = contains(owners, link);
	flow->link_epoch = uplink_at(site, link, family)->epoch;
	if (!contains(aliased_links(site, family), link))
		flow->alias = 0;
	else if (flow->keeps_address)
		flow->alias = alias_at(&flow->lan_address);
	else
		flow->alias = alias_for(&flow->lan_address, flow->label, link);
	flow->link = link;
}

/* A flow that fell back on a link outside its rule leaves that link for any better tier. */
static __always_inline void widen_choices(struct flow *flow)
{
	if (flow->choices && !contains(flow->choices, flow->link))
		flow->choices = ALL_LINKS;
}

static __always_inline void strand(struct site *site, const struct flow_key *key, struct flow *flow,
				   __u32 family)
{
	/* Only now does the epoch still tell which address it had. */
	uncache(key, flow);
	record_end(key, flow);
	flow->link_epoch = uplink_at(site, flow->link, family)->epoch - MAX_SOURCES;
	uncache(key, flow);
}

/* Notes the interface and the MAC by which the flow's host is reached. */
static __always_inline void learn_lan(struct site *site, const struct flow_key *key, struct flow *flow,
				      __u32 ifindex, const void *mac)
{
	if (flow->lan != NO_LAN && lan_at(site, flow->lan)->ifindex == ifindex &&
	    same_mac(flow->lan_mac, mac))
		return;
	copy_mac(flow->lan_mac, mac);
	flow->lan = site->lans[0].ifindex == ifindex ? 0 : lan_index(ifindex);
	if (flow->offloaded)
		uncache(key, flow);
}
