// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * The datapath's entry points. To follow a connection, read outbound.h and race_start.h for the
 * SYN, inbound.h and race_finish.h for the answers, and then fast_path.h.
 */
#include "explain.h"
#include "fast_path.h"
#include "flow_updates.h"
#include "inbound.h"
#include "outbound.h"
#include "way_to_lan.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* Inlined and unrolled, to spare the TC fast path a call. */
static __always_inline int link_index(const struct site *site, __u32 ifindex)
{
#pragma unroll
	for (int link = 0; link < MAX_LINKS; link++)
		if (site->links[link].port.ifindex == ifindex)
			return link;
	return -1;
}

SEC("classifier")
int wan_egress(struct __sk_buff *skb)
{
	struct site *config;
	int link;

	if (take_note(skb, NOTE_DONE) || !is_ip(skb))
		return CONTINUE;
	config = only_entry(&site);
	link = config ? link_index(config, skb->ifindex) : -1;
	if (link < 0)
		return CONTINUE;
	if (take_note(skb, NOTE_RESOLVE))
		return resolve_gateway(skb, config, link);
	if (take_note(skb, NOTE_LEARN))
		return learn_gateway(skb, config, link);
	return outbound(skb, config, link);
}

/* A function of its own, so that the fast path and the kernel's path do not share a stack. */
__noinline int inbound_fast_path(struct __sk_buff *skb, __u32 has_ethernet)
{
	return has_ethernet ? tc_fast_path(skb, ETH_HLEN, INBOUND) : tc_fast_path(skb, 0, INBOUND);
}

SEC("classifier")
int wan_ingress(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	int link, verdict;

	if (take_note(skb, NOTE_DONE) || !is_ip(skb) || skb->pkt_type != PACKET_HOST)
		return CONTINUE;
	link = config ? link_index(config, skb->ifindex) : -1;
	if (link < 0)
		return CONTINUE;
	verdict = inbound_fast_path(skb, link_at(config, link)->port.has_ethernet);
	return verdict == CONTINUE ? inbound(skb, config, link) : verdict;
}

SEC("classifier")
int lan_ingress(struct __sk_buff *skb)
{
	if (!is_ip(skb) || skb->pkt_type != PACKET_HOST)
		return CONTINUE;
	return tc_fast_path(skb, ETH_HLEN, OUTBOUND);
}

SEC("classifier")
int lan_egress(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);

	if (take_note(skb, NOTE_DONE) || !is_ip(skb) || !config)
		return CONTINUE;
	if (family_of(skb) == IPV6)
		learn_way_to_lan(skb, config, IPV6);
	else
		learn_way_to_lan(skb, config, IPV4);
	return CONTINUE;
}

SEC("xdp.frags")
int lan_xdp(struct xdp_md *ctx)
{
	return xdp_fast_path(ctx, OUTBOUND);
}

SEC("xdp.frags")
int wan_xdp(struct xdp_md *ctx)
{
	return xdp_fast_path(ctx, INBOUND);
}

/* The rest are never attached: the agent calls them with BPF_PROG_TEST_RUN. */

SEC("classifier")
int update_flows(struct __sk_buff *skb)
{
	struct flow_update update;

	for (__u32 index = 0; index < MAX_FLOW_UPDATES; index++) {
		if (LOAD(skb, ETH_HLEN + index * sizeof(update), update))
			break;
		update_flow(&update);
	}
	return TC_ACT_OK;
}

/* Overwrites the packet with its `link_choice`. */
SEC("classifier")
int explain(struct __sk_buff *skb)
{
	struct packet p = { .family = family_of(skb), .ip_at = ETH_HLEN };
	struct link_choice choice = {};

	if (parse(skb, &p) != PARSED)
		return TC_ACT_SHOT;
	p.owner = owner_of(&p.address[SOURCE]);
	find_rule(skb, &p);
	if (explain_choice(&p, &choice) || bpf_skb_store_bytes(skb, 0, &choice, sizeof(choice), 0))
		return TC_ACT_SHOT;
	return TC_ACT_OK;
}

/* The frame's interface is in the mark. */
static __always_inline int inject(struct __sk_buff *skb, __u32 note, __u64 flags)
{
	__u32 ifindex = skb->mark;

	skb->mark = 0;
	skb->tc_index = note;
	return bpf_clone_redirect(skb, ifindex, flags) ? TC_ACT_SHOT : TC_ACT_OK;
}

/* Makes a held frame arrive once more. */
SEC("classifier")
int replay(struct __sk_buff *skb)
{
	return inject(skb, 0, BPF_F_INGRESS);
}

/* Makes a frame arrive that is already addressed to the LAN. */
SEC("classifier")
int send_to_lan(struct __sk_buff *skb)
{
	return inject(skb, NOTE_DONE, BPF_F_INGRESS);
}

/* Sends a frame to the link's gateway, through its qdisc like any other. */
SEC("classifier")
int send_to_wan(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	int link = config ? link_index(config, skb->mark) : -1;

	if (link < 0)
		return TC_ACT_SHOT;
	return inject(skb, link_at(config, link)->port.has_ethernet ? NOTE_RESOLVE : NOTE_DONE, 0);
}
