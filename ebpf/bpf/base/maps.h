/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The maps. Every one but the working room is pinned under its name. */
#pragma once

#include <linux/if_ether.h>

#include "base/bits.h"

#define MAP(name, kind, key_type, value_type, entries) \
	struct {                                       \
		__uint(type, BPF_MAP_TYPE_##kind);     \
		__type(key, key_type);                 \
		__type(value, value_type);             \
		__uint(max_entries, entries);          \
	} name SEC(".maps")

/* The agent sets the sizes of the maps up to `odds`, that of `matches`, and these two to match. */
const volatile __u32 cache_slots = 4;
const volatile __u32 queue_slots = 256; /* a power of two */

#define LRU_MAP(name, key_type, value_type) MAP(name, LRU_HASH, key_type, value_type, 1)

LRU_MAP(flows, struct flow_key, struct flow);
LRU_MAP(hosts, struct address, struct host);
MAP(transients, ARRAY, __u32, struct transient, 256);

/* Leads from the LAN's side to a port that had to change. No LRU, which could lose half a flow. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__type(key, struct arrival_key);
	__type(value, __u32); /* the port, and above it the key's alias */
	__uint(max_entries, 65536);
	__uint(map_flags, BPF_F_NO_PREALLOC);
} ports SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__type(key, __u32);
	__type(value, struct cached_flow);
	__uint(max_entries, 4);
	__uint(map_flags, BPF_F_MMAPABLE); /* which aligns the entries to cache lines */
} flow_cache SEC(".maps");

LRU_MAP(mappings, struct mapping_key, struct mapping);
LRU_MAP(fragments, struct fragment_key, struct fragment);
LRU_MAP(datagram_races, struct datagram_race_key, struct race);
LRU_MAP(arrivals, struct arrival_key, __u32);
LRU_MAP(forwards, struct arrival_key, __u32);
LRU_MAP(callers, struct arrival_key, __u32);
LRU_MAP(bonded, struct arrival_key, struct bonded_flow);
LRU_MAP(affinities, struct pair_key, struct remembered_link);
LRU_MAP(usage, struct usage_key, struct usage);
LRU_MAP(odds, struct pair_key, struct odds);

MAP(resolvers, LRU_HASH, struct address, struct resolver, 4096);
MAP(calls, LRU_HASH, struct pair_key, struct call, 16384);
MAP(delays, LRU_HASH, struct address, struct delays, 8192);
MAP(plans, LRU_HASH, struct address, struct plan, 4096);

/* How many entries of `ports` have each hash. Most lookups there would miss, and this spares them. */
#define PORT_FILTER_BITS 14
MAP(port_filter, ARRAY, __u32, __u64, 1 << PORT_FILTER_BITS);

MAP(layout, ARRAY, __u32, __u32, 1);
MAP(site, ARRAY, __u32, struct site, 1);
MAP(rules, ARRAY, __u32, struct rulebook, 2);
MAP(rule_labels, ARRAY, __u32, struct rule_labels, 2);
MAP(labels, ARRAY, __u32, struct label, MAX_RULE_LABELS);
MAP(hits, PERCPU_ARRAY, __u32, __u64, MAX_RULE_LABELS);
MAP(aliases, ARRAY, __u32, struct alias, MAX_ALIASES);
MAP(alias_tags, HASH, struct address, __u16, 2 * MAX_ALIASES);
MAP(pools, ARRAY, __u32, struct pool, 2 * MAX_LINKS);
MAP(pulse, ARRAY, __u32, struct heartbeat, 1);
MAP(learned, ARRAY, __u32, struct learned, 1);
MAP(activity, ARRAY, __u32, struct activity, 1);
MAP(grades, ARRAY, __u32, struct grades, 1);
MAP(forecast, ARRAY, __u32, struct forecast, 1);
MAP(census, ARRAY, __u32, struct census, 1);
MAP(per_cpu, PERCPU_ARRAY, __u32, struct cpu_state, 1);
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
	__uint(max_entries, 1 << 18);
	__uint(map_flags, BPF_F_NO_PREALLOC);
} matches SEC(".maps");

#define EVENT_BYTES (1 << 20)

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, EVENT_BYTES);
} events SEC(".maps");

/* A second's worth at 20,000 flows a second. */
#define RECORD_BYTES (1 << 22)

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, RECORD_BYTES);
} records SEC(".maps");

MAP(records_lost, ARRAY, __u32, __u64, 1);

/* Room for the largest ICMPv6 error. */
#define MAX_HELD_FRAME 2048

struct held_frame {
	struct event event;
	__u8 bytes[ETH_HLEN + MAX_HELD_FRAME];
};

/* Working room for what is too large for the stack. */
MAP(scratch, PERCPU_ARRAY, __u32, struct held_frame, 1);
/* Before Linux 6.3 a packet can interrupt a program that the agent calls, so that has a second draft. */
enum caller { FOR_PACKET, FOR_AGENT };
MAP(draft, PERCPU_ARRAY, __u32, struct flow, 2);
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

static __always_inline __u32 failing_at(struct site *site, enum service service, __u32 family)
{
	return site->distrust.failing[bounded(family, 2)][bounded(service, SERVICES)];
}

/* A link that fails at something is still better than none. */
static __always_inline __u32 healthy_but(struct site *site, __u32 failing, __u32 family)
{
	return healthy_links(site, family) & ~failing ?: healthy_links(site, family);
}

static __always_inline struct uplink_activity *activity_at(struct activity *all, __u32 link, __u32 family)
{
	return &all->uplinks[bounded(family, 2)][bounded(link, MAX_LINKS)];
}

static __always_inline __u32 outranking(struct site *site, __u32 link, __u32 family)
{
	return site->outranking[bounded(family, 2)][bounded(link, MAX_LINKS)];
}

static __always_inline struct port *lan_at(struct site *site, __u32 lan)
{
	return &site->lans[bounded(lan, MAX_LANS)];
}

#define NO_LINK_INDEX MAX_LINKS

/* Inlined and unrolled, to spare the TC fast path a call. */
static __always_inline __u32 link_index(const struct site *site, __u32 ifindex)
{
#pragma unroll
	for (int link = 0; link < MAX_LINKS; link++)
		if (site->links[link].port.ifindex == ifindex)
			return link;
	return NO_LINK_INDEX;
}

/* Returns NO_LAN for any other interface. */
__noinline int lan_index(__u32 ifindex)
{
	struct site *config = only_entry(&site);

	for (int lan = 0; config && lan < MAX_LANS; lan++)
		if (config->lans[lan].ifindex == ifindex)
			return lan;
	return NO_LAN;
}

/* The agent beats four times a second. */
#define AGENT_GONE_NS 900000000

static __always_inline bool agent_is_present_at(__u64 now_ns)
{
	struct heartbeat *beat = only_entry(&pulse);

	return beat && beat->heartbeat_ns && (__s64)(now_ns - beat->heartbeat_ns) < AGENT_GONE_NS;
}
