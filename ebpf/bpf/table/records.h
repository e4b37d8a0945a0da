/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What outlasts a flow: its record for the log, and its part in its host's bytes. */
#pragma once

#include "packet/packet.h"

static __always_inline void note_start(struct flow *flow)
{
	__u64 ms = bpf_ktime_get_coarse_ns() / (NS_PER_SECOND / 1000);

	flow->started_at = ms / 1000;
	flow->started_ms = ms % 1000;
}

/* A flow has one record, whichever way it ends. The log looks for them by itself, unless they pile up. */
__noinline int record_flow(const struct flow_key *key, struct flow *flow)
{
	struct record *record;
	__u64 *lost;

	if (!key || !flow || __sync_fetch_and_or(&flow->resources, RECORDED) & RECORDED)
		return 0;
	record = bpf_ringbuf_reserve(&records, sizeof(*record), 0);
	if (!record) {
		lost = only_entry(&records_lost);
		if (lost)
			__sync_fetch_and_add(lost, 1);
		return 0;
	}
	record->key = *key;
	record->flow = *flow;
	record->at_ns = bpf_ktime_get_ns();
	bpf_ringbuf_submit(record, bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) > RECORD_BYTES / 4 ?
					   BPF_RB_FORCE_WAKEUP :
					   BPF_RB_NO_WAKEUP);
	return 0;
}

static __always_inline void record_end(const struct flow_key *key, struct flow *flow)
{
	struct site *config = only_entry(&site);

	if (config && config->logs_flows)
		record_flow(key, flow);
}

/* An idle flow can wait for the next sweep. */
static __always_inline bool has_room_for_records(const struct site *site)
{
	return !site->logs_flows || bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) < RECORD_BYTES / 2;
}

/* Read-only, to spare the stack. */
const volatile struct usage no_usage = {};

__noinline int add_usage(const struct address *host, __u32 link, __u64 uploaded, __u64 downloaded)
{
	struct usage_key key;
	struct usage *total;

	if (!host)
		return 0;
	key = (struct usage_key){ *host, link };
	total = bpf_map_lookup_elem(&usage, &key);
	if (!total) {
		bpf_map_update_elem(&usage, &key, (const void *)&no_usage, BPF_NOEXIST);
		total = bpf_map_lookup_elem(&usage, &key);
	}
	if (total) {
		__sync_fetch_and_add(&total->bytes[OUTBOUND], uploaded);
		__sync_fetch_and_add(&total->bytes[INBOUND], downloaded);
	}
	return 0;
}

/* For a flow that leaves the table or its link. A SYN that nothing has answered had no link. */
static __always_inline void settle_flow(const struct flow_key *key, struct flow *flow)
{
	record_end(key, flow);
	if (key->protocol != IPPROTO_TCP || flow->race.winner != NO_WINNER)
		add_usage(&flow->lan_address, flow->link, flow->bytes[OUTBOUND], flow->bytes[INBOUND]);
}

static __always_inline void count_hit(__u32 label)
{
	__u64 *count = label ? bpf_map_lookup_elem(&hits, &label) : NULL;

	if (count)
		++*count;
}
