/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Which address a flow has on its link. It keeps the one that it began with, while the link does. */
#pragma once

#include "packet/packet.h"
#include "table/aliases.h"

/* Where a flow's address is to be found. */
enum whence {
	CURRENT_ADDRESS,
	OWN_ADDRESS,
	ALIAS_ADDRESS,
	FORMER_ADDRESS = MAX_SOURCES, /* plus its place in `sources` */
};

/* Takes an epoch, or a FORMER_ADDRESS. */
static __always_inline const struct source *source_at(struct site *site, __u32 link, __u32 family, __u32 place)
{
	return &site->sources[bounded(family, 2)][bounded(link, MAX_LINKS)][bounded(place, MAX_SOURCES)];
}

static __always_inline bool is_current(struct site *site, const struct flow *flow, __u32 family)
{
	return flow->link_epoch == uplink_at(site, flow->link, family)->epoch;
}

/* The link has lost the flow's address or has been given up, or is no longer one of ours. */
static __always_inline bool is_stranded(struct site *site, const struct flow *flow, __u32 family)
{
	const struct source *source;

	if (flow->alias && !live_alias(flow->alias))
		return true;
	if (is_current(site, flow, family))
		return false;
	source = source_at(site, flow->link, family, flow->link_epoch);
	return source->epoch != flow->link_epoch ||
	       source->serves < (flow->keeps_address || flow->alias ? UNTRANSLATED_FLOWS : ALL_FLOWS);
}

/* These two are for a flow that is not stranded. */
static __always_inline __u32 whence_of(struct site *site, const struct flow *flow, __u32 family)
{
	if (flow->keeps_address)
		return OWN_ADDRESS;
	if (flow->alias)
		return ALIAS_ADDRESS;
	return is_current(site, flow, family) ? CURRENT_ADDRESS : FORMER_ADDRESS + flow->link_epoch % MAX_SOURCES;
}

static __always_inline const struct address *wan_address(struct site *site, const struct flow *flow,
							 __u32 family)
{
	const struct alias *alias = live_alias(flow->alias);

	if (flow->keeps_address)
		return &flow->lan_address;
	if (alias)
		return &alias->address;
	return is_current(site, flow, family) ? &uplink_at(site, flow->link, family)->address :
						&source_at(site, flow->link, family, flow->link_epoch)->address;
}

/* Whether any flow may be translated to the address on this link. */
__noinline int is_source_of(const struct address *address, __u32 link, __u32 family)
{
	struct site *config = only_entry(&site);

	if (!address || !config)
		return false;
	if (same_address(address, &uplink_at(config, link, family)->address) ||
	    (contains(aliased_links(config, family), link) && alias_at(address)))
		return true;
	for (__u32 place = 0; place < MAX_SOURCES; place++) {
		const struct source *source = source_at(config, link, family, place);

		if (source->serves == ALL_FLOWS && same_address(address, &source->address))
			return true;
	}
	return false;
}
