// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * The datapath's entry points. Each folder uses only those before it: base, packet, table, choice,
 * forward, race, fast and hooks. To follow a connection, read hooks/outbound.h and race/tcp_start.h for
 * the SYN, hooks/inbound.h and race/tcp_finish.h for the answers, and then fast/forward.h.
 */
#include <linux/if_packet.h>

#include "fast/forward.h"
#include "forward/gateway.h"
#include "hooks/explain.h"
#include "hooks/hosts.h"
#include "hooks/inbound.h"
#include "hooks/lan_egress.h"
#include "hooks/outbound.h"
#include "hooks/updates.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

static __always_inline enum outcome depart(struct __sk_buff *skb, struct site *site, __u32 link)
{
	const struct port *port = &link_at(site, link)->port;

	if (take_note(skb, NOTE_DONE) || !is_untagged_ip(skb))
		return PASS;
	if (take_note(skb, NOTE_RESOLVE))
		return resolve_gateway(skb, link, NOTE_CHECK);
	if (take_note(skb, NOTE_CHECK))
		return check_resolved(skb, link);
	if (take_note(skb, NOTE_LEARN))
		return learn_gateway(skb, link);
	if (port->has_ethernet && !is_for_made_up_hop(skb) && is_passing_through(skb, site, port))
		return PASS;
	return outbound(skb, site, link);
}

SEC("classifier")
int wan_egress(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	__u32 link = config ? link_index(config, skb->ifindex) : NO_LINK_INDEX;
	int verdict;

	if (is_for_conntrack(skb))
		return verdict_of(DROPPED + CONNTRACK_FIN);
	if (!config || link == NO_LINK_INDEX)
		return verdict_of(PASS);
	verdict = verdict_of(depart(skb, config, link));
	if (verdict == TC_ACT_UNSPEC)
		note_departure(skb, link);
	return verdict;
}

static __always_inline bool is_new_arrival(struct __sk_buff *skb)
{
	return !take_note(skb, NOTE_DONE) && !is_for_conntrack(skb) && skb->pkt_type == PACKET_HOST &&
	       (is_untagged_ip(skb) || is_priority_tagged_ip(skb));
}

static __always_inline int verdict_on_arrival(struct __sk_buff *skb, enum outcome outcome)
{
	int verdict = verdict_of(outcome);

	if (verdict == TC_ACT_REDIRECT)
		drop_priority_tag(skb);
	return verdict;
}

/* Functions of their own, so that the fast path and the rest do not share a stack. */
__noinline enum outcome inbound_fast_path(struct __sk_buff *skb, __u32 has_ethernet)
{
	if (has_ethernet)
		return tc_fast_path(skb, ETH_HLEN, INBOUND);
	TRY(align_ip_header(skb));
	return tc_fast_path(skb, 0, INBOUND);
}

__noinline enum outcome outbound_fast_path(struct __sk_buff *skb)
{
	return tc_fast_path(skb, ETH_HLEN, OUTBOUND);
}

SEC("classifier")
int wan_ingress(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	enum outcome outcome;
	__u32 link;

	if (!is_new_arrival(skb) || !config)
		return verdict_of(PASS);
	link = link_index(config, skb->ifindex);
	if (link == NO_LINK_INDEX)
		return verdict_of(PASS);
	outcome = inbound_fast_path(skb, link_at(config, link)->port.has_ethernet);
	return verdict_on_arrival(skb, outcome == NEXT ? inbound(skb, link) : outcome);
}

SEC("classifier")
int lan_ingress(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	enum outcome outcome;

	if (!is_new_arrival(skb) || !config)
		return verdict_of(PASS);
	outcome = outbound_fast_path(skb);
	if (outcome == NEXT && config->notes_macs)
		note_mac(skb);
	if (outcome == NEXT && has_callers())
		count_callers_upload(skb);
	if (outcome == NEXT && (config->skips_netfilter || is_plain_reset(skb)))
		outcome = outbound_from_lan(skb);
	return verdict_on_arrival(skb, outcome);
}

SEC("classifier")
int lan_egress(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	__u32 link;

	if (is_for_conntrack(skb))
		return verdict_of(DROPPED + CONNTRACK_FIN);
	if (take_note(skb, NOTE_DONE) || take_note(skb, NOTE_NO_LEASE) || !is_untagged_ip(skb) ||
	    !skb->ingress_ifindex || !config)
		return verdict_of(PASS);
	if (skb->ingress_ifindex == config->bond.devices[0])
		count_bonded_download(skb);
	link = link_index(config, skb->ingress_ifindex);
	if (link != NO_LINK_INDEX && is_sent_from(skb, lan_at(config, lan_index(skb->ifindex))))
		observe_forwarded(skb, config, link);
	return verdict_of(PASS);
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

	if (parse(skb, &p) != NEXT)
		return TC_ACT_SHOT;
	find_owner(&p);
	find_rule(skb, &p);
	explain_choice(&p, &choice);
	return bpf_skb_store_bytes(skb, 0, &choice, sizeof(choice), 0) ? TC_ACT_SHOT : TC_ACT_OK;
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

/* Sends a frame that is already addressed to a LAN host: through the firewall, or straight to its LAN. */
SEC("classifier")
int send_to_lan(struct __sk_buff *skb)
{
	return inject(skb, NOTE_DONE, lan_index(skb->mark) == NO_LAN ? BPF_F_INGRESS : 0);
}

/* Sends a frame to the link's gateway, through its qdisc like any other. */
SEC("classifier")
int send_to_wan(struct __sk_buff *skb)
{
	struct site *config = only_entry(&site);
	__u32 link = config ? link_index(config, skb->mark) : NO_LINK_INDEX;

	if (!config || link == NO_LINK_INDEX)
		return TC_ACT_SHOT;
	return inject(skb, link_at(config, link)->port.has_ethernet ? NOTE_RESOLVE : NOTE_DONE, 0);
}
