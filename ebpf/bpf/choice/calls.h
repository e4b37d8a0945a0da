/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Under soft affinity a race may move a pair of hosts, but must not split what belongs to its live UDP
 * flow: a call's media and its registration, or QUIC and the TCP on the same port.
 */
#pragma once

#include "choice/affinity.h"

/* QUIC's usual idle timeout. */
#define TCP_FOLLOWS_SECONDS 30

static __always_inline struct call *find_call(const struct address *source, const struct address *destination)
{
	struct pair_key pair = { *source, *destination };

	return bpf_map_lookup_elem(&calls, &pair);
}

/* The link that a new flow to `remote_port` has to share, as a set. */
static __always_inline __u32 link_of_call(struct site *site, const struct call *call, const struct packet *p,
					  __u16 remote_port)
{
	bool is_tcp = p->protocol == IPPROTO_TCP;

	if (!call || (is_tcp && call->remote_port != remote_port) ||
	    !is_within(is_tcp ? TCP_FOLLOWS_SECONDS : site->timeouts.udp, call->last_seen, p->now))
		return 0;
	return 1 << bounded(call->link, MAX_LINKS) & ~site->demoted;
}

/* For an outbound packet. */
__noinline int recall_call(const struct packet *p)
{
	struct site *config = only_entry(&site);

	if (!p || !config)
		return 0;
	return link_of_call(config, find_call(&p->address[SOURCE], &p->address[DESTINATION]), p, p->port[DESTINATION]);
}

/* The pair's earlier flow keeps the say, while it lives and its link is among those that `can_stay`. */
__noinline int keep_call(const struct packet *p, const struct flow *flow, __u32 can_stay)
{
	struct site *config = only_entry(&site);
	struct remembered_link *remembered;
	struct call *call, fresh;
	struct pair_key pair;

	if (!p || !flow || !config)
		return 0;
	pair = (struct pair_key){ flow->lan_address, p->key.remote_address };
	fresh = (struct call){ p->now, p->key.remote_port, flow->link, 0 };
	call = bpf_map_lookup_elem(&calls, &pair);
	if (!call)
		insert(&calls, &pair, &fresh, BPF_ANY);
	else if (call->link == flow->link || !(link_of_call(config, call, p, 0) & can_stay))
		*call = fresh;
	remembered = bpf_map_lookup_elem(&affinities, &pair);
	if (remembered && !remembered->has_call)
		remembered->has_call = true;
	return 0;
}
