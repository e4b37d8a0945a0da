// SPDX-License-Identifier: MIT OR GPL-2.0
/* Tags the frames that leave an interface, on a kernel that may have no VLAN devices. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/pkt_cls.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define PRIORITY (5 << 13)

#define TAGGER(name, type, id)                                          \
	SEC("tc/" #name) int name(struct __sk_buff *skb)                \
	{                                                               \
		bpf_skb_vlan_push(skb, bpf_htons(type), PRIORITY | id); \
		return TC_ACT_UNSPEC;                                   \
	}

TAGGER(q0, ETH_P_8021Q, 0)
TAGGER(ad0, ETH_P_8021AD, 0)
TAGGER(q5, ETH_P_8021Q, 5)

char LICENSE[] SEC("license") = "Dual MIT/GPL";
