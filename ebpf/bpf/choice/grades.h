/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Chooses for a flow that cannot be raced, by what the agent's races and probes have measured. */
#pragma once

#include "packet/packet.h"

#define DELAYS_FRESH_SECONDS 600

/* Links are about equal within the larger of these. */
#define EQUAL_WITHIN_US (10 * US_PER_MS)
#define EQUAL_WITHIN_PARTS 4

static __always_inline const struct delays *fresh_delays(const struct address *key, __u32 now)
{
	const struct delays *known = bpf_map_lookup_elem(&delays, key);

	return known && is_within(DELAYS_FRESH_SECONDS, known->measured_at, now) ? known : NULL;
}

/* To the packet's destination, or else to its /24 or /48. */
static __always_inline const struct delays *delays_for(const struct packet *p)
{
	struct address key = p->address[DESTINATION];
	const struct delays *known = fresh_delays(&key, p->now);

	if (known)
		return known;
	if (p->family == IPV6)
		__builtin_memset(key.octets + 6, 0, 10);
	key.octets[15] = 0;
	return fresh_delays(&key, p->now);
}

/* The best of `links`, and those that are about as good. */
__noinline int best_graded(const struct packet *p, __u32 links)
{
	const struct grades *all = only_entry(&grades);
	__u32 costs[MAX_LINKS], measured, best = 0, margin;
	const struct delays *known;
	__s64 least = ~0u;

	if (!p || !all || !is_several(links) || !(measured = links & all->measured[bounded(p->family, 2)]))
		return links;
	known = delays_for(p);
	/* Without branches, of which the verifier would follow every combination. */
#pragma nounroll
	for (__u32 link = 0; link < MAX_LINKS; link++) {
		const struct grade *grade = &all->uplinks[bounded(p->family, 2)][link];
		__s64 excess;

		costs[link] = ((known ? known->us[link] : grade->delay_us) + grade->penalty_us) |
			      (bounded(measured >> link, 2) - 1);
		excess = costs[link] - least;
		least += excess & sign_of(excess);
	}
	margin = least / EQUAL_WITHIN_PARTS > EQUAL_WITHIN_US ? (__u64)least / EQUAL_WITHIN_PARTS : EQUAL_WITHIN_US;
#pragma nounroll
	for (__u32 link = 0; link < MAX_LINKS; link++)
		best |= 1 << link & ~sign_of(least + margin - costs[link]);
	return best & measured;
}

static __always_inline __u32 poor_links(__u32 family)
{
	const struct grades *all = only_entry(&grades);

	return all ? all->poor[bounded(family, 2)] : 0;
}

/* Until a client's third SYN. */
#define UNTIMED_PATIENCE_US (1900 * US_PER_MS)

/* How long the slowest of `links` may take to answer. One that a rule names gets the benefit of any doubt. */
__noinline int patience_us(__u32 links, __u32 family, __u32 are_named)
{
	const struct grades *all = only_entry(&grades);
	__s64 most = 0;

	if (!all)
		return 0;
	if (are_named && links & all->untimed[bounded(family, 2)])
		return UNTIMED_PATIENCE_US;
#pragma nounroll
	for (__u32 link = 0; link < MAX_LINKS; link++) {
		__s64 excess = all->uplinks[bounded(family, 2)][link].patience_us * bounded(links >> link, 2) - most;

		most += excess & ~sign_of(excess);
	}
	return most;
}
