/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What the agent asks of the datapath, by running a program on a made-up packet. */
#pragma once

#include "flow_table.h"

__noinline int update_flow(const struct flow_update *update)
{
	struct flow_counts *count = only_entry(&census);
	struct site *config = only_entry(&site);
	struct flow_key key;
	struct flow *flow;

	if (!update || !config)
		return 0;
	if (update->kind == WRITE_OFF && count)
		__sync_fetch_and_add(&count->removed, update->expected);
	key = update->key;
	flow = bpf_map_lookup_elem(&flows, &key);
	if (!flow)
		return 0;
	if (update->kind == OFFLOAD && flow->client_isn == update->expected)
		flow->offloaded = true;
	if (update->kind == EXPIRE && flow->last_seen == update->expected)
		forget(&key, flow);
	if (update->kind == STRAND && flow->client_isn == update->expected)
		strand(config, &key, flow, family_of_address(&key.remote_address));
	return 0;
}
