/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Hands the flows that a rule bonds to the agent, untranslated, through a TUN device. Their replies
 * come in by that device, and never meet the datapath. Each function may return NOT_JUDGED, and the
 * packet then goes on as if there were no bond.
 */
#pragma once

#include "race_finish.h"
#include "race_start.h"

static __always_inline bool has_bond(const struct site *site)
{
	return site->bond.devices[0];
}

static __always_inline __u32 families_reached(const struct site *site)
{
	return agent_is_present() ? site->bond.families : 0;
}

/* A connection cannot change its address, so it waits. Other flows go by a link meanwhile. */
static __always_inline bool stays_bonded(const struct site *site, const struct packet *p)
{
	return p->kind == KIND_TCP || contains(families_reached(site), p->family);
}

static __noinline int send_to_bond(const struct site *site, const struct packet *p, __u32 class)
{
	if (p->fragmented && p->kind != KIND_LATER_FRAGMENT)
		remember_fragment(p, OUTBOUND, &p->address[SOURCE], FIRST_BONDED + class);
	return bpf_redirect(site->bond.devices[bounded(class, BOND_CLASSES)], 0);
}

/* Nothing sweeps the map: an old entry is no longer believed, and a SYN replaces a connection's. */
static __always_inline struct bonded_flow *bonded_flow_at(struct site *site,
							  const struct arrival_key *key)
{
	struct bonded_flow *flow = bpf_map_lookup_elem(&bonded, key);

	if (!flow || key->protocol == IPPROTO_TCP)
		return flow;
	return seconds_since(&flow->last_seen) <= (__s64)datagram_timeout(site, key->protocol) ? flow : NULL;
}

/* The state is only for `synrace flows`, and for knowing which connections a restart cuts off. */
static __always_inline void follow_bonded_flow(struct bonded_flow *flow, const struct packet *p)
{
	flow->last_seen = now_seconds();
	if (p->tcp_flags & RST)
		flow->state = CLOSED;
	else if (p->tcp_flags & FIN)
		flow->state = CLOSING;
	else if (flow->state == OPENING && !(p->tcp_flags & SYN))
		flow->state = ESTABLISHED;
}

__noinline int is_for_hub(const struct packet *p)
{
	struct site *config = only_entry(&site);

	for (int i = 0; p && config && i < MAX_HUB_ADDRESSES; i++)
		if (same_address(&config->bond.hub_addresses[i], &p->address[DESTINATION]))
			return true;
	return false;
}

/* Returns the WAN port of the flow that the packet's socket has on the links, or -1. */
__noinline int port_on_links(const struct packet *p)
{
	struct site *config = only_entry(&site);
	struct place place;

	if (!p || !config)
		return -1;
	if (find_at_own_port(config, p, SOURCE, &place))
		return p->port[SOURCE];
	return find_moved_port(p, SOURCE, PORT_CHOICES);
}

/* Whether it is from a socket bound to a link, answers a caller, or has a flow on a link already. */
static __always_inline bool belongs_to_a_link(const struct packet *p, bool is_syn)
{
	struct owner owner = owner_of(&p->address[SOURCE]);
	int port;

	if (owner.is_link_address)
		return true;
	if (!is_syn && ((p->kind == KIND_TCP && owner.links) || arrived_on(p, SOURCE)))
		return true;
	port = port_on_links(p);
	return port >= 0 && (!is_syn || examine_slot(p, port) == SLOT_REPEATED);
}

/* For a packet that is not in a flow which stays bonded. Returns its class, or one of these. */
#define NOT_BONDED (-1)
#define CONFINED_TO_BOND (-2)

/* For a packet that its rule bonds. */
static __always_inline int class_if_reached(struct site *site, const struct rule *rule,
					    const struct packet *p, bool is_syn)
{
	__u32 families = families_reached(site);

	/* A segment of no known flow may be one that the map has evicted, and must not be reset. */
	if (contains(families, p->family) || (p->kind == KIND_TCP && !is_syn && !families))
		return rule->bond_class;
	return rule->falls_back ? NOT_BONDED : CONFINED_TO_BOND;
}

__noinline int choose_bond(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	const struct rule *rule;
	bool is_syn;

	if (!p || !config || !p->steered)
		return NOT_BONDED;
	is_syn = has_flags(p, SYN | ACK, SYN);
	find_rule(skb, p);
	rule = rule_of(p);
	if (!rule || !rule->bonds || is_for_hub(p) || belongs_to_a_link(p, is_syn))
		return NOT_BONDED;
	return class_if_reached(config, rule, p, is_syn);
}

__noinline int bond_flow(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct bonded_flow *flow, fresh = { .state = OPENING };
	struct arrival_key key;
	int class;

	if (!p || !config)
		return TC_ACT_SHOT;
	key = arrival_of(p, SOURCE);
	flow = bonded_flow_at(config, &key);
	if (flow && has_flags(p, SYN | ACK, SYN)) {
		/* Even a repeated SYN chooses afresh, as the hub may have gone since the first. */
		bpf_map_delete_elem(&bonded, &key);
	} else if (flow) {
		follow_bonded_flow(flow, p);
		if (stays_bonded(config, p))
			return send_to_bond(config, p, flow->class);
	}
	class = choose_bond(skb, p);
	if (class < 0)
		return class == CONFINED_TO_BOND ? drop(BOND_DOWN) : NOT_JUDGED;
	fresh.class = class;
	follow_bonded_flow(&fresh, p);
	insert(&bonded, &key, &fresh, BPF_ANY);
	return send_to_bond(config, p, class);
}

/* An error about a packet that came out of the bond. */
__noinline int bond_icmp_error(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct bonded_flow *flow;
	struct arrival_key key;
	struct packet quote;

	if (!p || !config || parse_quote(skb, p, &quote) != PARSED || quote.kind > KIND_PORTLESS)
		return NOT_JUDGED;
	key = arrival_of(&quote, DESTINATION);
	flow = bonded_flow_at(config, &key);
	return flow && stays_bonded(config, &quote) ? send_to_bond(config, p, flow->class) : NOT_JUDGED;
}

/* A function of its own, which keeps all this off the stack of the racing paths. */
__noinline int offer_to_bond(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct fragment *fate;

	if (!p || !config)
		return TC_ACT_SHOT;
	switch (p->kind) {
	case KIND_LATER_FRAGMENT:
		fate = recall_fragment(p, OUTBOUND);
		return fate && fate->link >= FIRST_BONDED ? send_to_bond(config, p, fate->link - FIRST_BONDED) :
							    NOT_JUDGED;
	case KIND_ICMP_ERROR:
		return bond_icmp_error(skb, p);
	case KIND_ECHO_REPLY:
	case KIND_ICMP_OTHER:
		return NOT_JUDGED;
	default:
		return bond_flow(skb, p);
	}
}
