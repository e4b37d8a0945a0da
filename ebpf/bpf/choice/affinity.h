/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Remembers the link that a host, or a pair of hosts, last used. */
#pragma once

#include "packet/packet.h"

static __always_inline struct pair_key pair_for(const struct address *source,
						const struct address *destination,
						enum affinity affinity)
{
	struct pair_key pair = { .source = *source };

	if (affinity != BY_CLIENT)
		pair.destination = *destination;
	return pair;
}

static __always_inline struct remembered_link *find_remembered(const struct address *source,
							       const struct address *destination,
							       enum affinity affinity)
{
	struct pair_key pair = pair_for(source, destination, affinity);

	return affinity == BY_FLOW ? NULL : bpf_map_lookup_elem(&affinities, &pair);
}

/* As a set. */
static __always_inline __u32 link_if_fresh(struct site *site, const struct remembered_link *remembered,
					   __u32 now)
{
	if (!remembered || !is_within(site->timeouts.affinity, remembered->last_seen, now))
		return 0;
	return 1 << bounded(remembered->link, MAX_LINKS) & ~site->demoted;
}

/* Returns the link that is remembered for an outbound packet, as a set. */
__noinline int recall_link(const struct packet *p, enum affinity affinity)
{
	struct site *config = only_entry(&site);

	if (!p || !config)
		return 0;
	return link_if_fresh(config, find_remembered(&p->address[SOURCE], &p->address[DESTINATION], affinity),
			     p->now);
}

/* A race has just compared the links for this very pair. */
#define JUST_RACED_SECONDS 60

/* The same under soft affinity, but only if the pair's latest flow is that young. */
__noinline int recall_recent_link(const struct packet *p)
{
	const struct remembered_link *remembered =
		p ? find_remembered(&p->address[SOURCE], &p->address[DESTINATION], SOFT) : NULL;

	if (!remembered || !is_within(JUST_RACED_SECONDS, remembered->last_seen, p->now))
		return 0;
	return 1 << bounded(remembered->link, MAX_LINKS);
}

static __always_inline struct remembered_link *remembered_for(const struct packet *p,
							      const struct flow *flow)
{
	return find_remembered(&flow->lan_address, &p->key.remote_address, flow->affinity);
}

/* For a flow that has just been given its link. `remembered` is remembered_for()'s. */
static __always_inline void update_affinity(struct site *site, const struct packet *p,
					    const struct flow *flow, struct remembered_link *remembered)
{
	struct remembered_link fresh = { p->now, flow->link, flow->affinity, remembered && remembered->has_call, 0 };
	struct pair_key pair;
	__u32 old;

	if (flow->affinity == BY_FLOW)
		return;
	if (!remembered) {
		pair = pair_for(&flow->lan_address, &p->key.remote_address, flow->affinity);
		insert(&affinities, &pair, &fresh, BPF_ANY);
		return;
	}
	old = link_if_fresh(site, remembered, p->now) & healthy_links(site, p->family) &
	      ~site->shunned[bounded(p->family, 2)];
	if (old & site->distrust.doubted || (old && flow->affinity == SOFT && remembered->affinity == BY_PAIR))
		return;
	/* One flow's rule, or one destination's trouble, must not move the host's other flows. */
	if (old && remembered->link != flow->link && !outranking(site, remembered->link, p->family) &&
	    (flow->affinity == BY_CLIENT || !(old & flow->choices)))
		return;
	*remembered = fresh;
}

__noinline int remember_link(const struct packet *p, const struct flow *flow)
{
	struct site *config = only_entry(&site);

	if (p && flow && config)
		update_affinity(config, p, flow, remembered_for(p, flow));
	return 0;
}
