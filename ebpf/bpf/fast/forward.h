/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The fast path, one body for XDP and TC: look up, translate, decrement the TTL, redirect. Whatever
 * is in any way unusual is left untouched for the next step. The `const` parameters are known when
 * compiling, so each caller gets code without their branches.
 */
#pragma once

#include "choice/liveness.h"
#include "fast/action.h"
#include "forward/transmit.h"
#include "packet/rewrite.h"

/* Where a packet comes from, and where it goes. */
struct route {
	struct meter meter;
	const struct port *entry;
	const struct port *exit;
	const __u8 *next_mac;
	__u32 mtu;
};

static __always_inline bool find_fast_route(struct route *route, struct action *action,
					    const struct plain *p, __u32 ifindex, const enum family family,
					    const enum direction direction)
{
	struct learned *facts = only_entry(&learned);
	struct site *config = only_entry(&site);
	bool is_tcp = p->protocol == IPPROTO_TCP;

	if (!config || !facts || p->ttl <= 1 || (is_tcp && (p->tcp_flags & (FIN | SYN | RST | ACK)) != ACK))
		return false;
	/* Each query is raced, which takes reading it. */
	if (p->port[direction == OUTBOUND ? DESTINATION : SOURCE] == DNS_PORT && p->may_be_dns &&
	    contains(config->raced_protocols, RACED_DNS))
		return false;
	route->meter = find_action(config, p, ifindex, action, family, direction);
	if (!route->meter.slot && !route->meter.flow)
		return false;
	route->entry = entry_port(config, action->link, action->lan, direction);
	route->exit = entry_port(config, action->link, action->lan, !direction);
	if (route->entry->ifindex != ifindex)
		return false;
	if (direction == OUTBOUND) {
		struct hop *hop = hop_at(facts, action->link, family);

		if (route->exit->has_ethernet && !hop_is_fresh(config, hop, now_jiffies()))
			return false;
		if (p->length > p->headers)
			note_asked(action->link, family, SERVICE_TCP, is_tcp ? NULL : &p->address[DESTINATION]);
		route->next_mac = hop->mac;
		route->mtu = config->route_mtu[family];
		return true;
	}
	if (!is_flows_address(config, action, &p->address[DESTINATION], family))
		return false;
	note_heard(action->link, family, is_tcp ? SERVICE_TCP : SERVICE_UDP);
	route->next_mac = action->lan_mac;
	route->mtu = route->exit->mtu;
	return true;
}

/* Rewrites all but the transport's checksum, which the two hooks amend differently. */
static __always_inline __u32 apply_action(const struct action *action, const struct plain *p, void *ip,
					  const enum family family, const enum direction direction)
{
	const enum end local = direction == OUTBOUND ? SOURCE : DESTINATION;

	p->ports[local] = action->port;
	return store_ip_header(ip, family, local, &action->address, action->address_change, 1);
}

static __always_inline void store_macs(struct ethhdr *ethernet, const struct route *route)
{
	copy_mac(ethernet->h_dest, route->next_mac);
	copy_mac(ethernet->h_source, route->exit->mac);
}

/* `tag_size` bytes lie between the Ethernet header and the IP header. */
static __always_inline int xdp_family(struct xdp_md *ctx, struct ethhdr *ethernet, void *end,
				      const __u32 tag_size, const enum family family,
				      const enum direction direction)
{
	struct action action __attribute__((aligned(8)));
	void *ip = (void *)(ethernet + 1) + tag_size;
	struct route route;
	struct plain p;

	if (!read_plain(&p, ip, end, end - ip, family) ||
	    !find_fast_route(&route, &action, &p, ctx->ingress_ifindex, family, direction) ||
	    !route.exit->takes_xdp || p.length > route.mtu || !same_mac(ethernet->h_dest, route.entry->mac))
		return XDP_PASS;
	/* A virtual sender may leave the checksum unfinished, and only TC knows. */
	if (*p.checksum == pseudo_sum(p.address, family, p.protocol, p.length - ip_header_size(family)))
		return XDP_PASS;
	apply_action(&action, &p, ip, family, direction);
	if (*p.checksum || p.protocol == IPPROTO_TCP) {
		__u16 checksum = amended(*p.checksum, action.address_change + action.port_change);

		*p.checksum = checksum || p.protocol == IPPROTO_TCP ? checksum : 0xffff;
	}
	store_macs(ip - ETH_HLEN, &route);
	if (tag_size && bpf_xdp_adjust_head(ctx, tag_size)) {
		TALLY(drops[REWRITE_FAILED]);
		return XDP_DROP;
	}
	count_traffic(route.meter, traffic_of(p.length, p.headers, 1), direction);
	TALLY(xdp_packets);
	return bpf_redirect(route.exit->ifindex, 0);
}

