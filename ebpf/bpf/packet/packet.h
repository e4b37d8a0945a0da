/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What is known of a packet that is not on the fast path. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <stddef.h>

#include "base/outcome.h"
#include "packet/address.h"

enum end { SOURCE, DESTINATION };

/* The kinds up to KIND_PORTLESS have flows of their own. */
enum kind {
	KIND_TCP,
	KIND_UDP,
	KIND_ECHO_REQUEST,
	KIND_ECHO_REPLY,
	KIND_PORTLESS,
	KIND_ICMP_ERROR,
	KIND_ICMP_OTHER,
	KIND_LATER_FRAGMENT,
};

enum tcp_flag { FIN = 0x01, SYN = 0x02, RST = 0x04, ACK = 0x10 };

#define TCP_FLAGS_AT 13
#define ICMP_HEADER 8
#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_FRAGMENT_OFFSET 0x1fff

/* In place of a packet's link, under `skip_netfilter`: it has not been routed. */
#define FROM_LAN MAX_LINKS

/* Fields ending in _at are offsets into the frame. */
struct packet {
	struct address address[2];
	struct flow_key key; /* once its flow has been looked for */
	__u16 port[2];       /* an echo's identifier stands in for the asking side's port */
	__u32 seq;
	__u32 ack;
	__u32 fragment_id;
	__u32 length; /* from the IP header on; for a quote, as far as the error around it goes */
	__u32 payload;
	__u32 cursor; /* read_syn_options() says why this is here */
	__u32 now;    /* in seconds */
	__u16 ip_at;
	__u16 transport_at;
	__u16 checksum_at; /* 0 when the transport's checksum is absent or unknown to us */
	__u16 mss_at;
	__u16 mss;
	__u16 rule;         /* once find_rule() has set it */
	__u16 public;       /* for leaving: the flow's alias if it takes its own link, and else its label */
	struct owner owner; /* of its source, once find_owner() has set it */
	__u8 has_rule;
	__u8 has_owner;
	__u8 has_agent;
	__u8 family;
	__u8 protocol;
	__u8 kind;
	__u8 ttl;
	__u8 tos;
	__u8 tcp_flags;
	__u8 tcp_header;
	__u8 fragmented;
	__u8 refuses; /* an ICMP error other than "too big": Linux gives up connecting at it */
	__u8 unreachable;
	__u8 quoted;     /* inside an ICMP error, so it may stop after 8 transport bytes */
	__u8 link;       /* the link whose hook holds the packet */
	__u8 steered;    /* routed to the made-up next hop, so the link is ours to choose */
	link_set wrapper; /* the tunnel whose outer packet it is, and which therefore cannot carry it */
	link_set exits;  /* the links by which it is to leave, */
	link_set keepers; /* and those on which it does not take what a new flow would */
	__u8 whence;     /* of its address, if it leaves by its flow's own link */
	__u8 owes_hop;   /* it goes past the kernel, which would have lowered its TTL */
	__u8 opens_quic; /* its flow is new, and is raced unless its socket has a mapping */
	__u8 elected;    /* a race has let it through to the client, whichever link it is on */
};

/* `local` is the packet's end on our side of the link. Macros, as the fast path uses them too. */
#define KEY_OF(p, local)                                  \
	((struct flow_key){                               \
		.remote_address = (p)->address[!(local)], \
		.remote_port = (p)->port[!(local)],       \
		.wan_port = (p)->port[local],             \
		.protocol = (p)->protocol,                \
	})

#define BELONGS_TO(entry, p, local)               \
	((entry)->lan_port == (p)->port[local] && \
	 same_address(&(entry)->lan_address, &(p)->address[local]))

#define LOAD(skb, at, object) bpf_skb_load_bytes(skb, at, &(object), sizeof(object))

static __always_inline __u32 ip_header_size(__u32 family)
{
	return family == IPV6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

static __always_inline bool has_flags(const struct packet *p, __u8 among, __u8 flags)
{
	return (p->tcp_flags & among) == flags;
}

static __always_inline __u32 family_of(const struct __sk_buff *skb)
{
	return skb->protocol == bpf_htons(ETH_P_IPV6) ? IPV6 : IPV4;
}

static __always_inline bool is_syn(const struct packet *p)
{
	return has_flags(p, SYN | ACK, SYN);
}

static __always_inline enum service service_of(__u8 protocol, __u16 remote_port)
{
	if (protocol == IPPROTO_UDP)
		return remote_port == DNS_PORT ? SERVICE_DNS : SERVICE_UDP;
	return protocol == IPPROTO_TCP ? SERVICE_TCP : SERVICE_OTHER;
}

static __always_inline bool is_direct(const struct packet *p)
{
	return p->link == FROM_LAN;
}

/* What each segment of a GSO packet repeats. */
static __always_inline __u32 headers_of(const struct packet *p)
{
	return p->transport_at - p->ip_at + (p->kind == KIND_TCP ? p->tcp_header : sizeof(struct udphdr));
}

/* If not, the kernel has to answer it with an ICMP error. */
static __always_inline bool can_be_forwarded(const struct __sk_buff *skb, const struct packet *p,
					     __u32 mtu)
{
	return p->ttl > 1 && (skb->gso_size ? headers_of(p) + skb->gso_size : p->length) <= mtu;
}

/* The `size` bytes at `at` in place, or NULL. parse() has pulled the first headers together. */
static __always_inline void *bytes_at(struct __sk_buff *skb, __u32 at, const __u32 size)
{
	void *bytes, *end;

#ifdef __bpf__
	/* clang would sometimes compute the field's address first, which the verifier forbids. */
	asm volatile("%0 = *(u32 *)(%2 + %3); %1 = *(u32 *)(%2 + %4)"
		     : "=&r"(bytes), "=&r"(end)
		     : "r"(skb), "i"(offsetof(struct __sk_buff, data)),
		       "i"(offsetof(struct __sk_buff, data_end)));
#else /* in the fuzzer */
	bytes = (void *)(long)skb->data;
	end = (void *)(long)skb->data_end;
#endif
	bytes += at;
	return bytes + size <= end ? bytes : NULL;
}

static __always_inline void *ip_bytes(struct __sk_buff *skb, const struct packet *p, const __u32 size)
{
	return bytes_at(skb, bounded(p->ip_at, 16), size);
}
