/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Hands the flows that a rule bonds to the agent, untranslated, through a TUN device. Their replies
 * come in by that device, and never meet the datapath. Any other packet goes on as if there were
 * no bond.
 */
#pragma once

#include "packet/parse.h"
#include "race/tcp_start.h"

static __always_inline bool has_bond(const struct site *site)
{
	return site->bond.devices[0];
}

static __always_inline __u32 families_reached(const struct site *site, const struct packet *p)
{
	return p->has_agent ? site->bond.families : 0;
}

/* A connection cannot change its address, so it waits. Other flows go by a link meanwhile. */
static __always_inline bool stays_bonded(const struct site *site, const struct packet *p)
{
	return p->kind == KIND_TCP || contains(families_reached(site, p), p->family);
}

static __noinline enum outcome send_to_bond(const struct site *site, const struct packet *p, __u32 class)
{
	if (p->fragmented && p->kind != KIND_LATER_FRAGMENT)
		remember_fragment(p, OUTBOUND, &p->address[SOURCE], FIRST_BONDED + class);
	add_usage(&p->address[SOURCE], BY_BOND, p->length, 0);
	return redirect(site->bond.devices[bounded(class, BOND_CLASSES)], 0);
}

/* Nothing sweeps the map: an old entry is no longer believed, and a SYN replaces a connection's. */
static __always_inline struct bonded_flow *bonded_flow_at(struct site *site,
							  const struct arrival_key *key, __u32 now)
{
	struct bonded_flow *flow = bpf_map_lookup_elem(&bonded, key);

	if (!flow || key->protocol == IPPROTO_TCP)
		return flow;
	return is_within(datagram_timeout(site, key->protocol), flow->last_seen, now) ? flow : NULL;
}

/* The state is only for `synrace flows`, and for knowing which connections a restart cuts off. */
static __always_inline void follow_bonded_flow(struct bonded_flow *flow, const struct packet *p)
{
	flow->last_seen = p->now;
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

/* Whether it is from a socket bound to a link, answers a caller, or has a flow on a link already. */
__noinline int belongs_to_a_link(struct packet *p)
{
	struct site *config = only_entry(&site);
	struct flow *flow;

	if (!p || !config)
		return false;
	find_owner(p);
	if (p->owner.is_link_address)
		return true;
	if (!is_syn(p) && ((p->kind == KIND_TCP && p->owner.links) || arrived_on(p, SOURCE)))
		return true;
	flow = find_flow(config, p, SOURCE);
	/* A datagram flow that this same rule has put on a link was only waiting for the bond. */
	if (flow && p->kind != KIND_TCP && flow->choices && flow->label == label_of(p) &&
	    contains(families_reached(config, p), p->family))
		return false;
	if (!flow || !is_syn(p) || repeats_syn(config, p, flow))
		return flow != NULL;
	forget(&p->key, flow, ticket_of(&p->key, flow));
	return false;
}

/* For a packet that its rule bonds. It is REDIRECT if the bond takes it. */
static __always_inline enum outcome try_bond(struct site *site, const struct rule *rule,
					     const struct packet *p)
{
	__u32 families = families_reached(site, p);

	/* A segment of no known flow may be one that the map has evicted, and must not be reset. */
	if (contains(families, p->family) || (p->kind == KIND_TCP && !is_syn(p) && !families))
		return REDIRECT;
	return rule->falls_back ? NEXT : DROPPED + BOND_DOWN;
}

/* The agent keeps an entry without a remote end for each TCP socket that a port forward leads to. */
__noinline int is_from_a_forward(const struct packet *p)
{
	struct arrival_key key = { .protocol = IPPROTO_TCP };

	if (!p || p->kind != KIND_TCP || is_syn(p))
		return false;
	key.local_address = p->address[SOURCE];
	key.local_port = p->port[SOURCE];
	return bpf_map_lookup_elem(&bonded, &key) != NULL;
}

/* The agent enters a forward's flows, and knows nothing of the rules. */
static __always_inline void classify(struct bonded_flow *flow, const struct packet *p)
{
	const struct rule *rule = rule_of(p);

	if (rule && rule->bonds) {
		flow->class = rule->bond_class;
		flow->label = label_of(p);
	}
}

__noinline enum outcome bond_flow(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct bonded_flow *flow, fresh = { .state = OPENING };
	struct arrival_key key;
	const struct rule *rule;
	enum outcome outcome;

	if (!p || !config)
		return IMPOSSIBLE;
	key = arrival_of(p, SOURCE);
	flow = bonded_flow_at(config, &key, p->now);
	if (flow && is_syn(p)) {
		/* Even a repeated SYN chooses afresh, as the hub may have gone since the first. */
		bpf_map_delete_elem(&bonded, &key);
	} else if (flow) {
		follow_bonded_flow(flow, p);
		if (!flow->label && !flow->class) {
			find_rule(skb, p);
			classify(flow, p);
		}
		if (stays_bonded(config, p))
			return send_to_bond(config, p, flow->class);
	}
	find_rule(skb, p);
	rule = rule_of(p);
	if (!p->steered || !rule || !(rule->bonds || is_from_a_forward(p)) || is_for_hub(p) ||
	    belongs_to_a_link(p))
		return NEXT;
	outcome = try_bond(config, rule, p);
	if (outcome != REDIRECT)
		return outcome;
	classify(&fresh, p);
	count_hit(fresh.label);
	follow_bonded_flow(&fresh, p);
	insert(&bonded, &key, &fresh, BPF_ANY);
	return send_to_bond(config, p, fresh.class);
}

/* An error about a packet that came out of the bond. */
__noinline enum outcome bond_icmp_error(struct __sk_buff *skb, struct packet *p)
{
	struct packet *quote = only_entry(&quotation);
	struct site *config = only_entry(&site);
	struct bonded_flow *flow;
	struct arrival_key key;

	if (!p || !config || !quote || parse_quote(skb, p, quote) != NEXT || quote->kind > KIND_PORTLESS)
		return NEXT;
	key = arrival_of(quote, DESTINATION);
	flow = bonded_flow_at(config, &key, p->now);
	return flow && stays_bonded(config, quote) ? send_to_bond(config, p, flow->class) : NEXT;
}

/* A function of its own, which keeps all this off the stack of the racing paths. */
__noinline enum outcome offer_to_bond(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct fragment *fate;

	if (!p || !config)
		return IMPOSSIBLE;
	switch (p->kind) {
	case KIND_LATER_FRAGMENT:
		fate = recall_fragment(p, OUTBOUND);
		return fate && fate->link >= FIRST_BONDED ? send_to_bond(config, p, fate->link - FIRST_BONDED) :
							    NEXT;
	case KIND_ICMP_ERROR:
		return bond_icmp_error(skb, p);
	case KIND_ECHO_REPLY:
	case KIND_ICMP_OTHER:
		return NEXT;
	default:
		return bond_flow(skb, p);
	}
}
