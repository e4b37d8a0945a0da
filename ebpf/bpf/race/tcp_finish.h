/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The second half of a TCP race: elect the first SYN-ACK, and deal with the other answers. */
#pragma once

#include "packet/dns.h"
#include "packet/reset.h"
#include "race/head_start.h"
#include "table/tcp_state.h"

static __always_inline void award_flow(struct site *site, const struct packet *syn_ack, struct flow *flow,
				       struct remembered_link *remembered, bool is_first)
{
	struct learned *facts = only_entry(&learned);
	__u8 link = syn_ack->link;

	put_on_link(site, flow, link, syn_ack->family, flow->race.owners);
	flow->client_ack = flow->race.subject = syn_ack->seq;
	flow->last_seen = syn_ack->now;
	flow->state = OPENING;
	update_affinity(site, syn_ack, flow, remembered);
	if (flow->reported && !publish(count_placement(answer_event(WON, syn_ack, flow, is_first))))
		flow->reported = false;
	widen_choices(flow);
	if (previous_layout)
		show_winner_to_previous(&syn_ack->key, flow);
	if (!is_several(flow->race.entrants))
		return;
	TALLY(wins[bounded(link, MAX_LINKS)]);
	if (facts && facts->last_winner[bounded(syn_ack->family, 2)] != link)
		facts->last_winner[bounded(syn_ack->family, 2)] = link;
}

/* For a SYN-ACK in a race without a winner. It is held, or elected, unless another CPU is quicker. */
__noinline enum outcome stand_for_election(struct __sk_buff *skb, struct packet *p, struct flow *flow,
					   __u32 is_first)
{
	struct site *config = only_entry(&site);
	struct remembered_link *remembered;
	__u32 favourite, call = 0;

	if (!p || !flow || !config)
		return IMPOSSIBLE;
	remembered = remembered_for(p, flow);
	if (remembered && remembered->has_call && flow->affinity == SOFT)
		call = link_of_call(config, find_call(&flow->lan_address, &p->address[SOURCE]), p, p->port[SOURCE]);
	favourite = call ?: link_if_fresh(config, remembered, p->now);
	if (is_first && p->has_agent && must_wait(config, p, flow, favourite, call || flow->affinity != SOFT))
		TRY(hold_answer(skb, p, flow, favourite, call ? BY_PAIR : flow->affinity));
	if (previous_layout && !elect_in_previous(&p->key, p->link))
		return NEXT;
	p->elected = elect(&flow->race, p->link);
	if (p->elected)
		award_flow(config, p, flow, remembered, is_first);
	return NEXT;
}

static __always_inline enum outcome judge_syn_ack(struct __sk_buff *skb, struct site *site, struct packet *p,
						  struct flow *flow)
{
	bool is_first, is_lie = is_disbelieved(site, &flow->race, p, site->distrust.lying | site->distrust.doubted);

	if (!acknowledges_syn(flow, p))
		return DROPPED + BAD_SEQUENCE;
	if (flow->path != UNSTEERED)
		note_heard(p->link, p->family, SERVICE_TCP);
	/* A lie counts as a refusal, so that the server's own can still reach the client. */
	is_first = !contains(record(&flow->race, is_lie ? HAS_REFUSED : ANSWERED, p), p->link);
	if (flow->race.winner == NO_WINNER && !is_lie)
		TRY(stand_for_election(skb, p, flow, is_first));
	if (flow->race.winner == p->link)
		return flow->state == RACING ? DROPPED + UNDECIDED : NEXT;
	/* A repeated SYN-ACK means that the first RST was lost, or never sent. */
	if (is_first && flow->reported && publish(answer_event(LOST, p, flow, true)))
		return DROPPED + LOST_RACE;
	return answer_with_reset(skb, p, INBOUND, LOST_RACE);
}

/* For an RST or an ICMP error that refuses the SYN. */
static __always_inline enum outcome judge_syn_refusal(struct __sk_buff *skb, struct site *site,
						      struct packet *p, struct flow *flow)
{
	TRY(judge_refusal(skb, p, flow, &flow->race));
	put_on_link(site, flow, p->link, p->family, flow->race.owners);
	flow->state = CLOSED;
	flow->last_seen = p->now;
	record_end(&p->key, flow);
	release(flow, HOST_SHARE);
	return NEXT;
}

