/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Which links a source address may use as it is. */
#pragma once

#include "packet/packet.h"

static __always_inline struct owner owner_of(const struct address *address)
{
	struct prefix prefix = { .length = 8 * sizeof(*address) };
	struct owner *owner;

	__builtin_memcpy(prefix.octets, address, sizeof(*address));
	owner = bpf_map_lookup_elem(&owners, &prefix);
	return owner ? *owner : (struct owner){};
}

__noinline int look_up_owner(struct packet *p)
{
	if (p) {
		p->owner = owner_of(&p->address[SOURCE]);
		p->has_owner = true;
	}
	return 0;
}

/* Sets the packet's `owner`, before its source is translated. */
static __always_inline void find_owner(struct packet *p)
{
	if (!p->has_owner)
		look_up_owner(p);
}

static __always_inline struct arrival_key arrival_of(const struct packet *p, const enum end local)
{
	return (struct arrival_key){
		.local_address = p->address[local],
		.remote_address = p->address[!local],
		.local_port = p->port[local],
		.remote_port = p->port[!local],
		.protocol = p->protocol,
	};
}

/* Whether an answer from an address with these owners has only one link to go by. */
static __always_inline bool names_its_link(__u32 owning_links)
{
	return owning_links && !is_several(owning_links);
}

static __always_inline bool needs_arrival(const struct packet *p)
{
	struct owner owner = owner_of(&p->address[DESTINATION]);

	return !names_its_link(owner.links) ||
	       (!owner.is_link_address && (p->kind == KIND_UDP || p->kind == KIND_PORTLESS));
}

/*
 * The LAN may have public addresses that nobody told us of, and two modems may have handed out the
 * same address. The link that delivers a packet to such an address will carry the answer. A datagram
 * into a link's prefix is noted too, as nothing else tells its answer from a new flow.
 */
static __noinline void remember_arrival(const struct packet *p)
{
	struct arrival_key key = arrival_of(p, DESTINATION);
	__u32 link = p->link, *known = bpf_map_lookup_elem(&arrivals, &key);

	if (known ? *known != link : needs_arrival(p))
		insert(&arrivals, &key, &link, BPF_ANY);
}

/* Returns the links on which the packet's connection came in. */
static __noinline __u32 arrived_on(const struct packet *p, enum end local)
{
	struct arrival_key key = local == SOURCE ? arrival_of(p, SOURCE) : arrival_of(p, DESTINATION);
	__u32 *link = bpf_map_lookup_elem(&arrivals, &key);

	return link ? 1 << bounded(*link, MAX_LINKS) : 0;
}

/* A UDP server on the router's wildcard address answers from the source of our routes. */
static __noinline void remember_caller(const struct packet *p)
{
	struct arrival_key key = arrival_of(p, DESTINATION);
	__u32 link = p->link, *known;

	key.local_address = router_source(p->family);
	known = bpf_map_lookup_elem(&arrivals, &key);
	if (!known || *known != link)
		insert(&arrivals, &key, &link, BPF_ANY);
}

static __always_inline bool is_routers_own(const struct packet *p)
{
	return is_router_source(&p->address[SOURCE]);
}

/* Returns the link by which such a server, or one in a link's prefix, was called, as a set. */
static __always_inline __u32 called_on(const struct packet *p)
{
	return is_routers_own(p) || p->owner.links ? arrived_on(p, SOURCE) : 0;
}
