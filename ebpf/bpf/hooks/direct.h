/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Under `skip_netfilter`: which of a LAN's packets go to the links directly. */
#pragma once

#include "choice/rules.h"
#include "forward/deliver.h"
#include "forward/routes.h"
#include "table/lease.h"
#include "table/owners.h"

/*
 * A datagram that the firewall has let in without a flow, as by a port forward. Only conntrack can
 * translate the answers, which would otherwise look like a new flow.
 */
static __always_inline void remember_forward(const struct packet *p)
{
	struct arrival_key key = arrival_of(p, DESTINATION);
	__u32 now = p->now, *last_seen = bpf_map_lookup_elem(&forwards, &key);
	struct host *host = find_or_add_host(&p->address[DESTINATION]);

	if (host)
		stamp(&host->forwarded_at, now);
	if (last_seen)
		stamp(last_seen, now);
	else
		insert(&forwards, &key, &now, BPF_ANY);
}

static __noinline bool answers_forward(const struct site *site, const struct packet *p, struct host *host)
{
	struct arrival_key key = arrival_of(p, SOURCE);
	__u32 *last_seen = bpf_map_lookup_elem(&forwards, &key);

	if (!last_seen || !is_within(site->timeouts.udp, *last_seen, p->now))
		return false;
	stamp(last_seen, p->now);
	stamp(&host->forwarded_at, p->now);
	return true;
}

/* The agent lists a flow there when a caller has come in through the hub. */
static __noinline bool is_bonded(const struct packet *p)
{
	struct arrival_key key = arrival_of(p, SOURCE);

	return bpf_map_lookup_elem(&bonded, &key);
}

/* The answer is remembered for a lease, since a route lookup is a tenth of all that a new flow costs. */
static __always_inline enum outcome check_source(struct __sk_buff *skb, const struct site *site,
						 const struct packet *p, struct host *host)
{
	if (host && host->lan_ifindex == skb->ifindex && is_in_lease(site, host->checked_at, now_jiffies()))
		return NEXT;
	if (!has_way_back(skb, p))
		return DROPPED + SPOOFED;
	if (host) {
		host->lan_ifindex = skb->ifindex;
		host->checked_at = now_jiffies();
	}
	return NEXT;
}

/* Passes what is not for the Internet by our routes, and drops a spoofed source. */
__noinline enum outcome check_direct(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	const struct rule *rule;
	struct host *host;

	if (!p || !config)
		return PASS;
	find_rule(skb, p);
	rule = rule_of(p);
	if (!rule || rule->bonds || rule->bypasses || rule->exempts || !is_for_internet(skb, p))
		return PASS;
	if (config->bond.devices[0] && p->kind == KIND_UDP && is_bonded(p))
		return PASS;
	host = host_at(&p->address[SOURCE]);
	if (p->kind != KIND_TCP && host && host->forwarded_at &&
	    is_within(config->timeouts.udp, host->forwarded_at, p->now) && answers_forward(config, p, host))
		return PASS;
	return check_source(skb, config, p, host);
}

/* A flow that the firewall has admitted stays with it. The others are checked anew for each lease. */
__noinline enum outcome check_direct_flow(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);
	struct ethhdr *ethernet;
	bool is_from_its_lan;

	if (!p || !flow || !config || flow->path != DIRECT)
		return PASS;
	is_from_its_lan = lan_at(config, flow->lan)->ifindex == skb->ifindex;
	if (!is_in_lease(config, flow->leased_at[OUTBOUND], now_jiffies()) || !is_from_its_lan) {
		enum outcome outcome = check_direct(skb, p);

		if (outcome == PASS && is_from_its_lan)
			flow->path = STEERED;
		TRY(outcome);
		renew_lease(config, flow, OUTBOUND);
	}
	ethernet = bytes_at(skb, 0, ETH_HLEN);
	if (ethernet)
		learn_lan(config, &p->key, flow, skb->ifindex, ethernet->h_source);
	return NEXT;
}
