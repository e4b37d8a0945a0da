/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The way out for a packet that is not on the fast path. It has been firewalled and routed and is about
 * to leave by a link, or else it has just come from a LAN under `skip_netfilter`.
 */
#pragma once

#include "choice/exemptions.h"
#include "forward/conntrack.h"
#include "hooks/bond.h"
#include "hooks/direct.h"
#include "packet/reset.h"
#include "packet/stacking.h"
#include "race/tcp_start.h"
#include "race/udp.h"
#include "table/migration.h"
#include "table/tcp_state.h"

/* A link can lose a prefix and keep its address. That ends only the flows from that prefix. */
static __always_inline void strand_if_disowned(struct site *site, struct packet *p, struct flow *flow)
{
	find_owner(p);
	if (contains(usable_links(site, p->family) & ~p->owner.links, flow->link))
		strand(site, &p->key, flow, p->family);
}

/* If its link still works, the agent can reset the server too, which would otherwise keep sending. */
static __always_inline bool is_failing_back(struct site *site, struct packet *p, const struct flow *flow)
{
	return outranking(site, flow->link, p->family) & flow->choices &&
	       contains(healthy_links(site, p->family), flow->link) &&
	       (!flow->keeps_address || contains(p->owner.links, flow->link));
}

static __always_inline enum outcome reset_stranded(struct __sk_buff *skb, struct site *site,
						   struct packet *p, struct flow *flow)
{
	if (flow->state != CLOSED) {
		flow->server_ack = p->seq;
		if (flow->resources & KILLED || is_failing_back(site, p, flow))
			report(FAILED_BACK, &p->key, flow);
		close_flow(p, flow);
	}
	return answer_with_reset(skb, p, OUTBOUND, LINK_DOWN);
}

/* Sets the packet's `exits`. */
__noinline enum outcome send_on_flow(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);

	if (!p || !flow || !config)
		return IMPOSSIBLE;
	if (!is_direct(p))
		screen_flow(skb, config, p, flow);
	if (p->tcp_flags & SYN)
		read_syn_options(skb, p);
	if (flow->state == RACING)
		return send_while_racing(p, flow);
	/* Whichever route it took, a translated packet is ours to address. */
	if (!flow->keeps_address)
		p->steered = true;
	/* Its LAN no longer skips netfilter. A packet that the kernel has had to fragment proves nothing. */
	if (flow->path == DIRECT && !is_direct(p) && !p->fragmented)
		flow->path = STEERED;
	if (flow->keeps_address)
		strand_if_disowned(config, p, flow);
	if (p->kind != KIND_TCP)
		TRY(track_outbound_datagram(skb, p, flow));
	else if (is_stranded(config, flow, p->family))
		return reset_stranded(skb, config, p, flow);
	else
		TRY(track_tcp(config, p, flow, OUTBOUND));
	if (!is_direct(p))
		renew_lease(config, flow, OUTBOUND);
	count_packet(skb, p, flow, OUTBOUND);
	TRY(race_datagram(skb, config, p, flow));
	if (p->exits)
		return NEXT;
	note_sent(p, flow);
	return leave_by_own_link(config, p, flow);
}

/*
 * A datagram from a link's own address is tracked only so that no LAN flow takes its port. If a
 * flow on another link has the port, the two cannot be confused, and it need not move.
 */
static __always_inline bool port_is_held_elsewhere(struct site *site, struct packet *p)
{
	struct flow *holder;

	set_place(&p->key, p->port[SOURCE]);
	holder = flow_at(site, p);
	return holder && !contains(p->owner.links, holder->link);
}

/* Deals with what has come through the kernel without a flow, unless it should get one. */
__noinline enum outcome send_without_flow(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	__u32 arrived;

	if (!p || !config)
		return IMPOSSIBLE;
	arrived = names_its_link(p->owner.links) || is_routers_own(p) ? 0 : arrived_on(p, SOURCE);
	if (arrived)
		return send_untranslated(skb, p, one_of(arrived, p->link));
	if (!p->steered && !(p->owner.is_link_address && contains(p->owner.links, p->link)))
		return PASS;
	if (p->kind == KIND_TCP || p->kind == KIND_ECHO_REPLY) {
		if (!p->owner.links)
			return answer_with_reset(skb, p, OUTBOUND, NO_FLOW);
	} else if (!p->owner.is_link_address || !port_is_held_elsewhere(config, p)) {
		return NEXT;
	}
	return send_untranslated(skb, p, one_of(p->owner.links, p->link));
}

