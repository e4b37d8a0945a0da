/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Has the kernel find the gateway's MAC for a frame, and learns it from what comes back. */
#pragma once

#include "forward/routes.h"

static __always_inline bool is_unspecified(const struct address *address)
{
	return !(((const pair *)address)[0] | ((const pair *)address)[1]);
}

/* Sets `neighbour` to the gateway, or without one to the frame's destination, as the kernel would. */
static __always_inline enum outcome find_neighbour(struct __sk_buff *skb, const struct address *gateway,
						   struct address *neighbour)
{
	*neighbour = *gateway;
	if (!is_unspecified(gateway))
		return NEXT;
	if (family_of(skb) == IPV6)
		return LOAD(skb, ETH_HLEN + offsetof(struct ipv6hdr, daddr), *neighbour) ? DROPPED + TRUNCATED : NEXT;
	set_ipv4(neighbour, 0);
	return LOAD(skb, ETH_HLEN + offsetof(struct iphdr, daddr), words(neighbour)[3]) ? DROPPED + TRUNCATED : NEXT;
}

/* These are functions of their own, to stay off the stack that outbound() builds on. */
__noinline enum outcome resolve_gateway(struct __sk_buff *skb, __u32 link, enum note then)
{
	struct bpf_redir_neigh next_hop = { .nh_family = AF_INET6 };
	struct site *config = only_entry(&site);
	struct address neighbour;

	if (!config)
		return IMPOSSIBLE;
	TRY(find_neighbour(skb, &uplink_at(config, link, family_of(skb))->gateway, &neighbour));
	/* IPv4 may have an IPv6 gateway (RFC 8950). */
	if (family_of(skb) == IPV6 || family_of_address(&neighbour) == IPV6) {
		__builtin_memcpy(next_hop.ipv6_nh, &neighbour, sizeof(neighbour));
	} else {
		next_hop.nh_family = AF_INET;
		next_hop.ipv4_nh = words(&neighbour)[3];
	}
	skb->tc_index = then;
	bpf_redirect_neigh(skb->ifindex, &next_hop, sizeof(next_hop), 0);
	return REDIRECT;
}

__noinline enum outcome learn_gateway(struct __sk_buff *skb, __u32 link)
{
	struct learned *facts = only_entry(&learned);
	struct site *config = only_entry(&site);
	const struct address *gateway;
	struct address neighbour;
	struct hop *hop;
	half mac[3];

	if (!facts || !config || LOAD(skb, 0, mac))
		return PASS;
	hop = hop_at(facts, link, family_of(skb));
	gateway = &uplink_at(config, link, family_of(skb))->gateway;
	TRY(find_neighbour(skb, gateway, &neighbour));
	/*
	 * Without a gateway, a MAC is taken for a proxy's once it has answered for two destinations in a
	 * row. Until then it may be just a host's, and every packet is resolved.
	 */
	if (is_unspecified(gateway) && (!same_mac(hop->mac, mac) || same_address(&hop->gateway, &neighbour))) {
		hop->known = false;
		hop->gateway = neighbour;
		copy_mac(hop->mac, mac);
		return PASS;
	}
	copy_mac(hop->mac, mac);
	hop->gateway = *gateway;
	hop->known = true;
	return PASS;
}

/*
 * A packet that has had to wait for its neighbour is framed for its route's next hop instead: the
 * made-up one, or none at all if the route's link has no Ethernet. A second try need not wait.
 */
__noinline enum outcome check_resolved(struct __sk_buff *skb, __u32 link)
{
	struct ethhdr *ethernet = bytes_at(skb, 0, ETH_HLEN);
	struct site *config = only_entry(&site);

	if (!ethernet || !config)
		return PASS;
	if (same_mac(ethernet->h_source, link_at(config, link)->port.mac)) {
		if (!is_for_made_up_hop(skb))
			return learn_gateway(skb, link);
	} else if (ethernet->h_proto != skb->protocol && bpf_skb_change_head(skb, ETH_HLEN, 0)) {
		return DROPPED + REWRITE_FAILED;
	}
	return resolve_gateway(skb, link, NOTE_LEARN);
}
