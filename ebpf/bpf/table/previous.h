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

/* While the programs are being swapped, the old ones must know who has won the races that they began. */
__noinline int show_winner_to_previous(const struct flow_key *won, const struct flow *flow)
{
	struct transient_v1 *v1;
	struct flow_key key;
	struct flow *v2;

	if (!previous_layout || !won || !flow)
		return 0;
	key = *won;
	v1 = bpf_map_lookup_elem(&transients_v1, &key);
	if (v1) {
		v1->winner = flow->link;
		v1->flow = *(const struct flow_v1 *)flow;
	}
	v2 = bpf_map_lookup_elem(&flows_v2, &key);
	if (v2) {
		v2->race.winner = flow->link;
		*(struct flow_v1 *)v2 = *(const struct flow_v1 *)flow;
	}
	return 0;
}
