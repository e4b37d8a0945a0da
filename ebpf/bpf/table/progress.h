/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Follows a TCP flow's sequence numbers, and tells the agent how it gets on, if an algorithm learns. */
#pragma once

#include "table/flows.h"

/*
 * The fast path stores sequence numbers only when they cross a multiple of this, so that the two
 * directions' CPUs do not fight over the entry with every packet.
 */
#define SEQUENCE_STEP_BITS 16
#define SEQUENCE_STEP (1u << SEQUENCE_STEP_BITS)
/* An algorithm hears more often of a flow's first bytes, so that a slow link shows in a short transfer. */
#define SHORT_STEP_BITS 14
#define FIRST_BYTES (1u << 18)

/* Beyond the timestamps, an established flow's options are SACK blocks: something was lost. */
#define PLAIN_TCP_HEADER 32

struct segment {
	__u32 seq;
	__u32 ack;
	__u8 direction;
	__u8 shows_loss;
};

static __always_inline bool is_measured(const struct site *site, const struct flow *flow)
{
	return site->measuring && flow->reported;
}

static __always_inline bool is_young(const struct flow *flow)
{
	return flow->bytes[OUTBOUND] + flow->bytes[INBOUND] < FIRST_BYTES;
}

static __always_inline __u32 report_bits(const struct site *site, const struct flow *flow)
{
	return is_measured(site, flow) && is_young(flow) ? SHORT_STEP_BITS : SEQUENCE_STEP_BITS;
}

/* The agent looks whether a reported flow has had an answer, so the numbers are exact until it has. */
static __always_inline __u32 step_bits(const struct site *site, const struct flow *flow)
{
	if (flow->reported && is_young(flow) && flow->client_ack - flow->race.subject <= NEXT_TO_NOTHING)
		return 0;
	return report_bits(site, flow);
}

/* `moved` has the bits that have changed in the acknowledgement. */
__noinline int report_progress(const struct flow_key *key, struct flow *flow, __u32 moved, __u32 shows_loss)
{
	struct site *config = only_entry(&site);

	if (!key || !flow || !config)
		return 0;
	if (shows_loss && flow->awaits_loss) {
		flow->awaits_loss = false;
		report(SAW_LOSS, key, flow);
	} else if (moved >> report_bits(config, flow) && is_measured(config, flow)) {
		report(PROGRESSED, key, flow);
		if (flow->awaits_loss)
			return 0;
		flow->awaits_loss = true;
		uncache(key, flow);
	}
	return 0;
}

static __always_inline void follow_segment(const struct site *site, const struct flow_key *key,
					   struct flow *flow, const struct segment *segment)
{
	__u32 moved = segment->ack;

	if (segment->direction == OUTBOUND) {
		moved ^= flow->client_ack;
		flow->client_seq = segment->seq;
		flow->client_ack = segment->ack;
	} else {
		moved ^= flow->server_ack;
		flow->server_ack = segment->ack;
	}
	if (site->measuring || flow->awaits_loss)
		report_progress(key, flow, moved, segment->shows_loss);
}
