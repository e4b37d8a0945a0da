/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The maps. Every one but the working room is pinned under its name. */
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "types.h"

#define MAP(name, kind, key_type, value_type, entries) \
	struct {                                       \
		__uint(type, BPF_MAP_TYPE_##kind);     \
		__type(key, key_type);                 \
		__type(value, value_type);             \
		__uint(max_entries, entries);          \
	} name SEC(".maps")

/* The agent sets the size of the first two. */
MAP(flows, LRU_HASH, struct flow_key, struct flow, 65536);
MAP(transients, LRU_HASH, struct flow_key, struct transient, 65536);
MAP(mappings, LRU_HASH, struct mapping_key, struct mapping, 65536);
MAP(fragments, LRU_HASH, struct fragment_key, struct fragment, 8192);
MAP(datagram_races, LRU_HASH, struct datagram_race_key, struct datagram_race, 8192);
MAP(arrivals, LRU_HASH, struct arrival_key, __u32, 32768);
MAP(bonded, LRU_HASH, struct arrival_key, struct bonded_flow, 32768);
MAP(affinities, LRU_HASH, struct pair_key, struct remembered_link, 65536);
MAP(odds, LRU_HASH, struct pair_key, struct odds, 16384);

MAP(layout, ARRAY, __u32, __u32, 1);
MAP(site, ARRAY, __u32, struct site, 1);
MAP(rules, ARRAY, __u32, struct rulebook, 2);
MAP(pulse, ARRAY, __u32, struct heartbeat, 1);
MAP(learned, ARRAY, __u32, struct learned, 1);
MAP(census, ARRAY, __u32, struct flow_counts, 1);
MAP(tallies, PERCPU_ARRAY, __u32, struct counters, 1);

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__type(key, struct prefix);
	__type(value, struct owner);
	__uint(max_entries, 1024);
	__uint(map_flags, BPF_F_NO_PREALLOC);
} owners SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__type(key, struct match_key);
	__type(value, struct rule_set);
	__uint(max_entries, 1 << 17); /* two books in which every rule has the worst port range */
	__uint(map_flags, BPF_F_NO_PREALLOC);
} matches SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__type(key, __u32);
	__type(value, struct cached_flow);
	__uint(max_entries, 64); /* the agent sets it */
	__uint(map_flags, BPF_F_MMAPABLE); /* which aligns the entries to cache lines */
} flow_cache SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
} events SEC(".maps");

/* Room for the largest ICMPv6 error. */
#define MAX_HELD_FRAME 2048

struct held_frame {
	struct event event;
	__u8 bytes[ETH_HLEN + MAX_HELD_FRAME];
};

/* Working room for what is too large for the stack. */
MAP(scratch, PERCPU_ARRAY, __u32, struct held_frame, 1);
MAP(draft, PERCPU_ARRAY, __u32, struct transient, 1);
MAP(candidates, PERCPU_ARRAY, __u32, struct rule_set, 1);

/* The verifier turns this into an address, but still wants the check for NULL. */
static __always_inline void *only_entry(void *map)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(map, &zero);
}

/*
 * An LRU map evicts first what was never looked up, so in a full map a new entry would go within
 * microseconds, ahead of all the old ones. Returns 0 on success.
 *
 * Linux 6.1 takes no key that a global function was handed by pointer, so each builds its own.
 */
static __always_inline int insert(void *map, const void *key, const void *value, __u64 flags)
{
	return bpf_map_update_elem(map, key, value, flags) || !bpf_map_lookup_elem(map, key);
}

#define TALLY(counter)                                         \
	do {                                                   \
		struct counters *counts = only_entry(&tallies); \
		if (counts)                                    \
			counts->counter++;                     \
	} while (0)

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

static __always_inline struct link *link_at(struct site *site, __u32 link)
{
	return &site->links[bounded(link, MAX_LINKS)];
}

static __always_inline struct uplink *uplink_at(struct site *site, __u32 link, __u32 family)
{
	return &link_at(site, link)->uplinks[bounded(family, 2)];
}

static __always_inline struct hop *hop_at(struct learned *learned, __u32 link, __u32 family)
{
	return &learned->hops[bounded(family, 2)][bounded(link, MAX_LINKS)];
}

static __always_inline __u32 usable_links(struct site *site, __u32 family)
{
	return site->usable[bounded(family, 2)];
}

static __always_inline __u32 healthy_links(struct site *site, __u32 family)
{
	return site->healthy[bounded(family, 2)];
}

static __always_inline __u32 outranking(struct site *site, __u32 link, __u32 family)
{
	return site->outranking[bounded(family, 2)][bounded(link, MAX_LINKS)];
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

static __always_inline __u32 now_seconds(void)
{
	return bpf_ktime_get_coarse_ns() / 1000000000;
}

/* The verifier inlines this helper, which makes it the only clock the fast path can afford. */
static __always_inline __u32 now_jiffies(void)
{
	return bpf_jiffies64();
}
