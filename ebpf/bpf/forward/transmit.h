/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Puts a finished packet on a link, which need not be the link it was routed to. */
#pragma once

#include "packet/framing.h"

#define AF_INET 2
#define AF_INET6 10

/*
 * We address frames ourselves, but a few packets a second still go through the kernel's neighbour
 * table. That keeps its entry alive, and tells us the MAC without any help from the agent.
 */
static __always_inline bool hop_is_fresh(struct site *site, const struct hop *hop, __u32 jiffies)
{
	return hop->known && jiffies - hop->checked_at < site->hop_check_jiffies;
}

/* Adds an Ethernet header if there is none. */
static __always_inline enum outcome address_frame(struct __sk_buff *skb, struct packet *p,
						  const __u8 *to, const __u8 *from)
{
	struct ethhdr *ethernet;

	if (!p->ip_at) {
		if (bpf_skb_change_head(skb, ETH_HLEN, 0))
			return DROPPED + REWRITE_FAILED;
		p->ip_at = ETH_HLEN;
		p->transport_at += ETH_HLEN;
		p->checksum_at += p->checksum_at ? ETH_HLEN : 0;
		p->mss_at += p->mss_at ? ETH_HLEN : 0;
	}
	ethernet = bytes_at(skb, 0, ETH_HLEN);
	if (!ethernet)
		return DROPPED + REWRITE_FAILED;
	copy_mac(ethernet->h_dest, to);
	copy_mac(ethernet->h_source, from);
	ethernet->h_proto = skb->protocol;
	return NEXT;
}

/* Gives the packet the link's Ethernet header, and a note for the link's egress hook. */
__noinline enum outcome frame_for_link(struct __sk_buff *skb, struct packet *p, __u32 link)
{
	struct learned *facts = only_entry(&learned);
	struct site *config = only_entry(&site);
	struct port *port;
	struct hop *hop;

	if (!p || !config || !facts)
		return IMPOSSIBLE;
	port = &link_at(config, link)->port;
	skb->tc_index = NOTE_DONE;
	/* A redirect to an interface without Ethernet strips the header by itself. */
	if (!port->has_ethernet)
		return NEXT;
	hop = hop_at(facts, link, p->family);
	if (!same_address(&hop->gateway, &uplink_at(config, link, p->family)->gateway))
		hop->known = false;
	if (!hop_is_fresh(config, hop, now_jiffies())) {
		hop->checked_at = now_jiffies();
		skb->tc_index = NOTE_RESOLVE;
	}
	return address_frame(skb, p, hop->mac, port->mac);
}

static __always_inline enum outcome transmit(struct __sk_buff *skb, struct packet *p, __u32 link)
{
	struct site *config = only_entry(&site);
	struct port *port;

	if (!config)
		return IMPOSSIBLE;
	/* The kernel chose this packet's link and neighbour on purpose. */
	if (!p->steered)
		return PASS;
	if (!contains(usable_links(config, p->family), link))
		return DROPPED + LINK_DOWN;
	TRY(frame_for_link(skb, p, link));
	port = &link_at(config, link)->port;
	/* A header added for an earlier copy must be stripped again, which takes a redirect. */
	if (link == p->link && port->has_ethernet == !!p->ip_at && take_note(skb, NOTE_DONE))
		return PASS;
	return redirect(port->ifindex, 0);
}

static __always_inline void transmit_copy(struct __sk_buff *skb, struct site *site,
					  struct packet *p, __u32 link)
{
	drop_priority_tag(skb);
	if (frame_for_link(skb, p, link) != NEXT ||
	    bpf_clone_redirect(skb, link_at(site, link)->port.ifindex, 0))
		TALLY(drops[COPY_FAILED]);
}
