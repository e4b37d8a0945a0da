/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The tables that `flows` is replacing, in an upgrade or a resize. At other times they are empty. */
#pragma once

#include "base/maps.h"

/* 0 when nothing is being replaced, and the verifier then removes all code that depends on it. */
const volatile __u32 previous_layout = 0;

#define PROMOTED_V1 5 /* a state: the flow is in `flows`, and this entry only has its race */

struct flow_v1 {
	__u64 words[9];
};

struct transient_v1 {
	struct flow_v1 flow;
	__u64 started_ns;
	__u64 first_refusal_ns;
	__u32 winner;
	__u32 answered;
	__u32 refused;
	link_set entrants;
	link_set owners;
	__u8 retransmitted;
	link_set picked;
};

LRU_MAP(flows_v1, struct flow_key, struct flow_v1);
LRU_MAP(transients_v1, struct flow_key, struct transient_v1);
LRU_MAP(flows_v2, struct flow_key, struct flow);
MAP(ports_v2, HASH, struct arrival_key, __u32, 1);

static __always_inline bool is_in_previous(const struct flow_key *key)
{
	return previous_layout && (bpf_map_lookup_elem(&flows_v1, key) ||
				   bpf_map_lookup_elem(&transients_v1, key) ||
				   bpf_map_lookup_elem(&flows_v2, key));
}

/* Or a flow that has ended would be taken over once more. */
static __always_inline void delete_from_previous(const struct flow_key *key)
{
	if (!previous_layout)
		return;
	bpf_map_delete_elem(&flows_v1, key);
	bpf_map_delete_elem(&transients_v1, key);
	bpf_map_delete_elem(&flows_v2, key);
}

/*
 * While the programs are being swapped, an old one may elect another link at the same moment. So a
 * SYN-ACK has to win in that program's table first. Returns whether it has, or need not.
 */
__noinline int elect_in_previous(const struct flow_key *racing, __u32 link)
{
	struct transient_v1 *v1;
	__u32 winner = NO_WINNER;
	struct flow_key key;
	struct flow *v2;

	if (!previous_layout || !racing)
		return true;
	key = *racing;
	if ((v1 = bpf_map_lookup_elem(&transients_v1, &key)))
		winner = __sync_val_compare_and_swap(&v1->winner, NO_WINNER, link);
	else if ((v2 = bpf_map_lookup_elem(&flows_v2, &key)))
		winner = __sync_val_compare_and_swap(&v2->race.winner, NO_WINNER, link);
	return winner == NO_WINNER || winner == link;
}

/* The old programs may yet have to send the flow's packets. */
__noinline int show_winner_to_previous(const struct flow_key *won, const struct flow *flow)
{
	struct flow_key key;
	struct flow_v1 *old;

	if (!previous_layout || !won || !flow)
		return 0;
	key = *won;
	old = bpf_map_lookup_elem(&transients_v1, &key) ?: bpf_map_lookup_elem(&flows_v2, &key);
	if (old)
		*old = *(const struct flow_v1 *)flow;
	return 0;
}
