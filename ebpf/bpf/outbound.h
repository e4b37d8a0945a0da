/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The kernel's path outward: a packet that was firewalled and routed is about to leave by a link. */
#pragma once

#include "bond.h"
#include "datagram.h"
#include "lease.h"
#include "liveness.h"
#include "race_start.h"
#include "reset.h"
#include "steering.h"
#include "tcp_state.h"
#include "udp_races.h"

static __always_inline struct translation to_wan(struct site *site, const struct packet *p,
						 const struct place *place, const struct flow *flow)
{
	return (struct translation){ *wan_address(site, flow, p->family), place->key.wan_port,
				     flow->link };
}

/* The client's RST to a stray ACK, or its half of a simultaneous open. */
static __always_inline int send_while_racing(struct __sk_buff *skb, struct packet *p,
					     const struct flow_key *key)
{
	struct transient *entry = bpf_map_lookup_elem(&transients, key);

	if (!entry || p->payload || p->fragmented)
		return drop(UNDECIDED);
	return fan_out(skb, p, entry->race.entrants, entry->race.owners, key->wan_port);
}

/* A link can lose a prefix and keep its address. That ends only the flows from that prefix. */
static __noinline void strand_if_disowned(struct site *site, const struct flow_key *key,
					  struct flow *flow, __u32 family)
{
	if (contains(usable_links(site, family) & ~owner_of(&flow->lan_address).links, flow->link))
		strand(site, key, flow, family);
}

/* Its link still works, so the agent can reset the server too, which would otherwise keep sending. */
static __noinline void report_if_failing_back(struct site *site, const struct packet *p,
					  const struct flow_key *key, struct flow *flow)
{
	if (!(outranking(site, flow->link, p->family) & flow->choices) ||
	    !contains(healthy_links(site, p->family), flow->link) ||
	    (flow->keeps_address && !contains(owner_of(&flow->lan_address).links, flow->link)))
		return;
	flow->server_ack = p->seq;
	report(FAILED_BACK, key, flow);
}

static __always_inline int send_on_flow(struct __sk_buff *skb, struct site *site, struct packet *p,
					struct place *place, struct flow *flow)
{
	struct translation to;
	int verdict;

	if (flow->state == RACING)
		return send_while_racing(skb, p, &place->key);
	/* Our routes may have been removed: the flow goes on, where it was. */
	if (!flow->keeps_address || flow->link != p->link)
		p->steered = true;
	if (flow->keeps_address)
		strand_if_disowned(site, &place->key, flow, p->family);
	renew_lease(flow, OUTBOUND);
	if (p->kind != KIND_TCP) {
		if (!track_outbound_datagram(skb, site, p, place, flow))
			return drop(NO_LINK);
		verdict = race_datagram(skb, site, p, flow, place->key.wan_port);
		if (verdict != NOT_JUDGED)
			return verdict;
		note_sent(p, &place->key, flow);
		to = to_wan(site, p, place, flow);
	} else if (is_stranded(site, flow, p->family)) {
		if (flow->state != CLOSED) {
			report_if_failing_back(site, p, &place->key, flow);
			finish(site, place, flow, true);
		}
		return answer_with_reset(skb, p, OUTBOUND, LINK_DOWN);
	} else {
		note_sent(p, &place->key, flow);
		to = to_wan(site, p, place, flow);
		if (!track_tcp(site, place, flow, p, OUTBOUND))
			return drop(BAD_SEQUENCE);
	}
	return send_out(skb, p, &to);
}

/*
 * A datagram from a link's own address is tracked only so that no LAN flow takes its port. If a
 * flow on another link has the port, the two cannot be confused, and it need not move.
 */
static __noinline bool port_is_held_elsewhere(struct site *site, const struct packet *p,
					      __u32 owning_links)
{
	struct place place = { .key = KEY_OF(p, SOURCE) };
	struct flow *holder = flow_at(site, &place);

	return holder && !contains(owning_links, holder->link);
}

