/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Opens a flow at a port that is free toward its destination: the one it wants, or else any. */
#pragma once

#include "table/lease.h"
#include "table/owners.h"
#include "table/transients.h"

#define FIRST_UNPRIVILEGED_PORT 1024

/* With 95% of the ports in use, one flow in 500,000 finds none. */
#define PORT_TRIES 256
/* After these, the port of a flow that is over will do. */
#define TRIES_FOR_AN_UNUSED_PORT 8

/* The same for each of the socket's packets, so two CPUs that open one flow at once will meet. */
__noinline int port_to_try(const struct packet *p, __u32 turn)
{
	struct site *config = only_entry(&site);
	const pair *lan;
	__u64 hash;

	if (!p || !config)
		return 0;
	lan = (const pair *)&p->address[SOURCE];
	hash = mix(mix(lan[0] + config->secrets[0]) + lan[1]) + config->secrets[1];
	hash = mix(mix(hash + (p->port[SOURCE] | turn << 16)));
	return FIRST_UNPRIVILEGED_PORT + ((hash >> 32) * (65536 - FIRST_UNPRIVILEGED_PORT) >> 32);
}

/* A new entry for the packet's flow, for the caller to complete. After find_owner(). */
static __noinline struct flow *draft_flow(struct __sk_buff *skb, struct site *site,
					  const struct packet *p, enum flow_state state)
{
	struct flow *flow = only_entry(&draft);
	struct ethhdr *ethernet;

	if (!flow)
		return NULL;
	__builtin_memset(flow, 0, sizeof(*flow));
	flow->lan_address = p->address[SOURCE];
	flow->lan_port = p->port[SOURCE];
	flow->state = state;
	flow->lan = NO_LAN;
	flow->path = is_direct(p) ? DIRECT : p->steered ? STEERED : UNSTEERED;
	/* As long ago as a clock that wraps can say. */
	flow->leased_at[OUTBOUND] = flow->leased_at[INBOUND] = now_jiffies() ^ 1u << 31;
	renew_lease(site, flow, OUTBOUND);
	flow->last_seen = p->now;
	note_start(flow);
	/* Until it gets a real one, any that the port's last flow is unlikely to have had. */
	flow->ticket = ~now_jiffies();
	/* The router's own sockets must outlive a full table, to let its operator in. */
	flow->resources = TABLE_ENTRY | (p->owner.is_link_address || is_routers_own(p) ? 0 : HOST_SHARE);
	if (is_direct(p) && (ethernet = bytes_at(skb, 0, ETH_HLEN)))
		learn_lan(site, &p->key, flow, skb->ifindex, ethernet->h_source);
	return flow;
}

enum claim {
	TAKEN,
	CLAIMED,
	OPEN_ALREADY, /* by another CPU, for the same socket */
};

/* For a port on all links: whether a flow has it on the one address that the draft would have on `link`. */
__noinline int is_taken_on_alias(const struct packet *p, __u32 link)
{
	struct site *config = only_entry(&site);
	struct flow *flow = only_entry(&draft);
	struct flow_key key;

	if (!p || !config || !flow || !contains(aliased_links(config, p->family), link))
		return false;
	key = p->key;
	key.alias = alias_id(alias_at(contains(p->owner.links, link) ?
					      &flow->lan_address :
					      address_on(config, &flow->lan_address, flow->label, link, p->family)));
	return key.alias && live_flow(config, &key, p->now);
}

/* For a port on one alias: whether the flow that has it on all links is on that address, or may come to be. */
__noinline int is_taken_on_all(const struct packet *p)
{
	struct site *config = only_entry(&site);
	struct flow *flow = only_entry(&draft), *holder;
	const struct alias *alias;
	struct flow_key key;

	if (!p || !config || !flow || !(alias = live_alias(flow->alias)))
		return true;
	key = p->key;
	key.alias = 0;
	holder = live_flow(config, &key, p->now);
	return holder &&
	       (holder->alias == alias->tag || alias_for(&holder->lan_address, holder->label, alias->link) == alias->tag ||
		(!holder->alias && same_address(&alias->address, &uplink_at(config, alias->link, p->family)->address)));
}

