/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * An ISP's resolver completes anyone's handshake, and turns a stranger away only then. So a race of SYNs
 * cannot find its link, and DNS over TCP or TLS goes by what the server has done before.
 */
#pragma once

#include "packet/packet.h"

#define DNS_OVER_TLS_PORT 853

/* For so long, a link that has not been asked is left out too. A truncated answer needs that. */
#define ANSWER_FRESH_SECONDS 60

static __always_inline bool is_dns_stream(const struct packet *p, const enum end server)
{
	return p->kind == KIND_TCP && (p->port[server] == DNS_PORT || p->port[server] == DNS_OVER_TLS_PORT);
}

/* These two are for an outbound packet. */
static __always_inline __u32 links_to_resolver(const struct packet *p)
{
	struct address server = p->address[DESTINATION];
	struct resolver *known = bpf_map_lookup_elem(&resolvers, &server);

	if (!known)
		return ALL_LINKS;
	if (known->served && is_within(ANSWER_FRESH_SECONDS, known->last_seen, p->now))
		return known->served;
	return known->served | ~known->tried;
}

/* The links on which it has been asked, and has not served us. */
static __always_inline __u32 strangers_to_resolver(const struct packet *p)
{
	struct address server = p->address[DESTINATION];
	struct resolver *known = bpf_map_lookup_elem(&resolvers, &server);

	return known ? known->tried & ~known->served : 0;
}

/* The rest are for inbound packets. Two CPUs may undo each other's news, which the next answer repeats. */
static __always_inline struct resolver *find_or_add_resolver(const struct packet *p)
{
	struct address server = p->address[SOURCE];
	struct resolver *known = bpf_map_lookup_elem(&resolvers, &server), unknown = {};

	if (known)
		return known;
	bpf_map_update_elem(&resolvers, &server, &unknown, BPF_NOEXIST);
	return bpf_map_lookup_elem(&resolvers, &server);
}

/*
 * For an answer over UDP to a query that went on the links `asked`. Of those, `served` have had a real
 * answer and `refused` a refusal. If none was served, the fault may lie with the question.
 */
__noinline int note_resolver_answer(const struct packet *p, __u32 asked, __u32 served, __u32 refused)
{
	struct resolver *known = p && served ? find_or_add_resolver(p) : NULL;
	struct resolver news;

	if (!known)
		return 0;
	news = (struct resolver){
		.last_seen = p->now,
		.served = (known->served & ~refused) | served,
		.tried = known->tried | asked,
	};
	/* A busy resolver's entry is read by every CPU, and seldom changes. */
	if (known->last_seen != news.last_seen || known->served != news.served || known->tried != news.tried)
		*known = news;
	return 0;
}

/* The server has refused a query, or closed without a word. Once it has on every link, they take turns anew. */
__noinline int note_resolver_hang_up(const struct packet *p)
{
	struct resolver *known = p ? find_or_add_resolver(p) : NULL;
	struct site *config = only_entry(&site);
	__u32 link;

	if (!known || !config)
		return 0;
	link = 1 << bounded(p->link, MAX_LINKS);
	known->tried |= link;
	if (!(healthy_links(config, p->family) & (known->served | ~known->tried)))
		known->tried = link;
	return 0;
}
