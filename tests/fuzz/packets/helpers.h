/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* One packet, and stand-ins for the kernel's helpers that work on it. Sums are kept modulo 65535. */
#pragma once

#include <assert.h>
#include <string.h>

#include "packet/dns.h"
#include "packet/parse.h"

/* Their header comes only with the sanitizer's library, which the lint does without. */
void __asan_poison_memory_region(const volatile void *start, size_t size);
void __asan_unpoison_memory_region(const volatile void *start, size_t size);

#define MAX_FRAME 4096
#define HEADROOM 64
#define MODULUS 0xffff

/* What the kernel knows of the transport's checksum. */
enum summing { UNSUMMED, COMPLETE, PARTIAL };

/* `data` has 32 bits, so this must be linked at a low address. */
static __u8 buffer[HEADROOM + MAX_FRAME + HEADROOM] __attribute__((aligned(8)));

static struct {
	__u8 *start;
	__u32 ip_at;
	enum summing summing;
	__u32 nic_sum; /* of all from the IP header on, if COMPLETE */
} frame;

static __u32 sum_of(const __u8 *bytes, __u32 size)
{
	__u32 sum = 0;

	for (__u32 at = 0; at < size; at += 2) {
		__u16 unit = 0;

		memcpy(&unit, bytes + at, size - at > 1 ? 2 : 1);
		sum += unit;
	}
	return sum % MODULUS;
}

static __u32 minus(__u32 a, __u32 b)
{
	return (a % MODULUS + MODULUS - b % MODULUS) % MODULUS;
}

/* ASan reports a direct access to all but the linear part. */
static void guard(const struct __sk_buff *skb)
{
	__asan_poison_memory_region(buffer, sizeof(buffer));
	__asan_unpoison_memory_region(frame.start, skb->data_end - skb->data);
}

static void unguard(void)
{
	__asan_unpoison_memory_region(buffer, sizeof(buffer));
}

static bool lies_within(const struct __sk_buff *skb, __u32 at, __u32 size)
{
	return (__u64)at + size <= skb->len;
}

long bpf_skb_pull_data(struct __sk_buff *skb, __u32 size)
{
	if (size > skb->len)
		return -1;
	if (skb->data_end < skb->data + size)
		skb->data_end = skb->data + size;
	guard(skb);
	return 0;
}

long bpf_skb_load_bytes(struct __sk_buff *skb, __u32 at, void *to, __u32 size)
{
	assert(size);
	memset(to, 0, size);
	if (!lies_within(skb, at, size))
		return -1;
	unguard();
	memcpy(to, frame.start + at, size);
	guard(skb);
	return 0;
}

long bpf_skb_load_bytes_relative(struct __sk_buff *skb, __u32 at, void *to, __u32 size, __u32 header)
{
	assert(header == BPF_HDR_START_NET);
	return bpf_skb_load_bytes(skb, frame.ip_at + at, to, size);
}

long bpf_skb_store_bytes(struct __sk_buff *skb, __u32 at, const void *from, __u32 size, __u64 flags)
{
	if (!lies_within(skb, at, size) || bpf_skb_pull_data(skb, at + size))
		return -1;
	if (flags & BPF_F_RECOMPUTE_CSUM)
		frame.nic_sum = minus(frame.nic_sum + sum_of(from, size), sum_of(frame.start + at, size));
	memcpy(frame.start + at, from, size);
	return 0;
}

long bpf_skb_change_tail(struct __sk_buff *skb, __u32 size, __u64 flags)
{
	assert(!flags && size <= skb->len);
	skb->len = size;
	skb->data_end = skb->data + size;
	guard(skb);
	return 0;
}

/* Only the outer tag is beside the frame, and no caller reads on after taking it off. */
long bpf_skb_vlan_pop(struct __sk_buff *skb)
{
	skb->vlan_present = false;
	return 0;
}

long bpf_l4_csum_replace(struct __sk_buff *skb, __u32 at, __u64 from, __u64 to, __u64 flags)
{
	bool is_pseudo = flags & BPF_F_PSEUDO_HDR, spares_zero = flags & BPF_F_MARK_MANGLED_0;
	__u32 added = minus(to, from);
	__u16 checksum;

	assert(flags & BPF_F_HDR_FIELD_MASK || !from);
	if (at & 1 || LOAD(skb, at, checksum))
		return -1;
	if (spares_zero && !checksum)
		return 0;
	if (frame.summing != PARTIAL)
		checksum = minus(checksum, added);
	else if (is_pseudo)
		checksum = (checksum + added) % MODULUS;
	if (frame.summing == COMPLETE && is_pseudo)
		frame.nic_sum = minus(frame.nic_sum, added);
	if (spares_zero && !checksum)
		checksum = 0xffff;
	return bpf_skb_store_bytes(skb, at, &checksum, sizeof(checksum), 0);
}

long bpf_l3_csum_replace(struct __sk_buff *skb, __u32 at, __u64 from, __u64 to, __u64 flags)
{
	assert(frame.summing != PARTIAL);
	return bpf_l4_csum_replace(skb, at, from, to, flags);
}

__s64 bpf_csum_update(__attribute__((unused)) struct __sk_buff *skb, __u32 sum)
{
	return frame.nic_sum = (frame.nic_sum + sum % MODULUS) % MODULUS;
}

long bpf_redirect(__attribute__((unused)) __u32 ifindex, __attribute__((unused)) __u64 flags)
{
	return TC_ACT_REDIRECT;
}

__u64 bpf_ktime_get_coarse_ns(void)
{
	return NS_PER_SECOND;
}

/* The room for a question is never as it was, since nothing may depend on what it held. */
void *bpf_map_lookup_elem(void *map, __attribute__((unused)) const void *key)
{
	static struct dns_question room;
	static __u8 leftover;

	if (map != &question_room)
		return NULL;
	return memset(&room, leftover += 37, sizeof(room));
}
