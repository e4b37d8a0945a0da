/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What only a LAN's own hooks can see of its hosts. */
#pragma once

#include "table/owners.h"
#include "packet/parse.h"
#include "table/admission.h"
#include "table/records.h"

static __always_inline bool load_address(struct __sk_buff *skb, const enum end end, struct address *address)
{
	if (family_of(skb) == IPV6)
		return !LOAD(skb, ETH_HLEN + offsetof(struct ipv6hdr, saddr) + end * sizeof(*address), *address);
	*address = (struct address){ .octets = { [10] = 0xff, 0xff } };
	return !bpf_skb_load_bytes(skb, ETH_HLEN + offsetof(struct iphdr, saddr) + end * 4, address->octets + 12, 4);
}

/* For the rules with `mac`, which are applied after routing has replaced it. */
__noinline int note_mac(struct __sk_buff *skb)
{
	struct ethhdr *ethernet;
	struct address source;
	struct host *host;

	if (!load_address(skb, SOURCE, &source) || !(host = find_or_add_host(&source)))
		return 0;
	ethernet = bytes_at(skb, 0, ETH_HLEN);
	if (ethernet && !same_mac(host->mac, ethernet->h_source))
		copy_mac(host->mac, ethernet->h_source);
	return 0;
}

__noinline int count_bonded_download(struct __sk_buff *skb)
{
	struct address host;

	return load_address(skb, DESTINATION, &host) && add_usage(&host, BY_BOND, 0, skb->len - ETH_HLEN);
}

/* A site that nobody has called for this long spares its uploads the lookup. */
#define CALLED_SECONDS 10

/* For a packet that has no flow, as a port forward's. Only here are both its link and its host known. */
__noinline int count_callers_download(struct __sk_buff *skb, const struct packet *p)
{
	struct activity *all = only_entry(&activity);
	struct arrival_key key;
	__u32 link, *known;

	if (!p || !all)
		return 0;
	key = arrival_of(p, DESTINATION);
	link = p->link;
	known = bpf_map_lookup_elem(&callers, &key);
	if (!known || *known != link)
		insert(&callers, &key, &link, BPF_ANY);
	if (all->called_at != p->now)
		all->called_at = p->now;
	return add_usage(&p->address[DESTINATION], link, 0, skb->len - ETH_HLEN);
}

static __always_inline bool has_callers(void)
{
	struct activity *all = only_entry(&activity);

	return all && all->called_at && is_within(CALLED_SECONDS, all->called_at, now_seconds());
}

__noinline int count_callers_upload(struct __sk_buff *skb)
{
	struct packet p = { .family = family_of(skb), .ip_at = ETH_HLEN };
	struct site *config = only_entry(&site);
	struct arrival_key key;
	__u32 *link;

	if (!config || parse(skb, &p) != NEXT || p.kind > KIND_PORTLESS)
		return 0;
	key = arrival_of(&p, SOURCE);
	link = bpf_map_lookup_elem(&callers, &key);
	return link && !find_flow(config, &p, SOURCE) && add_usage(&p.address[SOURCE], *link, skb->len - ETH_HLEN, 0);
}