static __always_inline bool is_taken_under_another_key(const struct packet *p)
{
	if (p->key.alias)
		return is_taken_on_all(p);
	for (__u32 link = 0; link < MAX_LINKS; link++)
		if (is_taken_on_alias(p, link))
			return true;
	return false;
}

/* Inserts the draft at the packet's key. */
__noinline enum claim claim_port(const struct packet *p, __u32 may_displace)
{
	struct site *config = only_entry(&site);
	struct flow *flow = only_entry(&draft), *holder;
	struct flow_key key;
	__s64 ticket;

	if (!p || !config || !flow)
		return TAKEN;
	key = p->key;
	holder = bpf_map_lookup_elem(&flows, &key);
	ticket = holder ? ticket_of(&key, holder) : NO_TICKET;
	if (holder && (!is_live(config, &key, holder, p->now) ||
		       (may_displace && is_over(&key, holder) && !BELONGS_TO(holder, p, SOURCE))))
		forget(&key, holder, ticket);
	else if (holder || is_in_previous(&key))
		return holder && BELONGS_TO(holder, p, SOURCE) ? OPEN_ALREADY : TAKEN;
	if (aliased_links(config, p->family) && is_taken_under_another_key(p))
		return TAKEN;
	if (insert_flow(&key, flow))
		return CLAIMED;
	/* Another CPU may still be removing the socket's last flow. */
	holder = live_flow(config, &key, p->now);
	return holder && BELONGS_TO(holder, p, SOURCE) ? OPEN_ALREADY : TAKEN;
}

__noinline enum claim claim_any_port(struct packet *p)
{
	enum claim claim = TAKEN;

	for (__u32 turn = 0; p && turn < PORT_TRIES && claim == TAKEN; turn++) {
		p->key.wan_port = port_to_try(p, turn);
		claim = claim_port(p, turn >= TRIES_FOR_AN_UNUSED_PORT);
	}
	return claim;
}

/* Gives up the draft's other links, so that it needs a port only on one alias. Returns whether it has one. */
__noinline int keep_to_alias(struct packet *p)
{
	struct site *config = only_entry(&site);
	struct flow *flow = only_entry(&draft);
	__u32 links;

	if (!p || !config || !flow || p->key.alias)
		return false;
	links = flow->state == RACING ? flow->race.picked : 1 << bounded(flow->link, MAX_LINKS);
	links &= aliased_links(config, p->family) & ~p->owner.links;
	if (!links || !(flow->alias = alias_for(&flow->lan_address, flow->label, lowest_bit(links))))
		return false;
	if (flow->state == RACING)
		flow->race.entrants = flow->race.picked = links & -links;
	else
		flow->choices = flow->races = 0;
	p->key.alias = alias_id(flow->alias);
	return true;
}

/* A race is worth more than the port that the socket has chosen. */
static __always_inline enum claim claim_best_port(struct packet *p, const struct flow *flow)
{
	enum claim claim = claim_port(p, false);

	if (claim == TAKEN && !is_several(flow->race.picked) && keep_to_alias(p))
		claim = claim_port(p, false);
	if (claim != TAKEN || p->kind == KIND_PORTLESS)
		return claim;
	claim = claim_any_port(p);
	return claim == TAKEN && keep_to_alias(p) ? claim_any_port(p) : claim;
}

/* Inserts the draft, and leaves its key in the packet. */
static __always_inline enum outcome open_flow(struct site *site, struct packet *p, __u16 wanted_port)
{
	struct flow *flow = only_entry(&draft);
	enum claim claim;

	if (!flow)
		return IMPOSSIBLE;
	if (flow->resources & HOST_SHARE)
		TRY(charge_host(p));
	set_place(&p->key, wanted_port);
	claim = claim_best_port(p, flow);
	if (claim != CLAIMED) {
		release(flow, HOST_SHARE);
		return claim == TAKEN ? DROPPED + NO_PORT : NEXT;
	}
	count_hit(flow->label);
	/* Being looked up also keeps it from being the first that a full LRU map evicts. */
	flow = flow_at(site, p);
	if (flow)
		enqueue(&p->key, flow);
	return NEXT;
}
