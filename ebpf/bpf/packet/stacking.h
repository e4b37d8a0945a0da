/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What leaves by a macvlan, an ipvlan or a tunnel meets the egress hook of the interface beneath too,
 * which may be a link or a LAN itself.
 */
#pragma once

#include "packet/packet.h"

/* The lowest four bits stay clear, as the gred qdisc would choose a queue by them. */
#define NOTE_LINK_SHIFT 4

static __always_inline void note_departure(struct __sk_buff *skb, __u32 link)
{
	skb->tc_index = NOTE_LEFT + (link << NOTE_LINK_SHIFT);
}

/* The link that the packet has left by already, or NO_LINK_INDEX. */
static __always_inline __u32 upper_link(const struct __sk_buff *skb)
{
	__u32 link = (skb->tc_index - NOTE_LEFT) >> NOTE_LINK_SHIFT;

	return link < MAX_LINKS ? link : NO_LINK_INDEX;
}

/*
 * The tunnel that has wrapped the packet, as a set. The note outlives a veth, so a forwarded packet's
 * may be another router's.
 */
static __always_inline __u32 wrapping_link(const struct __sk_buff *skb)
{
	return skb->ingress_ifindex ? 0 : 1 << upper_link(skb) & ALL_LINKS;
}

static __always_inline bool is_sent_from(struct __sk_buff *skb, const struct port *port)
{
	struct ethhdr *ethernet = bytes_at(skb, 0, ETH_HLEN);

	return ethernet && same_mac(ethernet->h_source, port->mac);
}

/* Whether the frame is that of an interface on top of `port`. An ipvlan has its parent's MAC. */
static __always_inline bool is_passing_through(struct __sk_buff *skb, struct site *site,
					       const struct port *port)
{
	__u32 upper = upper_link(skb);

	return !is_sent_from(skb, port) ||
	       (upper != NO_LINK_INDEX && same_mac(link_at(site, upper)->port.mac, port->mac));
}
