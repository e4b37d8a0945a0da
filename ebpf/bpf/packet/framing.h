/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What may lie before the IP header: a VLAN's tag, or whatever a driver has left there. */
#pragma once

#include "packet/packet.h"

#define VLAN_ID 0x0fff

/* As it follows the EtherType that announces it. */
struct vlan_tag {
	__be16 control;
	__be16 inner_type;
};

static __always_inline bool is_ip_type(__u32 type)
{
	return type == bpf_htons(ETH_P_IP) || type == bpf_htons(ETH_P_IPV6);
}

static __always_inline bool is_vlan_type(__u32 type)
{
	return type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD);
}

/* VLAN 0 is no VLAN: the tag only carries a priority, and the frame is the interface's own. */
static __always_inline bool gives_ip_a_priority(const struct vlan_tag *tag)
{
	return !(tag->control & bpf_htons(VLAN_ID)) && is_ip_type(tag->inner_type);
}

/* A frame with a tag is a VLAN's, on its way out through the parent interface. */
static __always_inline bool is_untagged_ip(const struct __sk_buff *skb)
{
	return !skb->vlan_present && is_ip_type(skb->protocol);
}

/*
 * At TC ingress the outer tag is beside the frame, whoever took it out. It stays there for the user's
 * filters, until drop_priority_tag(). A second one would be in the way, so then the first has to go.
 */
static __always_inline bool is_priority_tagged_ip(struct __sk_buff *skb)
{
	struct vlan_tag second;

	if (!skb->vlan_present || skb->vlan_tci & VLAN_ID)
		return false;
	return is_ip_type(skb->protocol) || (is_vlan_type(skb->protocol) && !LOAD(skb, ETH_HLEN, second) &&
					     gives_ip_a_priority(&second) && !bpf_skb_vlan_pop(skb));
}

/* The kernel does this to what it forwards. It cannot fail, since the frame itself does not change. */
static __always_inline void drop_priority_tag(struct __sk_buff *skb)
{
	if (skb->vlan_present)
		bpf_skb_vlan_pop(skb);
}

/*
 * For an interface without Ethernet. TC shows a packet from its MAC header on, which a GRE tunnel puts
 * at the outer headers. The drivers of PCIe modems set none, and before Linux 6.13 TC then shows all
 * of the buffer's headroom and one byte more, which must not be read.
 */
static __always_inline bool starts_with_ip_header(struct __sk_buff *skb)
{
	__be16 start[3];

	return !bpf_skb_load_bytes_relative(skb, 0, start, sizeof(start), BPF_HDR_START_NET) &&
	       skb->len == (family_of(skb) == IPV6 ? sizeof(struct ipv6hdr) + bpf_ntohs(start[2]) :
						     bpf_ntohs(start[1]));
}

/*
 * A redirect to such an interface moves the MAC header to the IP header, which no helper does. The
 * note lets a packet through whose length is wrong for another reason.
 */
static __always_inline enum outcome align_ip_header(struct __sk_buff *skb)
{
	if (take_note(skb, NOTE_ALIGNED) || starts_with_ip_header(skb))
		return NEXT;
	skb->tc_index = NOTE_ALIGNED;
	return redirect(skb->ifindex, BPF_F_INGRESS);
}