static __always_inline int xdp_fast_path(struct xdp_md *ctx, const enum direction direction)
{
	struct ethhdr *ethernet = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;
	struct vlan_tag *tag = (void *)(ethernet + 1);

	if ((void *)(tag + 1) > end)
		return XDP_PASS;
	if (ethernet->h_proto == bpf_htons(ETH_P_IP))
		return xdp_family(ctx, ethernet, end, 0, IPV4, direction);
	if (ethernet->h_proto == bpf_htons(ETH_P_IPV6))
		return xdp_family(ctx, ethernet, end, 0, IPV6, direction);
	if (!is_vlan_type(ethernet->h_proto) || !gives_ip_a_priority(tag))
		return XDP_PASS;
	return tag->inner_type == bpf_htons(ETH_P_IP) ? xdp_family(ctx, ethernet, end, sizeof(*tag), IPV4, direction) :
							xdp_family(ctx, ethernet, end, sizeof(*tag), IPV6, direction);
}

static __always_inline bool add_ethernet(struct __sk_buff *skb, const struct route *route)
{
	struct ethhdr ethernet __attribute__((aligned(2))) = { .h_proto = skb->protocol };

	store_macs(&ethernet, route);
	return !bpf_skb_change_head(skb, ETH_HLEN, 0) &&
	       !bpf_skb_store_bytes(skb, 0, &ethernet, sizeof(ethernet), 0);
}

static __always_inline enum outcome tc_family(struct __sk_buff *skb, const __u32 ip_at,
					      const enum family family, const enum direction direction)
{
	void *frame = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;
	struct action action __attribute__((aligned(8)));
	__u32 checksum_at, to_skb;
	struct route route;
	struct plain p;
	bool moves_port;
	__u64 flags;

	if (!read_plain(&p, frame + ip_at, end, skb->len - ip_at, family) ||
	    !find_fast_route(&route, &action, &p, skb->ifindex, family, direction) ||
	    (skb->gso_size ? p.headers + skb->gso_size : p.length) > route.mtu)
		return NEXT;
	moves_port = p.ports[direction == OUTBOUND ? SOURCE : DESTINATION] != action.port;
	to_skb = apply_action(&action, &p, frame + ip_at, family, direction);
	if (ip_at)
		store_macs(frame, &route);
	if (family == IPV6)
		bpf_csum_update(skb, to_skb);
	checksum_at = ip_at + ip_header_size(family) + checksum_offset(p.protocol);
	flags = p.protocol == IPPROTO_UDP ? BPF_F_MARK_MANGLED_0 : 0;
	if (bpf_l4_csum_replace(skb, checksum_at, 0, action.address_change, BPF_F_PSEUDO_HDR | flags) ||
	    (moves_port && bpf_l4_csum_replace(skb, checksum_at, 0, action.port_change, flags)) ||
	    (!ip_at && route.exit->has_ethernet && !add_ethernet(skb, &route)))
		return DROPPED + REWRITE_FAILED;
	count_traffic(route.meter, traffic_of(p.length, p.headers, segments_of(skb, p.length - p.headers)), direction);
	TALLY(tc_packets);
	skb->tc_index = NOTE_DONE;
	return redirect(route.exit->ifindex, 0);
}

static __always_inline enum outcome tc_fast_path(struct __sk_buff *skb, const __u32 ip_at,
						 const enum direction direction)
{
	return family_of(skb) == IPV6 ? tc_family(skb, ip_at, IPV6, direction) :
					tc_family(skb, ip_at, IPV4, direction);
}
