/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * A QUIC flow's Initials go out on every link until the server is heard on one, which keeps the flow.
 * The server cannot be told to forget the other copies; docs/how-it-works.md says what it makes of them.
 */
#pragma once

#include "datagram_race.h"
#include "quic.h"

/* After this long, a datagram that cannot be copied ends a race that nothing has answered. */
#define INITIAL_PATIENCE_NS (2 * NS_PER_SECOND)

/* For a packet without a flow. Whether its socket has a mapping is asked later. After find_rule(). */
__noinline int may_race_quic(struct __sk_buff *skb, const struct packet *p)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	struct reading reading = {};

	if (!config || !rule || !is_enabled(config, RACED_QUIC) || p->kind != KIND_UDP ||
	    !needs_mapping(p) || !has_only_initials(skb, p, &reading))
		return false;
	if (recall_link(config, &p->address[SOURCE], &p->address[DESTINATION], rule->affinity) &
	    best_of(config, racing_links(p), p->family))
		return false;
	return unless_only(datagram_entrants(p, RACED_QUIC), single_link(p)) != 0;
}

/* Ends the race with the flow on the link that it now has. */
static __noinline void settle(const struct flow_key *key, struct flow *flow, __u32 family)
{
	struct mapping_key port = { key->wan_port, IPPROTO_UDP, family };
	struct mapping *mapping = bpf_map_lookup_elem(&mappings, &port);
	struct site *config = only_entry(&site);

	if (mapping && mapping->lan_port == flow->lan_port &&
	    same_address(&mapping->lan_address, &flow->lan_address))
		mapping->link = flow->link;
	if (config)
		remember_link(config, flow, &key->remote_address, family);
	flow->races = RACED_INITIALS;
}

/* Not a set of links: the packet can neither be copied nor be given a link yet. */
#define MUST_DROP (-1)

/* For a flow that races. Returns the links to copy the packet to, 0 if it is over, or MUST_DROP. */
__noinline int enter_initial(struct __sk_buff *skb, struct packet *p, struct flow *flow, __u32 wan_port)
{
	struct reading client_id = {};
	struct datagram_race_key key;
	struct datagram_race *race;
	bool is_initial;
	__u32 entrants;

	if (!p || !flow)
		return 0;
	key = race_key(p, SOURCE, wan_port, 0);
	/* A new flow may find the race of an earlier one. */
	race = p->opens_quic ? NULL : bpf_map_lookup_elem(&datagram_races, &key);
	is_initial = has_only_initials(skb, p, &client_id);
	if (!race && is_initial) {
		find_rule(skb, p);
		entrants = unless_only(datagram_entrants(p, RACED_QUIC), flow->link);
		if (entrants && begin_race(&key, p, entrants, client_id.hash, RACED_QUIC))
			return entrants;
	} else if (race && race->winner != ALL_REFUSED) {
		if (is_initial) {
			/* The socket may have given up, and begun another connection. */
			race->subject = client_id.hash;
			return race->entrants;
		}
		/*
		 * Even one copy of 0-RTT data is too many: it may run on a loser's server, and the
		 * client, hearing nothing of it, would send it to the winner's too.
		 */
		if (age_of(race) < INITIAL_PATIENCE_NS || !call_off(race))
			return MUST_DROP;
	}
	settle(&key.flow, flow, p->family);
	return 0;
}

/* Returns a verdict, or NOT_JUDGED for a packet that is handled like any other of its flow. */
__noinline int judge_quic_answer(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);
	struct datagram_race_key key;
	struct datagram_race *race;

	if (!p || !flow || !config || (flow->races == RACED_INITIALS && flow->link == p->link))
		return NOT_JUDGED;
	key = race_key(p, DESTINATION, p->port[DESTINATION], 0);
	race = race_entered(&key, flow, p, &p->address[DESTINATION]);
	if (!race)
		return NOT_JUDGED;
	if (race->winner == ALL_REFUSED && flow->link == p->link) {
		settle(&key.flow, flow, p->family);
		return NOT_JUDGED;
	}
	if (race->winner == NO_WINNER && !is_addressed_to(skb, p, race->subject))
		return drop_answer(p, UNDECIDED);
	if (!wins(race, p, RACED_QUIC))
		return drop_answer(p, LOST_RACE);
	put_on_link(config, flow, p->link, p->family, race->owners);
	settle(&key.flow, flow, p->family);
	return NOT_JUDGED;
}