/* Above every verdict: the packet has a flow, whose WAN port is added to this. */
#define FLOW_AT_PORT 0x10000

/* For a packet with no flow at its own port: finds it, opens one, or deals with the packet. */
__noinline int find_or_open_flow(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct owner owner;
	__u32 arrived;
	int port;

	if (!p || !config)
		return TC_ACT_SHOT;
	owner = p->owner = owner_of(&p->address[SOURCE]);
	arrived = names_its_link(owner.links) || is_routers_own(p) ? 0 : arrived_on(p, SOURCE);
	if (arrived)
		return send_untranslated(skb, p, one_of(arrived, p->link));
	port = p->kind == KIND_ECHO_REPLY ? -1 : find_moved_port(p, SOURCE, port_choices(p, owner));
	if (port >= 0)
		return FLOW_AT_PORT + port;
	if (!p->steered && !(owner.is_link_address && contains(owner.links, p->link)))
		return CONTINUE;
	if (p->kind == KIND_TCP || p->kind == KIND_ECHO_REPLY) {
		if (owner.links)
			return send_untranslated(skb, p, one_of(owner.links, p->link));
		return answer_with_reset(skb, p, OUTBOUND, NO_FLOW);
	}
	find_rule(skb, p);
	if (!owner.is_link_address && !permitted_links(p))
		return drop(NO_LINK);
	p->opens_quic = may_race_quic(skb, p);
	if (!owner.is_link_address || !port_is_held_elsewhere(config, p, owner.links))
		port = open_datagram_flow(p);
	if (port >= 0)
		return FLOW_AT_PORT + port;
	return owner.is_link_address ? send_untranslated(skb, p, one_of(owner.links, p->link)) :
				       drop(NO_PORT);
}

__noinline int send_by_flow(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct place place;
	struct flow *flow;

	if (!p || !config)
		return TC_ACT_SHOT;
	flow = find_at_own_port(config, p, SOURCE, &place);
	if (!flow || p->kind == KIND_ECHO_REPLY) {
		int outcome = find_or_open_flow(skb, p);

		if (outcome < FLOW_AT_PORT)
			return outcome;
		place.key.wan_port = outcome - FLOW_AT_PORT;
		flow = flow_at(config, &place);
		if (!flow)
			return drop(NO_FLOW);
	}
	return send_on_flow(skb, config, p, &place, flow);
}

/* What no flow explains may leave only by a link that owns its source. */
static __always_inline int send_if_owned(struct __sk_buff *skb, struct packet *p,
					 enum reason otherwise)
{
	__u32 links = owner_of(&p->address[SOURCE]).links;

	if (!p->steered)
		return CONTINUE;
	return links ? send_untranslated(skb, p, one_of(links, p->link)) : drop(otherwise);
}

/* An error about a packet that came in: it must quote the packet as the far end sent it. */
__noinline int send_icmp_error(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct translation to = {};
	struct packet quote;
	struct place place;
	struct flow *flow;
	__u32 links;

	if (!p || !config)
		return TC_ACT_SHOT;
	if (parse_quote(skb, p, &quote) != PARSED || quote.kind > KIND_PORTLESS)
		return send_if_owned(skb, p, MALFORMED);
	flow = find_at_own_port(config, &quote, DESTINATION, &place) ?:
		       find_at_moved_port(config, &quote, DESTINATION, &place);
	if (flow && flow->state != RACING && !is_stranded(config, flow, p->family)) {
		to = to_wan(config, p, &place, flow);
		if (rewrite_quote(skb, &quote, DESTINATION, &to.address, to.port))
			return drop(REWRITE_FAILED);
		to.port = 0;
		p->steered |= to.link != p->link;
		return send_out(skb, p, &to);
	}
	links = owner_of(&quote.address[DESTINATION]).links;
	if (!names_its_link(links))
		links = arrived_on(&quote, DESTINATION) ?: links;
	if (!links || !p->steered)
		return send_if_owned(skb, p, NO_FLOW);
	to.link = one_of(links, p->link);
	to.address = contains(owner_of(&p->address[SOURCE]).links, to.link) ?
			     p->address[SOURCE] :
			     uplink_at(config, to.link, p->family)->address;
	return send_out(skb, p, &to);
}

