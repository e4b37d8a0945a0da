/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Learns, from what the firewall lets through to a LAN, how the fast path can do the same. */
#pragma once

#include "hooks/direct.h"
#include "hooks/hosts.h"
#include "packet/parse.h"

static __always_inline void observe_forwarded(struct __sk_buff *skb, struct site *site, __u32 link)
{
	struct packet p = { .family = family_of(skb), .ip_at = ETH_HLEN, .link = link };
	struct ethhdr *ethernet;
	struct flow *flow;

	if (parse(skb, &p) != NEXT || p.kind > KIND_PORTLESS || p.tcp_flags & (FIN | RST))
		return;
	flow = find_flow(site, &p, DESTINATION);
	if (!flow)
		count_callers_download(skb, &p);
	if (site->skips_netfilter && (p.kind == KIND_UDP || p.kind == KIND_PORTLESS) &&
	    (!flow || flow->path == DIRECT)) {
		/* The host spoke before we had seen the port forward, and got a flow by mistake. */
		if (flow)
			forget(&p.key, flow, ticket_of(&p.key, flow));
		remember_forward(&p);
		return;
	}
	if (!flow || flow->link != link || !(ethernet = bytes_at(skb, 0, ETH_HLEN)))
		return;
	learn_lan(site, &p.key, flow, skb->ifindex, ethernet->h_dest);
	renew_lease(site, flow, INBOUND);
}
