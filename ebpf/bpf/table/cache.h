/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The fast path's cache: for each direction of a busy flow, one cache line with its action. Finding
 * that costs no helper call and one cache miss, where `flows` costs at least two of each.
 *
 * A slot holds no key and takes no lock to read. Its seal is a secret hash of the flow plus the sum of
 * the action's words, so another flow's action, or one that is being written, simply does not match.
 * A flow has two slots to choose from.
 */
#pragma once

#include "packet/packet.h"

#define CACHE_SLOTS (CACHE_SLOT << OUTBOUND | CACHE_SLOT << INBOUND)

#define FREE_SEAL 0
#define BUSY_SEAL 1

/* A slot's `traffic` has the packets above the bytes, and is emptied once either is half full. */
#define ONE_PACKET (1ULL << 40)
#define TRAFFIC_HALF_FULL (1ULL << 63 | ONE_PACKET >> 1)

/* The agent frees an idle flow's slots. One that nobody has freed for an hour is taken, counts and all. */
#define HOP_CHECKS_UNTIL_ABANDONED (4 * 3600)

static __always_inline __u64 hash_words(const __u64 *secrets, __u32 a, __u32 b)
{
	return (secrets[0] + a) * (secrets[1] + b);
}

/*
 * Outbound, the key has the LAN's port. Inbound, it has the flow's alias, and not the link's address, which
 * may change. common/src/cache.rs has the same sum.
 */
static __always_inline __u64 cache_hash(const struct site *site, const struct flow_key *key,
					const struct address *lan_address, enum family family,
					enum direction direction)
{
	const word *remote = words(&key->remote_address), *lan = words(lan_address);
	const __u64 *secrets = site->secrets;
	__u64 hash = hash_words(secrets, key->remote_port | (__u32)key->wan_port << 16,
				key->protocol | direction << 8 | (__u32)key->alias << 16) +
		     hash_words(secrets + 2, remote[2], remote[3]);

	if (direction == OUTBOUND)
		hash += hash_words(secrets + 4, lan[2], lan[3]);
	if (family == IPV6)
		hash += hash_words(secrets + 6, remote[0], remote[1]);
	if (family == IPV6 && direction == OUTBOUND)
		hash += hash_words(secrets + 8, lan[0], lan[1]);
	return hash;
}

static __always_inline struct cached_flow *cache_slot(__u64 hash, __u32 way)
{
	__u32 index = (hash >> 32) * cache_slots >> 32 ^ way;

	return bpf_map_lookup_elem(&flow_cache, &index);
}

/* Returns the sum of its words. */
static __always_inline __u64 copy_action(struct action *to, const struct action *from)
{
	__u64 sum = 0;

#pragma unroll
	for (__u32 i = 0; i < sizeof(*to) / sizeof(pair); i++)
		sum += ((pair *)to)[i] = ((const volatile pair *)from)[i];
	return sum;
}

/* Returns the flow's slot and copies its action, if it has one. */
static __always_inline struct cached_flow *find_cached(__u64 hash, struct action *action)
{
#pragma unroll
	for (__u32 way = 0; way < 2; way++) {
		struct cached_flow *slot = cache_slot(hash, way);

		if (slot && hash + copy_action(action, &slot->action) == slot->seal)
			return slot;
	}
	return NULL;
}

static __always_inline __u64 traffic_of(__u32 length, __u32 headers, __u32 segments)
{
	return segments > 1 ? segments * ONE_PACKET + length + (segments - 1) * headers : ONE_PACKET + length;
}

/* A virtual NIC leaves `gso_segs` at 0. */
static __always_inline __u32 segments_of(const struct __sk_buff *skb, __u32 payload)
{
	__u32 size = skb->gso_size;

	return size ? (payload + size - 1) / size : 1;
}

static __always_inline void add_traffic(struct flow *flow, __u32 direction, __u64 traffic)
{
	__sync_fetch_and_add(&flow->packets[bounded(direction, 2)], traffic / ONE_PACKET);
	__sync_fetch_and_add(&flow->bytes[bounded(direction, 2)], traffic % ONE_PACKET);
}

/* Frees the flow's slots for one direction, and adds what they have counted. */
static __always_inline void free_slots(__u64 hash, struct flow *flow, enum direction direction)
{
	for (__u32 way = 0; way < 2; way++) {
		struct cached_flow *slot = cache_slot(hash, way);
		struct action action;
		__u64 seal = slot ? hash + copy_action(&action, &slot->action) : 0;

		if (!slot || slot->seal != seal ||
		    __sync_val_compare_and_swap(&slot->seal, seal, BUSY_SEAL) != seal)
			continue;
		add_traffic(flow, direction, __sync_lock_test_and_set(&slot->traffic, 0));
		*(volatile __u64 *)&slot->seal = FREE_SEAL;
	}
}

/* Returns those of `resources` that the flow had, and which the caller must now give back. */
static __always_inline __u32 take_from(struct flow *flow, __u32 resources)
{
	return __sync_fetch_and_and(&flow->resources, ~resources) & resources;
}

/* For a flow that has changed in a way that the fast path must see. */
__noinline int uncache(const struct flow_key *key, struct flow *flow)
{
	struct site *config = only_entry(&site);
	struct flow_key hashed;
	__u32 family, cached;

	if (!key || !flow || !config)
		return 0;
	cached = take_from(flow, CACHE_SLOTS);
	if (!cached)
		return 0;
	family = family_of_address(&key->remote_address);
	hashed = *key;
	hashed.alias = flow->alias % MAX_ALIASES;
	if (cached & CACHE_SLOT << INBOUND)
		free_slots(cache_hash(config, &hashed, &flow->lan_address, family, INBOUND), flow, INBOUND);
	hashed.wan_port = flow->lan_port;
	hashed.alias = 0;
	if (cached & CACHE_SLOT << OUTBOUND)
		free_slots(cache_hash(config, &hashed, &flow->lan_address, family, OUTBOUND), flow, OUTBOUND);
	return 0;
}

/* Two busy flows would only keep throwing each other out, so the first one stays. */
static __always_inline bool fill_slot(const struct site *site, __u64 hash, const struct action *action)
{
	for (__u32 way = 0; way < 2; way++) {
		struct cached_flow *slot = cache_slot(hash, way);
		__u64 seal = slot ? slot->seal : BUSY_SEAL;

		if (!slot || seal == BUSY_SEAL)
			continue;
		if (seal != FREE_SEAL && now_jiffies() - slot->action.leased_at <=
						 (__u64)site->hop_check_jiffies * HOP_CHECKS_UNTIL_ABANDONED)
			continue;
		if (__sync_val_compare_and_swap(&slot->seal, seal, BUSY_SEAL) != seal)
			continue;
		if (seal != FREE_SEAL)
			slot->traffic = 0;
		__sync_lock_test_and_set(&slot->seal, hash + copy_action(&slot->action, action));
		return true;
	}
	return false;
}
