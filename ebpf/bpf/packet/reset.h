/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Turns a TCP segment into the RST that answers it. */
#pragma once

#include "packet/packet.h"

#define RESET_TTL 64

static __always_inline __u64 sum_words(const void *bytes, const __u32 size)
{
	__u64 sum = 0;

	for (__u32 i = 0; i < size / sizeof(word); i++)
		sum += ((const word *)bytes)[i];
	return sum;
}

static __always_inline void store_reversed_ipv4(void *header, const struct packet *p)
{
	struct iphdr *ip = header;

	*ip = (struct iphdr){
		.version = 4,
		.ihl = 5,
		.tot_len = bpf_htons(sizeof(*ip) + sizeof(struct tcphdr)),
		.ttl = RESET_TTL,
		.protocol = IPPROTO_TCP,
		.saddr = words(&p->address[DESTINATION])[3],
		.daddr = words(&p->address[SOURCE])[3],
	};
	ip->check = ~fold16(sum_words(ip, sizeof(*ip)));
}

static __always_inline void store_reversed_ipv6(void *header, const struct packet *p)
{
	struct ipv6hdr *ip = header;

	*(word *)ip = bpf_htonl(6 << 28);
	ip->payload_len = bpf_htons(sizeof(struct tcphdr));
	ip->nexthdr = IPPROTO_TCP;
	ip->hop_limit = RESET_TTL;
	for (int i = 0; i < 4; i++) {
		((word *)&ip->saddr)[i] = words(&p->address[DESTINATION])[i];
		((word *)&ip->daddr)[i] = words(&p->address[SOURCE])[i];
	}
}

static __always_inline bool store_reset(struct __sk_buff *skb, const struct packet *p,
					const enum family family)
{
	void *ip = ip_bytes(skb, p, ip_header_size(family) + sizeof(struct tcphdr));
	struct tcphdr *tcp = ip + ip_header_size(family);
	__u32 header_sum;

	if (!ip)
		return false;
	if (family == IPV6)
		store_reversed_ipv6(ip, p);
	else
		store_reversed_ipv4(ip, p);
	*tcp = (struct tcphdr){
		.source = bpf_htons(p->port[DESTINATION]),
		.dest = bpf_htons(p->port[SOURCE]),
		.seq = bpf_htonl(p->ack),
		.doff = 5,
		.rst = 1,
	};
	if (is_syn(p)) {
		tcp->ack_seq = bpf_htonl(p->seq + 1);
		tcp->ack = 1;
	}
	header_sum = fold32(sum_words(tcp, sizeof(*tcp)));
	/* In two steps, because a checksum that the NIC is to finish takes only the first. */
	return !bpf_l4_csum_replace(skb, p->checksum_at, 0,
				    pseudo_sum(p->address, family, IPPROTO_TCP, sizeof(*tcp)),
				    BPF_F_PSEUDO_HDR) &&
	       !bpf_l4_csum_replace(skb, p->checksum_at, 0, header_sum, 0);
}

static __always_inline bool swap_macs(struct __sk_buff *skb)
{
	struct ethhdr *ethernet = bytes_at(skb, 0, ETH_HLEN);
	half sender[3];

	if (!ethernet)
		return false;
	copy_mac(sender, ethernet->h_source);
	copy_mac(ethernet->h_source, ethernet->h_dest);
	copy_mac(ethernet->h_dest, sender);
	return true;
}

/* Sends the RST back the way the segment came, and counts the segment as dropped for `reason`. */
__noinline enum outcome answer_with_reset(struct __sk_buff *skb, const struct packet *p,
					  __u32 direction, enum reason reason)
{
	if (!p || !(is_syn(p) || has_flags(p, ACK | RST, ACK)) || p->fragmented ||
	    p->transport_at != p->ip_at + ip_header_size(p->family) ||
	    bpf_skb_change_tail(skb, p->transport_at + sizeof(struct tcphdr), 0) ||
	    (p->ip_at && !swap_macs(skb)) ||
	    !(p->family == IPV6 ? store_reset(skb, p, IPV6) : store_reset(skb, p, IPV4)))
		return DROPPED + reason;
	if (reason != PROBE_ANSWER && direction == INBOUND)
		TALLY(resets_sent[bounded(p->link, MAX_LINKS)]);
	skb->tc_index = NOTE_DONE;
	/* What has passed the firewall gets its answer through the firewall, so conntrack sees the end. */
	redirect(skb->ifindex, direction == OUTBOUND && !is_direct(p) ? BPF_F_INGRESS : 0);
	return BOUNCED + reason;
}
