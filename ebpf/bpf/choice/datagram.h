/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Gives a link and a port to the flows that are not TCP: UDP, ping, and protocols without ports. */
#pragma once

#include "choice/links.h"
#include "table/mappings.h"

/* A datagram flow leaves a dead link for any live one, and a standby link for a better tier. */
__noinline int tenable_links(const struct packet *p, __u32 choices)
{
	struct site *config = only_entry(&site);
	__u32 working;

	if (!p || !config)
		return 0;
	working = (working_links(config, p) ?: usable_links(config, p->family)) & ~p->wrapper;
	return top_tier(config, ALL_LINKS, working & choices, p->family) & working;
}

static __always_inline bool can_stay(const struct packet *p, __u32 link, __u32 choices)
{
	return contains(tenable_links(p, choices), link);
}

/* A socket keeps its link for every destination, unless the operator has a rule that says otherwise. */
static __always_inline bool may_follow_socket(struct site *site, const struct packet *p, const struct rule *rule,
					      const struct mapping *mapping)
{
	__u32 links = ALL_LINKS;

	if (names_links(rule))
		links = best_of(site, racing_links(p), p);
	if (follows_own_order(rule) && mapping->choices != rule->links)
		links = first_in_order(p, links);
	return contains(links & allowed_by(rule), mapping->link) &&
	       can_stay(p, mapping->link, mapping->choices | rule->links);
}

/* Keeps the socket's mapping and the pair's call alive, and on a link where they can stay. */
static __always_inline void keep_mapping(struct site *site, const struct packet *p,
					 const struct flow *flow)
{
	struct mapping *mapping;

	if (!needs_mapping(p) || p->owner.is_link_address)
		return;
	if (p->kind == KIND_UDP && flow->affinity == SOFT && flow->choices && flow->races != RACES_INITIALS)
		keep_call(p, flow, tenable_links(p, ALL_LINKS));
	mapping = mapping_at(site, p, p->key.wan_port);
	if (!mapping)
		add_mapping(p, flow);
	else if (!BELONGS_TO(mapping, p, SOURCE))
		return;
	else if (can_stay(p, mapping->link, mapping->choices))
		mapping->last_seen = p->now;
	else
		*mapping = mapping_for(p, flow);
}

/* Gives a new flow a link, or an old one another: its caller's, its socket's, or single_link()'s. */
__noinline enum outcome place_datagram_flow(const struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	__u32 caller, choices, link;
	struct mapping *mapping;
	bool is_news = true;

	if (!config || !rule || !flow)
		return IMPOSSIBLE;
	mapping = own_mapping(config, p, p->key.wan_port);
	/* A flow that our side opened has no caller, though a late reply may look like one. */
	caller = flow->choices ? 0 : called_on(p) & allowed_by(rule);
	if (caller && can_stay(p, one_of(caller, 0), 0)) {
		link = caller;
		choices = 0;
	} else if (mapping && may_follow_socket(config, p, rule, mapping)) {
		link = 1 << bounded(mapping->link, MAX_LINKS);
		choices = (mapping->choices | rule->links) & allowed_by(rule);
		/* The socket's link is no reason to move the pair's connections. */
		is_news = !recall_link(p, rule->affinity);
	} else {
		link = single_link(p);
		choices = rule->links;
	}
	if (!link)
		return DROPPED + NO_LINK;
	follow_rule(flow, p);
	put_on_link(config, flow, lowest_bit(link), p->family, p->owner.links);
	flow->choices = choices;
	if (p->opens_quic && !mapping && !caller)
		flow->races = RACES_INITIALS;
	/* A ping or a DNS query says nothing of where the pair's connections are best off. */
	else if (choices && is_news &&
		 (rule->affinity != SOFT || (p->kind == KIND_UDP && needs_mapping(p))))
		remember_link(p, flow);
	widen_choices(flow);
	return NEXT;
}

/* Leaves the new flow's key in the packet. */
static __always_inline enum outcome open_datagram_flow(struct __sk_buff *skb, struct site *site,
						       struct packet *p)
{
	struct flow *flow = draft_flow(skb, site, p, OPENING);
	/* A source that a link owns may be a server, which must answer from its own port. So may the router. */
	bool keeps_port = p->owner.links || called_on(p) || (aliased_links(site, p->family) && has_addresses_to_itself(p));

	if (!flow)
		return IMPOSSIBLE;
	p->key.wan_port = needs_mapping(p) && !keeps_port ? port_for_socket(p) : p->port[SOURCE];
	if (p->owner.is_link_address)
		put_on_link(site, flow, one_of(p->owner.links, p->link), p->family, p->owner.links);
	else
		TRY(place_datagram_flow(p, flow));
	TRY(open_flow(site, p, p->key.wan_port));
	keep_mapping(site, p, flow);
	return NEXT;
}

/* In the log and in its host's counts, a flow that moves is a new one. */
static __always_inline enum outcome move_datagram_flow(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	/* It has its port on one address alone, so its next packet has to open another flow. */
	if (p->key.alias) {
		forget(&p->key, flow, ticket_of(&p->key, flow));
		return DROPPED + LINK_DOWN;
	}
	find_rule(skb, p);
	if (!racing_links(p))
		return DROPPED + NO_LINK;
	uncache(&p->key, flow);
	settle_flow(&p->key, flow);
	take_from(flow, RECORDED);
	flow->packets[OUTBOUND] = flow->packets[INBOUND] = flow->bytes[OUTBOUND] = flow->bytes[INBOUND] = 0;
	note_start(flow);
	return place_datagram_flow(p, flow);
}

static __always_inline enum outcome track_outbound_datagram(struct __sk_buff *skb, struct packet *p,
							    struct flow *flow)
{
	struct site *config = only_entry(&site);
	bool must_move;

	if (!p || !flow || !config)
		return IMPOSSIBLE;
	keep_flow(config, p, flow);
	must_move = is_stranded(config, flow, p->family) || !can_stay(p, flow->link, flow->choices);
	/* A reply may have set `last_seen`, and keeps no mapping alive. */
	if (!must_move && flow->last_seen == p->now && (flow->state != ESTABLISHED || !needs_mapping(p)))
		return NEXT;
	flow->last_seen = p->now;
	find_owner(p);
	if (p->owner.is_link_address)
		put_on_link(config, flow, one_of(p->owner.links, flow->link), p->family, p->owner.links);
	else if (must_move)
		TRY(move_datagram_flow(skb, p, flow));
	if (must_move)
		uncache(&p->key, flow);
	keep_mapping(config, p, flow);
	return NEXT;
}

static __always_inline void track_inbound_datagram(struct site *site, const struct packet *p,
						   struct flow *flow)
{
	flow->last_seen = p->now;
	if (flow->state != ESTABLISHED) {
		flow->offloaded = p->protocol == IPPROTO_UDP && flow->races != RACES_QUERIES;
		flow->state = ESTABLISHED;
		if (is_dns(&p->key))
			release(flow, HOST_SHARE);
	}
	keep_flow(site, p, flow);
}
