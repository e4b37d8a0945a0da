/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The way in for a packet that is not on the fast path. The firewall has yet to see it. */
#pragma once

#include "forward/conntrack.h"
#include "packet/parse.h"
#include "race/tcp_finish.h"
#include "race/udp.h"
#include "table/lease.h"
#include "table/migration.h"

/* The key names no link and no address of ours, so both are checked here. */
static __always_inline bool is_received_by(struct site *site, const struct flow *flow,
					   const struct packet *p, const struct address *address)
{
	return flow->state != RACING && flow->link == p->link &&
	       !is_stranded(site, flow, p->family) &&
	       same_address(address, wan_address(site, flow, p->family));
}

/* The packet is the router's, a port forward's, or for a public address on the LAN. */
__noinline enum outcome leave_to_kernel(struct __sk_buff *skb, const struct packet *p)
{
	struct site *config = only_entry(&site);

	if (!p || !config)
		return IMPOSSIBLE;
	/* An earlier datagram's fate must not be applied to this one's later fragments. */
	if (p->fragmented)
		remember_fragment(p, INBOUND, &p->address[DESTINATION], p->link);
	if (p->port[DESTINATION] == PROBE_ID && is_source_of(&p->address[DESTINATION], p->link, p->family) &&
	    take_probe_answer(p))
		return answer_with_reset(skb, p, INBOUND, PROBE_ANSWER);
	if (p->kind == KIND_UDP &&
	    same_address(&p->address[DESTINATION], &uplink_at(config, p->link, p->family)->address))
		remember_caller(p);
	remember_arrival(p);
	return PASS;
}

/* For a packet from the flow's own link, which no race has had a say in. */
static __always_inline enum outcome check_reply(struct site *site, const struct packet *p, struct flow *flow)
{
	/* A modem that has lost its line may send RSTs of its own. */
	if (flow->path != UNSTEERED && !(p->tcp_flags & RST))
		note_heard(p->link, p->family, service_of(p->protocol, p->port[SOURCE]));
	if (p->kind != KIND_TCP)
		return NEXT;
	if (has_flags(p, SYN | ACK, SYN | ACK) && !acknowledges_syn(flow, p))
		return DROPPED + BAD_SEQUENCE;
	return track_tcp(site, p, flow, INBOUND);
}

static __always_inline enum outcome receive_by_flow(struct __sk_buff *skb, struct site *site, struct packet *p)
{
	const struct address *destination = &p->address[DESTINATION];
	struct translation to;
	enum outcome outcome;
	struct flow *flow;
	bool needs_fin;

	p->key = KEY_OF(p, DESTINATION);
	flow = p->kind == KIND_ECHO_REQUEST ? NULL : flow_at_address(site, p, destination);
	if (!flow)
		return leave_to_kernel(skb, p);
	if (p->kind == KIND_TCP && has_entered(site, &flow->race, flow, p, destination))
		TRY(judge_segment(skb, p, flow));
	else if (may_answer_race(p, flow))
		TRY(judge_datagram(skb, p, flow));
	if (!p->elected && !is_received_by(site, flow, p, destination))
		return leave_to_kernel(skb, p);
	needs_fin = is_reset_unknown_to_conntrack(p, flow, INBOUND);
	if (!p->elected)
		TRY(check_reply(site, p, flow));
	if (p->kind != KIND_TCP)
		track_inbound_datagram(site, p, flow);
	count_packet(skb, p, flow, INBOUND);
	to = to_lan(site, flow);
	if (to.is_direct)
		renew_lease(site, flow, INBOUND);
	else if (flow->races == RACES_QUERIES || flow->state > ESTABLISHED)
		skb->tc_index = NOTE_NO_LEASE;
	outcome = send_in(skb, p, &to);
	return outcome == PASS && needs_fin ? precede_with_fin(skb, p) : outcome;
}

/* An error about a packet that we sent: it must quote the packet as the client sent it. */
__noinline enum outcome receive_icmp_error(struct __sk_buff *skb, struct packet *p)
{
	struct packet *quote = only_entry(&quotation);
	struct site *config = only_entry(&site);
	struct translation to;
	enum outcome outcome;
	struct flow *flow;

	if (!p || !config || !quote)
		return IMPOSSIBLE;
	outcome = parse_quote(skb, p, quote);
	if (outcome != NEXT)
		return PASSED + reason_of(outcome);
	if (quote->kind > KIND_PORTLESS || quote->kind == KIND_ECHO_REPLY ||
	    !same_address(&quote->address[SOURCE], &p->address[DESTINATION]))
		return PASS;
	p->key = KEY_OF(quote, SOURCE);
	flow = flow_at_address(config, p, &quote->address[SOURCE]);
	if (!flow)
		return take_probe_error(p, quote) ? DROPPED + PROBE_ANSWER : PASS;
	if (quote->kind == KIND_TCP && has_entered(config, &flow->race, flow, p, &quote->address[SOURCE]))
		TRY(judge_syn_error(skb, config, p, quote, flow));
	else if (may_answer_race(p, flow))
		TRY(judge_datagram_error(skb, p, quote, flow));
	if (!p->elected && !is_received_by(config, flow, p, &quote->address[SOURCE]))
		return PASS;
	/* A closed port's errors use up its host's allowance, so that probes would go unanswered. */
	if (quote->kind == KIND_UDP && flow->path != UNSTEERED &&
	    same_address(&p->address[SOURCE], &quote->address[DESTINATION]))
		note_heard(p->link, p->family, service_of(IPPROTO_UDP, quote->port[DESTINATION]));
	to = to_lan(config, flow);
	TRY(rewrite_quote(skb, quote, SOURCE, &to.address, to.port));
	to.port = 0;
	return send_in(skb, p, &to);
}

__noinline enum outcome receive_later_fragment(struct __sk_buff *skb, struct packet *p)
{
	struct translation to = {};
	struct fragment *fate;

	if (!p)
		return IMPOSSIBLE;
	fate = recall_fragment(p, INBOUND);
	if (fate && fate->link == FIRST_LOST_RACE)
		return DROPPED + LOST_RACE;
	if (!fate)
		remember_fragment(p, INBOUND, &p->address[DESTINATION], FIRST_AWAITED);
	if (!fate || fate->link == FIRST_AWAITED)
		hold_early_fragment(skb, p);
	/* It goes on as it is too, since it may be the router's own. */
	if (!fate || fate->link != p->link)
		return PASSED + ORPHAN_FRAGMENT;
	to.address = fate->new_address;
	to.is_direct = fate->is_direct;
	to.lan = fate->lan;
	copy_mac(to.lan_mac, fate->lan_mac);
	return send_in(skb, p, &to);
}

/* A function of its own, so that it does not share a stack with the fast path. */
__noinline enum outcome inbound(struct __sk_buff *skb, __u32 link)
{
	struct packet p = { .family = family_of(skb), .link = bounded(link, MAX_LINKS) };
	struct site *config = only_entry(&site);
	enum outcome outcome;

	if (!config)
		return IMPOSSIBLE;
	p.ip_at = link_at(config, link)->port.has_ethernet ? ETH_HLEN : 0;
	outcome = parse(skb, &p);
	if (outcome != NEXT)
		return PASSED + reason_of(outcome);
	adopt_flow_of(&p, DESTINATION);
	switch (p.kind) {
	case KIND_LATER_FRAGMENT:
		return receive_later_fragment(skb, &p);
	case KIND_ICMP_ERROR:
		return receive_icmp_error(skb, &p);
	case KIND_ICMP_OTHER:
		return PASS;
	default:
		return receive_by_flow(skb, config, &p);
	}
}
