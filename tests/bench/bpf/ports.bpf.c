// SPDX-License-Identifier: MIT OR GPL-2.0
/* What the benchmark puts on the router's ports, and the sinks on the tester's ports. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <stdbool.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define MAX_IFINDEX 64
#define PROBE_PORT 9747
#define PROBE_ISN 0x5ace0000

/* The structs are mirrored in src/sinks.rs. */
struct arrivals {
	__u64 translated;
	__u64 untranslated;
	__u64 resets;
	__u64 client_resets;
};

/* The router's address. A translated packet comes from it on a WAN, and else goes to its subnet. */
struct expectation {
	__u32 is_wan;
	__u32 ipv4;
	__u32 ipv6[4];
};

struct port_set {
	__u8 contains[1 << 16];
};

#define MAP(name, kind, value_type, entries)       \
	struct {                                   \
		__uint(type, BPF_MAP_TYPE_##kind); \
		__type(key, __u32);                \
		__type(value, value_type);         \
		__uint(max_entries, entries);      \
	} name SEC(".maps")

MAP(arrivals, PERCPU_ARRAY, struct arrivals, 1);
MAP(reset_ports, ARRAY, struct port_set, 1);
MAP(expectations, ARRAY, struct expectation, MAX_IFINDEX);
MAP(exits, ARRAY, __u32, MAX_IFINDEX);

static __always_inline void *entry(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

SEC("xdp")
int discard(void)
{
	struct arrivals *count = entry(&arrivals, 0);

	if (count)
		count->untranslated++;
	return XDP_DROP;
}

SEC("xdp")
int redirect(struct xdp_md *ctx)
{
	__u32 *exit = entry(&exits, ctx->ingress_ifindex);

	return exit ? bpf_redirect(*exit, 0) : XDP_ABORTED;
}

SEC("xdp")
int pass(void)
{
	return XDP_PASS;
}

static __always_inline bool is_translated4(const struct iphdr *ip, const struct expectation *expected)
{
	if (expected->is_wan)
		return ip->saddr == expected->ipv4;
	return !((ip->daddr ^ expected->ipv4) & bpf_htonl(0xffffff00));
}

static __always_inline bool is_translated6(const struct ipv6hdr *ip, const struct expectation *expected)
{
	const __u32 *a = (__u32 *)(expected->is_wan ? &ip->saddr : &ip->daddr), *b = expected->ipv6;

	return a[0] == b[0] && a[1] == b[1] && (!expected->is_wan || (a[2] == b[2] && a[3] == b[3]));
}

/* The agent sends these when a link's flows get no replies, as while only one direction is timed. */
static __always_inline bool is_probe(const struct tcphdr *tcp)
{
	return tcp->syn && tcp->source == bpf_htons(PROBE_PORT) && bpf_ntohl(tcp->seq) >> 16 == PROBE_ISN >> 16;
}

SEC("xdp")
int sink(struct xdp_md *ctx)
{
	struct expectation *expected = entry(&expectations, ctx->ingress_ifindex);
	struct ethhdr *ethernet = (void *)(long)ctx->data;
	struct arrivals *count = entry(&arrivals, 0);
	struct ipv6hdr *v6 = (void *)(ethernet + 1);
	struct iphdr *v4 = (void *)(ethernet + 1);
	void *end = (void *)(long)ctx->data_end;
	struct port_set *reset;
	struct tcphdr *tcp;
	bool translated;
	__u8 protocol;

	/* An IPv6 header is as long as those of IPv4 and TCP together. */
	if (!expected || !count || (void *)(v6 + 1) > end)
		return XDP_DROP;
	if (ethernet->h_proto == bpf_htons(ETH_P_IP)) {
		translated = is_translated4(v4, expected);
		protocol = v4->protocol;
		tcp = (void *)(v4 + 1);
	} else if (ethernet->h_proto == bpf_htons(ETH_P_IPV6)) {
		translated = is_translated6(v6, expected);
		protocol = v6->nexthdr;
		tcp = (void *)(v6 + 1);
	} else {
		return XDP_DROP;
	}
	if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
		return XDP_DROP;
	/* A DNS message is no shorter than a TCP header. */
	if (!translated || (void *)(tcp + 1) > end) {
		count->untranslated++;
	} else if (protocol == IPPROTO_TCP && is_probe(tcp)) {
		return XDP_DROP;
	} else if (protocol == IPPROTO_UDP || !tcp->rst) {
		count->translated++;
	} else if (!expected->is_wan) {
		count->client_resets++;
	} else {
		count->resets++;
		reset = entry(&reset_ports, 0);
		/* By the port as it is on the wire: older verifiers lose its bounds in a byte swap. */
		if (reset)
			reset->contains[tcp->source] = true;
	}
	return XDP_DROP;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
