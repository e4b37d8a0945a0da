/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Addresses and ones'-complement sums. */
#pragma once

#include "base/bits.h"

typedef __u16 __attribute__((may_alias)) half;
typedef __u32 __attribute__((may_alias)) word;
typedef __u64 __attribute__((may_alias)) pair;

static __always_inline word *words(const struct address *address)
{
	return (word *)address->octets;
}

static __always_inline void set_ipv4(struct address *address, __be32 ipv4)
{
	/* Whole words, as reading one that was stored in parts stalls the CPU. */
	((pair *)address)[0] = 0;
	((pair *)address)[1] = bpf_cpu_to_be64(0xffffULL << 32 | bpf_ntohl(ipv4));
}

static __always_inline void set_ipv6(struct address *address, const void *ipv6)
{
	for (int i = 0; i < 4; i++)
		words(address)[i] = ((const word *)ipv6)[i];
}

static __always_inline __u32 family_of_address(const struct address *address)
{
	return !*(const pair *)address && words(address)[2] == bpf_htonl(0xffff) ? IPV4 : IPV6;
}

static __always_inline bool same_address(const struct address *a, const struct address *b)
{
	const pair *x = (const pair *)a, *y = (const pair *)b;

	return x[1] == y[1] && x[0] == y[0];
}

static __always_inline void copy_mac(void *to, const void *from)
{
	for (int i = 0; i < 3; i++)
		((half *)to)[i] = ((const half *)from)[i];
}

static __always_inline bool same_mac(const void *a, const void *b)
{
	const half *x = a, *y = b;

	return x[0] == y[0] && x[1] == y[1] && x[2] == y[2];
}

static __always_inline __u32 fold32(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	return sum + (sum >> 32);
}

static __always_inline __u16 fold16(__u64 wide)
{
	__u32 sum = fold32(wide);

	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

/* What replacing `from` by `to` adds to a sum. */
static __always_inline __u64 change(__u32 from, __u32 to)
{
	return (__u64)(__u32)~from + to;
}

static __always_inline __u32 address_change(const struct address *from, const struct address *to,
					    __u32 family)
{
	__u64 sum = change(words(from)[3], words(to)[3]);

	if (family == IPV6)
		for (int i = 0; i < 3; i++)
			sum += change(words(from)[i], words(to)[i]);
	return fold32(sum);
}

/* RFC 1624, equation 3. */
static __always_inline __u16 amended(__u16 checksum, __u64 changes)
{
	return ~fold16((__u16)~checksum + changes);
}

/* The sum of the pseudo-header that TCP's and UDP's checksums cover. */
static __always_inline __u16 pseudo_sum(const struct address address[2], __u32 family,
					__u8 protocol, __u16 length)
{
	__u64 sum = (__u64)bpf_htons(protocol) + bpf_htons(length);

	for (int i = family == IPV6 ? 0 : 3; i < 4; i++)
		sum += (__u64)words(&address[0])[i] + words(&address[1])[i];
	return fold16(sum);
}

/* What our routes give the router's own packets: 169.254.97.47 and fd73:796e:7261:6365::1. */
static __always_inline struct address router_source(__u32 family)
{
	struct address source;

	((pair *)&source)[0] = family == IPV6 ? bpf_cpu_to_be64(0xfd73796e72616365) : 0;
	((pair *)&source)[1] = family == IPV6 ? bpf_cpu_to_be64(1) : bpf_cpu_to_be64(0xffffa9fe612f);
	return source;
}

static __always_inline bool is_router_source(const struct address *address)
{
	struct address source = router_source(family_of_address(address));

	return same_address(address, &source);
}
