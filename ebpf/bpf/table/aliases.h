/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* A link's further public addresses: those of its pool, and those that rules give to hosts. */
#pragma once

#include "base/maps.h"
#include "packet/address.h"

static __always_inline __u32 aliased_links(const struct site *site, __u32 family)
{
	return site->aliased[bounded(family, 2)];
}

static __always_inline __u32 alias_id(__u32 tag)
{
	return tag % MAX_ALIASES;
}

/* NULL for no alias, and for one that has been removed. */
static __always_inline const struct alias *live_alias(__u32 tag)
{
	__u32 id = alias_id(tag);
	const struct alias *alias = tag ? bpf_map_lookup_elem(&aliases, &id) : NULL;

	return alias && alias->tag == tag && alias->is_in_use ? alias : NULL;
}

/* These two return a tag, or 0 for none. */
__noinline int alias_at(const struct address *address)
{
	struct address key;
	__u16 *tag;

	if (!address)
		return 0;
	key = *address;
	tag = bpf_map_lookup_elem(&alias_tags, &key);
	return tag ? *tag : 0;
}

__noinline int alias_for(const struct address *host, __u32 label, __u32 link)
{
	const struct label *fixed;
	const struct pool *pool;
	__u32 family, index, share;

	if (!host)
		return 0;
	family = family_of_address(host);
	index = label;
	fixed = bpf_map_lookup_elem(&labels, &index);
	link = bounded(link, MAX_LINKS);
	if (fixed && fixed->aliases[bounded(family, 2)][link])
		return fixed->aliases[bounded(family, 2)][link];
	index = family * MAX_LINKS + link;
	pool = is_router_source(host) ? NULL : bpf_map_lookup_elem(&pools, &index);
	/* A sum, so that neighbours get neighbouring shares, and so different addresses. */
	share = bpf_ntohl(words(host)[0]) + bpf_ntohl(words(host)[1]) + bpf_ntohl(words(host)[2]) +
		bpf_ntohl(words(host)[3]);
	return pool ? pool->tags[bounded(share + (share >> 16) * 257, POOL_SHARES)] : 0;
}

/* What a new flow of the host is translated to on the link. */
static __always_inline const struct address *address_on(struct site *site, const struct address *host,
							__u32 label, __u32 link, __u32 family)
{
	const struct alias *alias =
		contains(aliased_links(site, family), link) ? live_alias(alias_for(host, label, link)) : NULL;

	return alias ? &alias->address : &uplink_at(site, link, family)->address;
}