/* The link has lost the address that the first fragment was given. */
static __always_inline bool is_outdated(struct site *site, const struct fragment *fate,
					const struct packet *p)
{
	return !same_address(&fate->new_address, &p->address[SOURCE]) &&
	       !same_address(&fate->new_address, &uplink_at(site, fate->link, p->family)->address);
}

__noinline int send_later_fragment(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct translation to = {};
	struct fragment *fate;

	if (!p || !config)
		return TC_ACT_SHOT;
	fate = recall_fragment(p, OUTBOUND);
	if (!fate || is_outdated(config, fate, p))
		return send_if_owned(skb, p, ORPHAN_FRAGMENT);
	to.address = fate->new_address;
	to.link = fate->link;
	p->steered |= to.link != p->link;
	return send_out(skb, p, &to);
}

static __always_inline bool is_link_local(const __u8 *ipv6)
{
	return ipv6[0] == 0xfe && (ipv6[1] & 0xc0) == 0x80;
}

/* Multicast, broadcast and link-local traffic, such as DHCP and ND, belongs to its link. */
static __always_inline bool stays_on_link(const struct packet *p)
{
	const __u8 *to = p->address[DESTINATION].octets, *from = p->address[SOURCE].octets;

	if (p->family == IPV4)
		return (to[12] & 0xf0) == 224 || words(&p->address[DESTINATION])[3] == 0xffffffff ||
		       !words(&p->address[SOURCE])[3];
	return to[0] == 0xff || is_link_local(to) || is_link_local(from);
}

/*
 * An answer to a connection that came in on one link, which a `bypass` rule or a more specific
 * route has sent to another. That link's ISP would drop it.
 */
static __noinline bool is_from_another_link(const struct packet *p)
{
	struct owner owner = owner_of(&p->address[SOURCE]);

	return owner.is_link_address && !contains(owner.links, p->link);
}

/* The router speaks with this link's address, perhaps to the peer of a link that has no route yet. */
static __noinline bool is_from_this_link(struct __sk_buff *skb, const struct packet *p)
{
	struct owner owner = owner_of(&p->address[SOURCE]);

	return !skb->ingress_ifindex && owner.is_link_address && contains(owner.links, p->link);
}

static __always_inline int outbound(struct __sk_buff *skb, struct site *site, __u32 link)
{
	bool has_ethernet = link_at(site, link)->port.has_ethernet;
	struct packet p = {
		.family = family_of(skb),
		.ip_at = has_ethernet ? ETH_HLEN : 0,
		.link = link,
		.steered = !has_ethernet || is_for_made_up_hop(skb),
	};
	int outcome = parse(skb, &p);

	if (!has_ethernet && (is_from_this_link(skb, &p) || took_another_route(skb, &p)))
		p.steered = false;
	if (outcome == UNSUPPORTED)
		return send_if_owned(skb, &p, UNSUPPORTED);
	if (outcome != PARSED)
		return p.steered ? drop(outcome) : pass(outcome);
	if (stays_on_link(&p))
		return has_ethernet ? send_if_owned(skb, &p, UNSUPPORTED) : CONTINUE;
	if (!p.steered && is_from_another_link(&p))
		p.steered = true;
	outcome = has_bond(site) ? offer_to_bond(skb, &p) : NOT_JUDGED;
	if (outcome != NOT_JUDGED)
		return outcome;
	switch (p.kind) {
	case KIND_LATER_FRAGMENT:
		return send_later_fragment(skb, &p);
	case KIND_ICMP_ERROR:
		return send_icmp_error(skb, &p);
	case KIND_ICMP_OTHER:
		return send_if_owned(skb, &p, UNSUPPORTED);
	default:
		return has_flags(&p, SYN | ACK, SYN) ? start_race(skb, &p) : send_by_flow(skb, &p);
	}
}
