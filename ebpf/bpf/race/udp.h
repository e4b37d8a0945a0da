/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Hands a UDP flow's packets to its races. */
#pragma once

#include "race/dns.h"
#include "race/quic.h"
#include "race/sampling.h"

/* A flow without choices is bound to its link. */
static __always_inline enum outcome race_datagram(struct __sk_buff *skb, struct site *site,
						  struct packet *p, struct flow *flow)
{
	if (flow->races == RACES_INITIALS)
		return race_initial(skb, p, flow);
	if (!is_dns(&p->key) || !flow->choices)
		return NEXT;
	flow->reported = p->has_agent && may_report_lookup();
	return flow->races || is_enabled(site, RACED_DNS) ? race_query(skb, p, flow) : NEXT;
}

/* Any DNS answer is read, since it shows on which link its server serves us. */
static __always_inline bool may_answer_race(const struct packet *p, const struct flow *flow)
{
	return is_dns(&p->key) || (flow->races && !(flow->races == RACED_INITIALS && flow->link == p->link));
}

static __always_inline enum outcome judge_datagram(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	enum outcome outcome = is_dns(&p->key) ? judge_dns_answer(skb, p, flow) : judge_quic_answer(skb, p, flow);

	/* The kernel would answer its later fragments with an ICMP error. */
	if (outcome != NEXT && p->fragmented)
		remember_fragment(p, INBOUND, &p->address[DESTINATION], FIRST_LOST_RACE);
	return outcome;
}

/* The same for an ICMP error that quotes one of the copies. */
static __always_inline enum outcome judge_datagram_error(struct __sk_buff *skb, struct packet *p,
							 const struct packet *quote, struct flow *flow)
{
	struct site *config = only_entry(&site);
	struct race *race;

	if (!p || !quote || !flow || !config)
		return IMPOSSIBLE;
	race = flow->races == RACES_QUERIES ? race_of_query(p, flow, quoted_query(skb, quote, flow)) : &flow->race;
	if (!race || !has_entered(config, race, flow, p, &quote->address[SOURCE]))
		return NEXT;
	if (p->refuses)
		return judge_refusal(skb, p, flow, race);
	p->elected = race->winner == NO_WINNER;
	return p->elected ? NEXT : DROPPED + LOST_RACE;
}
