/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Flows that are not raced: UDP, ping, and protocols without ports. */
#pragma once

#include "ownership.h"
#include "verdict.h"

/* Resolvers use a new port for each query, and would soon own them all. */
static __always_inline bool needs_mapping(const struct packet *p)
{
	return p->kind != KIND_PORTLESS && p->port[DESTINATION] != DNS_PORT;
}

static __always_inline struct mapping *mapping_at(struct site *site, const struct packet *p,
						  __u16 wan_port)
{
	struct mapping_key key = { wan_port, p->protocol, p->family };
	struct mapping *mapping = bpf_map_lookup_elem(&mappings, &key);

	if (mapping && seconds_since(&mapping->last_seen) <= (__s64)datagram_timeout(site, p->protocol))
		return mapping;
	return NULL;
}

/*
 * Returns the port that the socket has, or else one that no socket has, or else -1. A source that a
 * link owns gets none: it may be a server, which must answer from its own port. The same goes for
 * a server on the router.
 */
__noinline int mapped_port(const struct packet *p, __u32 owning_links)
{
	struct site *config = only_entry(&site);
	int free_port = -1;

	if (!p || !config || owning_links || !needs_mapping(p) || called_on(p))
		return -1;
	for (__u32 choice = 0; choice < PORT_CHOICES; choice++) {
		__u16 port = port_choice(&p->address[SOURCE], p->port[SOURCE], choice);
		struct mapping *mapping = mapping_at(config, p, port);

		if (mapping && BELONGS_TO(mapping, p, SOURCE))
			return port;
		if (!mapping && free_port < 0)
			free_port = port;
	}
	return free_port;
}

/* A datagram flow leaves a dead link for any live one, and a standby link for a better tier. */
static __always_inline bool can_stay(struct site *site, __u32 link, __u32 choices, __u32 family)
{
	return contains(healthy_links(site, family) ?: usable_links(site, family), link) &&
	       !(outranking(site, link, family) & choices);
}

/* The mapping that the packet's socket has at the port, if any. */
static __noinline struct mapping *own_mapping(struct site *site, const struct packet *p,
					      __u16 wan_port)
{
	struct mapping *mapping = needs_mapping(p) ? mapping_at(site, p, wan_port) : NULL;

	return mapping && BELONGS_TO(mapping, p, SOURCE) ? mapping : NULL;
}

/* Keeps the socket's mapping alive, and on a link where it can stay. */
static __noinline void keep_mapping(struct site *site, const struct packet *p, __u16 wan_port,
				    const struct flow *flow)
{
	struct mapping_key key = { wan_port, p->protocol, p->family };
	struct mapping fresh = { p->address[SOURCE], p->port[SOURCE], flow->link, flow->choices,
				 now_seconds() };
	struct mapping *mapping;

	if (!needs_mapping(p))
		return;
	mapping = mapping_at(site, p, wan_port);
	if (!mapping)
		insert(&mappings, &key, &fresh, BPF_ANY);
	else if (!BELONGS_TO(mapping, p, SOURCE))
		return;
	else if (can_stay(site, mapping->link, mapping->choices, p->family))
		mapping->last_seen = fresh.last_seen;
	else
		*mapping = fresh;
}

/*
 * Gives a new flow a link, or an old one another: its caller's, its socket's, or else `link`, which
 * is single_link()'s choice. Returns 0 on success.
 */