/*
 * A server that remembers an earlier connection answers the SYN with an ACK. The client would reset
 * that one and repeat its SYN at once, which must not disturb a race that another link can still win.
 * So the client sees only the last link's ACK, and the others are reset from here.
 */
static __always_inline enum outcome judge_stale_ack(struct __sk_buff *skb, struct site *site,
						    struct packet *p, struct flow *flow)
{
	struct race *race = &flow->race;

	if (!race->retransmitted && is_several(race->entrants)) {
		/* This one has merely overtaken its SYN-ACK. */
		if (acknowledges_syn(flow, p))
			return DROPPED + UNDECIDED;
		if (contenders_of(site, race, p->family) & ~record(race, HAS_STALE_SOCKET, p) & ~(1 << p->link))
			return answer_with_reset(skb, p, INBOUND, UNDECIDED);
	}
	p->elected = true;
	return NEXT;
}

/* Sooner than any server gives up on an idle client. */
#define HANG_UP_US (2 * US_PER_SECOND)

/* Whether the server closes first, at once, and without having sent a byte. */
static __always_inline bool hangs_up(const struct packet *p, const struct flow *flow)
{
	return p->tcp_flags & (FIN | RST) && !p->payload && p->seq == flow->race.subject + 1 &&
	       !flow->sent_fin[OUTBOUND] && flow->state != CLOSED && age_us(&flow->race) < HANG_UP_US;
}

/* The message's length comes first, and then its header, whose fourth byte ends in the RCODE. */
static __always_inline bool refuses_query(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	__u8 start[6];

	return p->port[SOURCE] == DNS_PORT && p->seq == flow->race.subject + 1 && p->payload >= sizeof(start) &&
	       !LOAD(skb, p->transport_at + p->tcp_header, start) && (start[5] & DNS_RCODE) == RCODE_REFUSED;
}

/* For a segment from a link that was in the flow's race. */
static __always_inline enum outcome judge_segment(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);

	if (!p || !flow || !config)
		return IMPOSSIBLE;
	if (has_flags(p, SYN | ACK, SYN | ACK))
		return judge_syn_ack(skb, config, p, flow);
	if (is_dns_stream(p, SOURCE) && flow->race.winner == p->link && (hangs_up(p, flow) || refuses_query(skb, p, flow)))
		note_resolver_hang_up(p);
	if (flow->race.winner == p->link || (flow->state != RACING && flow->link == p->link))
		return NEXT;
	if (p->tcp_flags & RST)
		return acknowledges_syn(flow, p) ? judge_syn_refusal(skb, config, p, flow) :
						   DROPPED + BAD_SEQUENCE;
	if (flow->race.winner != NO_WINNER)
		return NEXT;
	/* A SYN is a simultaneous open. */
	p->elected = p->tcp_flags & SYN;
	return p->elected ? NEXT : judge_stale_ack(skb, config, p, flow);
}

/*
 * An "unreachable" may be a modem's, whose line is down. If links that could carry the flow are not in
 * its race, the client's next SYN has to bring them in before such a refusal counts.
 */
static __always_inline bool has_links_in_reserve(struct site *site, const struct flow *flow, __u32 family)
{
	const struct race *race = &flow->race;
	__u32 allowed = flow->confined || !flow->choices ? flow->choices : ALL_LINKS;

	return race->winner == NO_WINNER && !race->retransmitted && !flow->syn_payload &&
	       !is_several(race->picked) && allowed & healthy_links(site, family) & ~race->entrants;
}

/* For an ICMP error that quotes a copy of the flow's SYN. */
static __always_inline enum outcome judge_syn_error(struct __sk_buff *skb, struct site *site,
						    struct packet *p, const struct packet *quote,
						    struct flow *flow)
{
	if (flow->race.winner == p->link || (flow->state != RACING && flow->link == p->link))
		return NEXT;
	if (quote->seq != flow->client_isn)
		return DROPPED + BAD_SEQUENCE;
	if (!p->refuses) {
		p->elected = true;
		return NEXT;
	}
	if (p->unreachable && has_links_in_reserve(site, flow, p->family))
		return DROPPED + REFUSAL_HELD;
	return judge_syn_refusal(skb, site, p, flow);
}