/* Leaves the new flow's key in the packet, unless it deals with the packet in another way. */
__noinline enum outcome open_for(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	enum outcome outcome;

	if (!p || !config)
		return IMPOSSIBLE;
	/* Without a flow, these two kinds can only answer something that came from outside. */
	if (is_direct(p))
		TRY(p->kind == KIND_TCP || p->kind == KIND_ECHO_REPLY ? PASS : check_direct(skb, p));
	find_owner(p);
	if (!is_direct(p))
		TRY(send_without_flow(skb, p));
	find_rule(skb, p);
	p->opens_quic = is_enabled(config, RACED_QUIC) && may_race_quic(skb, p);
	outcome = open_datagram_flow(skb, config, p);
	if (outcome != NEXT && p->owner.is_link_address)
		return send_untranslated(skb, p, one_of(p->owner.links, p->link));
	return outcome;
}

/* A function of its own, to keep its keys off the stack that all later steps build on. */
static __noinline struct flow *outbound_flow(struct site *site, struct packet *p, bool is_new)
{
	return is_new ? flow_at(site, p) : find_flow(site, p, SOURCE);
}

static __always_inline enum outcome send_by_flow(struct __sk_buff *skb, struct site *site, struct packet *p)
{
	struct flow *flow = p->kind == KIND_ECHO_REPLY ? NULL : outbound_flow(site, p, false);

	if (!flow) {
		TRY(open_for(skb, p));
		flow = outbound_flow(site, p, true);
	} else if (is_direct(p)) {
		TRY(check_direct_flow(skb, p, flow));
	}
	return flow ? send_on_flow(skb, p, flow) : DROPPED + NO_FLOW;
}

/* What no flow explains may leave only by a link that owns its source. */
__noinline enum outcome send_if_owned(struct __sk_buff *skb, struct packet *p, enum reason otherwise)
{
	if (!p || !p->steered || is_direct(p))
		return PASS;
	find_owner(p);
	return p->owner.links ? send_untranslated(skb, p, one_of(p->owner.links, p->link)) :
				DROPPED + otherwise;
}

/* An error about a packet that came in: it must quote the packet as the far end sent it. */
__noinline enum outcome send_icmp_error(struct __sk_buff *skb, struct packet *p)
{
	struct packet *quote = only_entry(&quotation);
	struct site *config = only_entry(&site);
	struct translation to = {};
	struct flow *flow;
	__u32 links;

	if (!p || !config || !quote)
		return IMPOSSIBLE;
	if (parse_quote(skb, p, quote) != NEXT || quote->kind > KIND_PORTLESS)
		return send_if_owned(skb, p, MALFORMED);
	flow = find_flow(config, quote, DESTINATION);
	if (flow && flow->state != RACING && !is_stranded(config, flow, p->family)) {
		if (is_direct(p))
			TRY(flow->path == DIRECT ? check_direct(skb, p) : PASS);
		to.address = *wan_address(config, flow, p->family);
		to.link = flow->link;
		TRY(rewrite_quote(skb, quote, DESTINATION, &to.address, quote->key.wan_port));
		p->steered |= to.link != p->link;
		return send_out(skb, p, &to);
	}
	links = owner_of(&quote->address[DESTINATION]).links;
	if (!names_its_link(links))
		links = arrived_on(quote, DESTINATION) ?: links;
	if (!links || !p->steered || is_direct(p))
		return send_if_owned(skb, p, NO_FLOW);
	find_owner(p);
	to.link = one_of(links, p->link);
	to.address = contains(p->owner.links, to.link) ? p->address[SOURCE] :
							 uplink_at(config, to.link, p->family)->address;
	return send_out(skb, p, &to);
}

/* The link has lost the address that the first fragment was given. */
static __always_inline bool is_outdated(const struct fragment *fate, const struct packet *p)
{
	return !same_address(&fate->new_address, &p->address[SOURCE]) &&
	       !is_source_of(&fate->new_address, fate->link, p->family);
}

