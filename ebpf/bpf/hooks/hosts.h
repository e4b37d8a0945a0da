/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What only a LAN's own hooks can see of its hosts. */
#pragma once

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
