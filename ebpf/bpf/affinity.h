/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Remembers the link that a host, or a pair of hosts, last used. */
#pragma once

#include "flow_table.h"

static __always_inline struct pair_key pair_for(const struct address *source,
						const struct address *destination,
						enum affinity affinity)
{
	struct pair_key pair = { .source = *source };

	if (affinity != BY_CLIENT)
		pair.destination = *destination;
	return pair;
}

static __always_inline __u32 link_if_fresh(struct site *site, const struct remembered_link *remembered)
{
	if (!remembered || seconds_since(&remembered->last_seen) > (__s64)site->timeouts.affinity)
		return 0;
	return 1 << bounded(remembered->link, MAX_LINKS) & ~site->demoted;
}

/* Returns the remembered link, as a set. */
static __noinline __u32 recall_link(struct site *site, const struct address *source,
				    const struct address *destination, enum affinity affinity)
{
	struct pair_key pair = pair_for(source, destination, affinity);

	return affinity == BY_FLOW ? 0 : link_if_fresh(site, bpf_map_lookup_elem(&affinities, &pair));
}

/* For a flow that has just been given its link. */
static __noinline void remember_link(struct site *site, const struct flow *flow,
				     const struct address *destination, __u32 family)
{
	struct pair_key pair = pair_for(&flow->lan_address, destination, flow->affinity);
	struct remembered_link fresh = { now_seconds(), flow->link, flow->affinity, {} }, *remembered;
	__u32 old;

	if (flow->affinity == BY_FLOW)
		return;
	remembered = bpf_map_lookup_elem(&affinities, &pair);
	if (!remembered) {
		insert(&affinities, &pair, &fresh, BPF_ANY);
		return;
	}
	old = link_if_fresh(site, remembered) & healthy_links(site, family) &
	      ~site->shunned[bounded(family, 2)];
	if (old && flow->affinity == SOFT && remembered->affinity == BY_PAIR)
		return;
	/* One flow's rule, or one destination's trouble, must not move the host's other flows. */
	if (old && remembered->link != flow->link && !outranking(site, remembered->link, family) &&
	    (flow->affinity == BY_CLIENT || !(old & flow->choices)))
		return;
	*remembered = fresh;
}