__noinline enum outcome send_later_fragment(struct __sk_buff *skb, struct packet *p)
{
	struct translation to = {};
	struct fragment *fate;

	if (!p)
		return IMPOSSIBLE;
	fate = recall_fragment(p, OUTBOUND);
	if (!fate || is_outdated(fate, p) || (is_direct(p) && !fate->is_direct))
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

static __always_inline enum outcome send_by_kind(struct __sk_buff *skb, struct site *site, struct packet *p)
{
	switch (p->kind) {
	case KIND_LATER_FRAGMENT:
		return send_later_fragment(skb, p);
	case KIND_ICMP_ERROR:
		return send_icmp_error(skb, p);
	case KIND_ICMP_OTHER:
		return send_if_owned(skb, p, UNSUPPORTED);
	default:
		TRY(is_syn(p) ? start_race(skb, p) : send_by_flow(skb, site, p));
		return fan_out(skb, p);
	}
}

static __always_inline bool is_from_a_link(struct packet *p, bool from_this_link)
{
	find_owner(p);
	return p->owner.is_link_address && contains(p->owner.links, p->link) == from_this_link;
}

/* It came in for an address that a provider routes here and nobody has. The provider would only send it back. */
__noinline int is_looping(struct __sk_buff *skb, const struct packet *p)
{
	struct site *config = only_entry(&site);

	return p && config && link_index(config, skb->ingress_ifindex) != NO_LINK_INDEX &&
	       owner_of(&p->address[DESTINATION]).links;
}

static __always_inline enum outcome outbound(struct __sk_buff *skb, struct site *site, __u32 link)
{
	bool has_ethernet = link_at(site, link)->port.has_ethernet;
	struct packet p = {
		.family = family_of(skb),
		.ip_at = has_ethernet ? ETH_HLEN : 0,
		.link = link,
		.steered = !has_ethernet || is_for_made_up_hop(skb),
		.wrapper = wrapping_link(skb),
	};
	enum outcome outcome = parse(skb, &p);

	/* The router may speak with this link's address to the peer of a link that has no route yet. */
	if (!has_ethernet && (skb->ingress_ifindex ? took_another_route(skb, &p) : is_from_a_link(&p, true)))
		p.steered = false;
	if (outcome == DROPPED + UNSUPPORTED)
		return send_if_owned(skb, &p, UNSUPPORTED);
	if (outcome != NEXT)
		return p.steered ? outcome : PASSED + reason_of(outcome);
	if (stays_on_link(&p))
		return has_ethernet ? send_if_owned(skb, &p, UNSUPPORTED) : PASS;
	if (p.steered && skb->ingress_ifindex && is_looping(skb, &p))
		return DROPPED + NO_FLOW;
	/*
	 * An answer to a connection that came in on one link, which a `bypass` rule or a more specific
	 * route has sent to another. That link's ISP would drop it.
	 */
	if (!p.steered && is_from_a_link(&p, false))
		p.steered = true;
	adopt_flow_of(&p, SOURCE);
	if (has_bond(site))
		TRY(offer_to_bond(skb, &p));
	return send_by_kind(skb, site, &p);
}

/* For RSTs, and for all under `skip_netfilter`. What this passes goes through the firewall to outbound(). */
__noinline enum outcome outbound_from_lan(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	struct packet p = {
		.family = family_of(skb),
		.ip_at = ETH_HLEN,
		.link = FROM_LAN,
		.steered = true,
		.owes_hop = true,
	};
	enum outcome outcome = PASS;
	struct flow *flow;

	if (!config || parse(skb, &p) != NEXT || stays_on_link(&p))
		return PASS;
	adopt_flow_of(&p, SOURCE);
	flow = p.tcp_flags & RST ? outbound_flow(config, &p, false) : NULL;
	if (flow && is_reset_unknown_to_conntrack(&p, flow, OUTBOUND) &&
	    lan_at(config, flow->lan)->ifindex == skb->ifindex)
		return precede_with_fin(skb, &p);
	if (config->skips_netfilter && can_be_forwarded(skb, &p, config->route_mtu[bounded(p.family, 2)]))
		outcome = is_syn(&p) ? check_direct(skb, &p) : NEXT;
	if (outcome == NEXT)
		outcome = send_by_kind(skb, config, &p);
	/* An earlier datagram's fate must not be applied to this one's later fragments. */
	if (outcome == PASS && p.fragmented && p.kind != KIND_LATER_FRAGMENT)
		forget_fragment(&p, OUTBOUND);
	return outcome;
}