__noinline int place_datagram_flow(const struct packet *p, struct flow *flow, __u32 wan_port,
				   int link)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	struct mapping *mapping;
	__u32 caller, choices;
	bool is_news = true;

	if (!config || !rule || !flow)
		return -1;
	mapping = own_mapping(config, p, wan_port);
	/* A flow that our side opened has no caller, though a late reply may look like one. */
	caller = flow->choices ? 0 : called_on(p) & allowed_by(rule);
	if (caller && can_stay(config, one_of(caller, 0), 0, p->family)) {
		link = one_of(caller, 0);
		choices = 0;
	} else if (mapping && can_stay(config, mapping->link, mapping->choices | rule->links, p->family) &&
		   contains(allowed_by(rule), mapping->link)) {
		link = mapping->link;
		choices = (mapping->choices | rule->links) & allowed_by(rule);
		/* The socket's link is no reason to move the pair's connections. */
		is_news = !recall_link(config, &p->address[SOURCE], &p->address[DESTINATION],
				       rule->affinity);
	} else {
		choices = rule->links;
	}
	if (link < 0)
		return -1;
	put_on_link(config, flow, link, p->family, p->owner.links);
	follow_rule(flow, p);
	flow->choices = choices;
	if (p->opens_quic && !mapping && !caller)
		flow->races = RACES_INITIALS;
	/* A ping or a DNS query says nothing of where the pair's connections are best off. */
	else if (choices && is_news &&
		 (rule->affinity != SOFT || (p->kind == KIND_UDP && needs_mapping(p))))
		remember_link(config, flow, &p->address[DESTINATION], p->family);
	widen_choices(flow);
	keep_mapping(config, p, wan_port, flow);
	return 0;
}

/* Returns 0 if the packet's flow now has the port. */
__noinline int claim_for_datagram(const struct packet *p, __u32 wan_port, int link)
{
	struct site *config = only_entry(&site);
	struct transient *entry;
	struct flow *holder;
	struct place place;

	if (!p || !config)
		return -1;
	place.key = key_at_port(p, wan_port);
	holder = flow_at(config, &place);
	if (holder)
		return BELONGS_TO(holder, p, SOURCE) ? 0 : -1;
	/* Only an entry seen to be dead is deleted: any other is another CPU's fresh claim. */
	holder = bpf_map_lookup_elem(&transients, &place.key);
	if (holder && !is_live(config, &place.key, holder))
		bpf_map_delete_elem(&transients, &place.key);
	entry = draft_flow(p, OPENING);
	if (!entry)
		return -1;
	if (p->owner.is_link_address)
		put_on_link(config, &entry->flow, link, p->family, p->owner.links);
	else if (place_datagram_flow(p, &entry->flow, wan_port, link))
		return -1;
	return insert(&transients, &place.key, entry, BPF_NOEXIST);
}

/* Returns the new flow's WAN port, or -1. */
static __always_inline int open_datagram_flow(const struct packet *p)
{
	int link = p->owner.is_link_address ? (int)one_of(p->owner.links, p->link) : single_link(p);
	int port = mapped_port(p, p->owner.links);

	if (port >= 0 && !claim_for_datagram(p, port, link))
		return port;
	/* With every port mapped, one that is merely free toward this destination has to do. */
	for (__u32 choice = 0; choice < port_choices(p, p->owner); choice++) {
		port = port_choice(&p->address[SOURCE], p->port[SOURCE], choice);
		if (!claim_for_datagram(p, port, link))
			return port;
	}
	return -1;
}

/* Returns false when the flow has no link to go on. */
static __noinline bool track_outbound_datagram(struct __sk_buff *skb, struct site *site,
					       struct packet *p, const struct place *place,
					       struct flow *flow)
{
	bool must_move = is_stranded(site, flow, p->family) ||
			 !can_stay(site, flow->link, flow->choices, p->family);
	__u32 now = now_seconds();

	if (!must_move && flow->last_seen == now)
		return true;
	flow->last_seen = now;
	p->owner = owner_of(&flow->lan_address);
	if (p->owner.is_link_address) {
		put_on_link(site, flow, one_of(p->owner.links, flow->link), p->family, p->owner.links);
		return true;
	}
	if (!must_move) {
		keep_mapping(site, p, place->key.wan_port, flow);
		return true;
	}
	find_rule(skb, p);
	if (place_datagram_flow(p, flow, place->key.wan_port, single_link(p)))
		return false;
	uncache(&place->key, flow);
	return true;
}

static __always_inline void track_inbound_datagram(struct site *site, struct place *place,
						   struct flow *flow)
{
	flow->last_seen = now_seconds();
	if (!place->is_transient)
		return;
	flow->state = ESTABLISHED;
	/* Conntrack has no window to fall behind on, so the agent's leave is not needed. */
	flow->offloaded = place->key.protocol == IPPROTO_UDP && flow->races != RACES_QUERIES;
	/* Outsiders can cause these, and must leave room for TCP. The rest work from `transients`. */
	promote(place, flow, site->max_flows / 4 * 3);
}
