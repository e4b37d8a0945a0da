/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Follows a TCP flow from its handshake to its end. */
#pragma once

#include "table/progress.h"
#include "table/transients.h"

#define RESET_WINDOW (4 * SEQUENCE_STEP)
/* A FIN may follow a whole window of data that is not acknowledged yet. */
#define FIN_WINDOW (1u << 26)

static __always_inline bool is_near(__u32 seq, __u32 stored, __u32 window)
{
	return seq - stored + SEQUENCE_STEP <= window + SEQUENCE_STEP;
}

/* A segment from outside is judged by the client's word alone, which no outsider can forge. */
static __always_inline bool is_in_sequence(const struct flow *flow, enum direction direction,
					   __u32 seq, __u32 window)
{
	if (direction == INBOUND)
		return is_near(seq, flow->client_ack, window);
	return is_near(seq, flow->client_seq, window) || is_near(seq, flow->server_ack, window);
}

/* A SYN-ACK may also acknowledge the SYN's data (TCP Fast Open). */
static __always_inline bool acknowledges_syn(const struct flow *flow, const struct packet *p)
{
	return p->tcp_flags & ACK && p->ack - flow->client_isn - 1 <= flow->syn_payload;
}

/* It stays in the table for a while, but no longer takes up room. */
__noinline int close_flow(const struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);

	if (!p || !flow || !config)
		return 0;
	if (flow->reported)
		report(FINISHED, &p->key, flow);
	flow->state = CLOSED;
	flow->last_seen = p->now;
	uncache(&p->key, flow);
	record_end(&p->key, flow);
	release(flow, ADMISSION | HOST_SHARE);
	requeue(&p->key, flow);
	return 0;
}

/* FINs and RSTs never take the fast path, so conntrack sees each flow end. */
static __always_inline enum outcome track_tcp(struct site *site, const struct packet *p,
					      struct flow *flow, const enum direction direction)
{
	struct segment segment = { p->seq + p->payload, p->ack, direction,
				   p->tcp_header > PLAIN_TCP_HEADER };

	if (flow->state == CLOSED)
		return NEXT;
	if (p->tcp_flags & RST) {
		if (!is_in_sequence(flow, direction, p->seq, RESET_WINDOW))
			return DROPPED + BAD_SEQUENCE;
		close_flow(p, flow);
		return NEXT;
	}
	flow->last_seen = p->now;
	if (!has_flags(p, SYN | ACK, ACK))
		return NEXT;
	if (direction == OUTBOUND && flow->state == OPENING) {
		flow->offloaded = true;
		flow->state = ESTABLISHED;
	}
	if (direction == OUTBOUND)
		keep_flow(site, p, flow);
	if (p->tcp_flags & FIN && is_in_sequence(flow, direction, p->seq, FIN_WINDOW)) {
		flow->sent_fin[direction] = true;
		flow->state = CLOSING;
		uncache(&p->key, flow);
	}
	follow_segment(site, &p->key, flow, &segment);
	if (!flow->sent_fin[OUTBOUND] || !flow->sent_fin[INBOUND])
		return NEXT;
	/* A client that closed first has yet to acknowledge the answer, which counts as received. */
	if (direction == INBOUND)
		flow->client_ack = segment.seq + 1;
	close_flow(p, flow);
	return NEXT;
}
