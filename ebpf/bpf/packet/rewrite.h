/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Changes addresses and ports. The checksum's helper knows whether that is whole, left for the NIC
 * to finish, or mirrored in skb->csum.
 */
#pragma once

#include "packet/packet.h"

/* UDP's checksum of 0 means "none": it stays, and a computed 0 is sent as 0xffff. */
static __always_inline __u64 zero_rule(const struct packet *p)
{
	return p->kind == KIND_UDP ? BPF_F_MARK_MANGLED_0 : 0;
}

static __always_inline bool checksum_covers_addresses(const struct packet *p)
{
	return p->checksum_at && p->protocol != IPPROTO_ICMP;
}

static __always_inline __u32 port_at(const struct packet *p, enum end end)
{
	return p->transport_at + (p->kind == KIND_TCP || p->kind == KIND_UDP ? 2 * end : 4);
}

/*
 * Stores an address that adds `sum` to a checksum, and takes `hops` off the TTL. Returns what that
 * adds to skb->csum, where an IPv4 header's own checksum cancels it.
 */
static __always_inline __u32 store_ip_header(void *ip, const enum family family, enum end end,
					     const struct address *to, __u32 sum, __u32 hops)
{
	struct ipv6hdr *v6 = ip;
	struct iphdr *v4 = ip;

	if (family == IPV4) {
		((word *)(ip + offsetof(struct iphdr, saddr)))[end] = words(to)[3];
		v4->ttl -= hops;
		v4->check = amended(v4->check, sum + (hops ? change(bpf_htons(0x0100), 0) : 0));
		return 0;
	}
	for (int i = 0; i < 4; i++)
		((word *)(ip + offsetof(struct ipv6hdr, saddr)))[4 * end + i] = words(to)[i];
	v6->hop_limit -= hops;
	return fold32(sum + (hops ? change(bpf_htons(1), 0) : 0));
}

static __always_inline enum outcome rewrite_address(struct __sk_buff *skb, struct packet *p,
						    enum end end, const struct address *to,
						    const enum family family)
{
	__u32 sum = address_change(&p->address[end], to, family), hops = p->owes_hop, to_skb;
	void *ip = ip_bytes(skb, p, ip_header_size(family));

	if (!ip)
		return DROPPED + REWRITE_FAILED;
	/* Linux 6.12 must know where each store goes. The barrier keeps clang from merging the branches. */
	if (end == SOURCE) {
		to_skb = store_ip_header(ip, family, SOURCE, to, sum, hops);
		asm volatile("" ::: "memory");
	} else {
		to_skb = store_ip_header(ip, family, DESTINATION, to, sum, hops);
	}
	if (family == IPV6)
		bpf_csum_update(skb, to_skb);
	if (checksum_covers_addresses(p) && !same_address(&p->address[end], to) &&
	    bpf_l4_csum_replace(skb, p->checksum_at, 0, sum, BPF_F_PSEUDO_HDR | zero_rule(p)))
		return DROPPED + REWRITE_FAILED;
	p->address[end] = *to;
	p->owes_hop = false;
	return NEXT;
}

/* Keeps `p` current, so a packet can be rewritten for one link after another. */
__noinline enum outcome rewrite(struct __sk_buff *skb, struct packet *p, __u32 end,
				const struct address *to, __u32 port)
{
	__be16 new_port = bpf_htons(port), checksum;
	__u64 flags = 0;

	if (!p || !to)
		return IMPOSSIBLE;
	end = bounded(end, 2);
	if (p->owes_hop || !same_address(&p->address[end], to))
		TRY(p->family == IPV6 ? rewrite_address(skb, p, end, to, IPV6) :
					rewrite_address(skb, p, end, to, IPV4));
	if (p->port[end] == port)
		return NEXT;
	/* A datagram without a checksum has nothing to cancel the change in skb->csum. */
	if (p->kind == KIND_UDP && !LOAD(skb, p->checksum_at, checksum) && !checksum)
		flags = BPF_F_RECOMPUTE_CSUM;
	if (bpf_l4_csum_replace(skb, p->checksum_at, bpf_htons(p->port[end]), new_port,
				sizeof(new_port) | zero_rule(p)) ||
	    bpf_skb_store_bytes(skb, port_at(p, end), &new_port, sizeof(new_port), flags))
		return DROPPED + REWRITE_FAILED;
	p->port[end] = port;
	return NEXT;
}

static __always_inline int store_quoted_address(struct __sk_buff *skb, const struct packet *p,
						enum end end, const struct address *to)
{
	if (p->family == IPV6)
		return bpf_skb_store_bytes(skb, p->ip_at + offsetof(struct ipv6hdr, saddr) + 16 * end,
					   to, 16, 0);
	return bpf_skb_store_bytes(skb, p->ip_at + offsetof(struct iphdr, saddr) + 4 * end,
				   &words(to)[3], 4, 0) ||
	       bpf_l3_csum_replace(skb, p->ip_at + offsetof(struct iphdr, check), 0,
				   address_change(&p->address[end], to, IPV4), 0);
}

/*
 * Rewrites the packet inside an ICMP error, and amends the error's checksum by all that changed.
 * An IPv4 address adds nothing to that, as the quoted header's checksum cancels it.
 */
__noinline enum outcome rewrite_quote(struct __sk_buff *skb, const struct packet *quote, __u32 end,
				      const struct address *to, __u32 port)
{
	__u64 to_error = 0, to_transport = 0;
	__u16 old_checksum, checksum;
	__be16 new_port = bpf_htons(port);
	__u32 of_address;

	if (!quote || !to)
		return IMPOSSIBLE;
	end = bounded(end, 2);
	of_address = address_change(&quote->address[end], to, quote->family);
	if (store_quoted_address(skb, quote, end, to))
		return DROPPED + REWRITE_FAILED;
	if (quote->family == IPV6)
		to_error += of_address;
	if (checksum_covers_addresses(quote))
		to_transport += of_address;
	if (quote->port[end] != port) {
		if (bpf_skb_store_bytes(skb, port_at(quote, end), &new_port, sizeof(new_port), 0))
			return DROPPED + REWRITE_FAILED;
		to_error += change(bpf_htons(quote->port[end]), new_port);
		to_transport += change(bpf_htons(quote->port[end]), new_port);
	}
	if (quote->checksum_at && !LOAD(skb, quote->checksum_at, old_checksum) &&
	    (old_checksum || quote->kind != KIND_UDP)) {
		checksum = amended(old_checksum, to_transport);
		if (!checksum && quote->kind == KIND_UDP)
			checksum = 0xffff;
		if (bpf_skb_store_bytes(skb, quote->checksum_at, &checksum, sizeof(checksum), 0))
			return DROPPED + REWRITE_FAILED;
		to_error += change(old_checksum, checksum);
	}
	if (bpf_l4_csum_replace(skb, quote->ip_at - ICMP_HEADER + 2, 0, fold32(to_error), 0))
		return DROPPED + REWRITE_FAILED;
	return NEXT;
}
