/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Arithmetic and clocks, in forms that the verifier accepts. */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "types.h"

/* Bounds an index where the verifier can see it; clang would drop a mask it knows is idle. */
static __always_inline __u32 bounded(__u64 index, const __u32 count)
{
	asm volatile("" : "+r"(index));
	return index & (count - 1);
}

/* The same for a size of 1 to `most`: Linux 6.1 learns nothing from a comparison with 0. */
static __always_inline __u32 bounded_size(__u32 size, const __u32 most)
{
	return bounded(size - 1, most) + 1;
}

static __always_inline bool contains(__u32 links, __u32 link)
{
	return links >> link & 1;
}

static __always_inline bool is_several(__u32 links)
{
	return links & (links - 1);
}

/* BPF has no instruction for it. This has no branches, which the verifier would have to follow. */
static __always_inline __u32 count_bits(__u64 bits)
{
	bits -= bits >> 1 & 0x5555555555555555;
	bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
	return ((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

static __always_inline __u32 lowest_bit(__u64 bits)
{
	return count_bits(~bits & (bits - 1));
}

/* `wanted` if it is among `links`, or else the lowest of them. */
static __always_inline __u32 one_of(__u32 links, __u32 wanted)
{
	return contains(links, wanted) ? wanted : lowest_bit(links) % MAX_LINKS;
}

/* All ones if it is negative. clang would turn the plain shift back into a branch. */
static __always_inline __s64 sign_of(__s64 number)
{
	__s64 sign = number >> 63;

	asm volatile("" : "+r"(sign));
	return sign;
}

static __always_inline __u64 mix(__u64 bits)
{
	return (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
}

#define US_PER_MS 1000
#define US_PER_SECOND 1000000
#define NS_PER_SECOND 1000000000

static __always_inline __u32 now_seconds(void)
{
	return bpf_ktime_get_coarse_ns() / NS_PER_SECOND;
}

/* Signed, because another CPU may have stored a later second than `now`. */
static __always_inline bool is_within(__u32 seconds, __u32 then, __u32 now)
{
	return (__s32)(now - then) <= (__s32)seconds;
}

static __always_inline __u32 now_us(void)
{
	return bpf_ktime_get_ns() / 1000;
}

/* The verifier inlines this helper, which makes it the only clock the fast path can afford. */
static __always_inline __u32 now_jiffies(void)
{
	return bpf_jiffies64();
}

/* Stores only a change, so that the CPUs share the cache line in peace. */
static __always_inline void stamp(__u32 *when, __u32 now)
{
	if (*when != now)
		*when = now;
}
