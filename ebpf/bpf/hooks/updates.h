/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What the agent asks of the datapath, by running a program on a made-up packet. */
#pragma once

#include "table/mappings.h"
#include "table/migration.h"

/* Only the maps' own eviction can leave an entry of `ports` behind. */
static __always_inline void check_port(const struct flow_update *update, const struct flow *flow)
{
	const struct flow_key *key = &update->key;
	const pair *remote = (const pair *)&key->remote_address;
	const struct mapping *mapping =
		remote[0] || remote[1] ? NULL : stored_mapping(key, family_of_address(&update->lan_address));
	__u16 lan_port = update->expected;

	if ((flow && flow->lan_port == lan_port && same_address(&flow->lan_address, &update->lan_address)) ||
	    (mapping && mapping->lan_port == lan_port && same_address(&mapping->lan_address, &update->lan_address)))
		link_port(key, &update->lan_address, lan_port, false);
	else
		unlink_port(key, &update->lan_address, lan_port);
}

/* A connection stays until its client speaks, since only then is its sequence number known. */
static __always_inline void kill_flow(struct site *site, const struct flow_key *key, struct flow *flow,
				      __s64 ticket)
{
	if (key->protocol != IPPROTO_TCP) {
		forget(key, flow, ticket);
		return;
	}
	__sync_fetch_and_or(&flow->resources, KILLED);
	strand(site, key, flow, family_of_address(&key->remote_address));
}

__noinline int update_flow(const struct flow_update *update)
{
	struct site *config = only_entry(&site);
	struct flow_key key;
	struct flow *flow;
	__s64 ticket;

	if (!update || !config)
		return 0;
	key = update->key;
	flow = bpf_map_lookup_elem(&flows, &key);
	ticket = flow ? ticket_of(&key, flow) : NO_TICKET;
	if (update->kind == WRITE_OFF)
		count_admissions(-(int)update->expected);
	else if (update->kind == WRITE_OFF_HOST)
		end_host_flows(&update->lan_address, update->expected);
	else if (update->kind == CHECK_PORT)
		check_port(update, flow);
	else if (update->kind == ADOPT)
		adopt(&key, FOR_AGENT);
	else if (!flow)
		return 0;
	else if (update->kind == EXPIRE && flow->last_seen == update->expected && has_room_for_records(config))
		forget(&key, flow, ticket);
	else if (update->kind == STRAND && flow->client_isn == update->expected)
		strand(config, &key, flow, family_of_address(&key.remote_address));
	else if (update->kind == KILL && flow->client_isn == update->expected)
		kill_flow(config, &key, flow, ticket);
	else if (update->kind == UNCACHE)
		uncache(&key, flow);
	else if (update->kind == RESET_LOSERS)
		report_silent_losers(&key, flow);
	return 0;
}
