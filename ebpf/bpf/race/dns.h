/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Each plain DNS query is a race of its own, known by its flow and its ID. The flow stays on its
 * link, for the messages that are not raced, and off the fast path, which reads no payload. Most flows
 * have one query, whose race is in the flow itself. Any others are in `datagram_races`.
 */
#pragma once

#include "packet/dns.h"
#include "race/datagram.h"

/* Longer than a stub resolver waits before it asks again. */
#define QUERY_PATIENCE_US (15 * US_PER_SECOND)

static __always_inline bool awaits_answers(const struct race *race)
{
	return race->entrants & ~(links_that(race, ANSWERED) | links_that(race, HAS_REFUSED)) &&
	       age_us(race) < QUERY_PATIENCE_US;
}

/* The ID, below a hash of the question. */
static __always_inline __u32 subject_of(const struct dns_message *message)
{
	return message->question.hash << 16 | message->header.id;
}

static __always_inline struct datagram_race_key query_key(const struct packet *p, __be16 id)
{
	return (struct datagram_race_key){ .flow = p->key, .query = id };
}

static __always_inline struct race *race_of_query(const struct packet *p, struct flow *flow, __be16 id)
{
	struct datagram_race_key key;

	if (flow->race.entrants && (__be16)flow->race.subject == id)
		return &flow->race;
	key = query_key(p, id);
	return flow->races ? bpf_map_lookup_elem(&datagram_races, &key) : NULL;
}

/* Notes a query on `links`. Returns for how many hop checks all of them have ignored earlier ones. */
__noinline int note_query(__u32 links, __u32 family)
{
	struct learned *facts = only_entry(&learned);
	struct activity *all = only_entry(&activity);
	struct site *config = only_entry(&site);
	__u32 jiffies = now_jiffies(), shortest = ~0;

	for (__u32 link = 0; facts && all && link < MAX_LINKS; link++) {
		struct hop *hop = hop_at(facts, link, family);

		if (!contains(links, link))
			continue;
		stamp(&activity_at(all, link, family)->asked_at[SERVICE_DNS], jiffies);
		if (!hop->owes_answer || jiffies - hop->heard_at <= jiffies - hop->queried_at) {
			hop->queried_at = jiffies;
			hop->owes_answer = true;
		}
		if (jiffies - hop->queried_at < shortest)
			shortest = jiffies - hop->queried_at;
	}
	return config ? shortest / config->hop_check_jiffies : 0;
}

/* This is no sign of health, since a modem without a line may have answered. */
static __always_inline void note_answer(const struct packet *p)
{
	struct learned *facts = only_entry(&learned);
	struct activity *all = only_entry(&activity);

	if (!facts || !all)
		return;
	hop_at(facts, p->link, p->family)->owes_answer = false;
	stamp(&activity_at(all, p->link, p->family)->heard_at[SERVICE_DNS], now_jiffies());
}

static __always_inline void report_lookup(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	struct event *event = flow->reported && !p->fragmented ? flow_event(LOOKED_UP, &p->key, flow, p->link) : NULL;

	if (!event)
		return;
	event->ttl = p->ttl;
	publish_with_frame(skb, p);
}

/*
 * A connection starts with a query. If only dead links got those, no SYN would ever follow to find
 * the link that works, so queries that are ignored go on to every link that their rule permits.
 */
static __always_inline __u32 query_entrants(struct site *site, const struct packet *p, const struct flow *flow)
{
	__u32 own_link = 1 << bounded(flow->link, MAX_LINKS);
	__u32 links = datagram_entrants(p, RACED_DNS) ?: own_link;
	__u64 ignored = (__u32)note_query(links, p->family);
	const struct rule *rule;

	/* After most of a second, unless a link is known to be slower than that. */
	if (ignored >= 3 && (rule = rule_of(p)) &&
	    ignored * HOP_CHECK_MS * US_PER_MS >= (__u32)patience_us(links, p->family, names_links(rule)))
		links |= permitted_links(site, p, rule);
	/* Only its answers can show that a link has stopped intercepting. */
	if (flow->reported && failing_at(site, SERVICE_DNS, p->family))
		links |= racing_links(p) & failing_links(p);
	return unless_only(links, own_link);
}

/* Returns false if the race could not be stored. */
__noinline int begin_query_race(const struct packet *p, struct flow *flow, __u32 entrants, __u32 subject)
{
	struct site *config = only_entry(&site);
	struct datagram_race_key key;
	struct race race;

	if (!p || !flow || !config)
		return false;
	race = new_datagram_race(config, p, entrants, subject, RACED_DNS);
	key = query_key(p, subject);
	if (!flow->race.entrants || (__be16)flow->race.subject == key.query ||
	    race.started_us - flow->race.started_us >= QUERY_PATIENCE_US)
		flow->race = race;
	else if (insert(&datagram_races, &key, &race, BPF_ANY))
		return false;
	flow->races = RACES_QUERIES;
	flow->latest_query = key.query;
	flow->offloaded = false;
	return true;
}

/* Sets the message's `exits`, if it is to be raced. */
__noinline enum outcome race_query(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);
	struct dns_message query;
	__u32 entrants = 0;
	struct race *race;

	if (!p || !flow || !config || !read_dns_header(skb, p, &query))
		return NEXT;
	if (read_plain_query(skb, p, &query) && is_enabled(config, RACED_DNS)) {
		find_rule(skb, p);
		find_owner(p);
		entrants = query_entrants(config, p, flow);
	}
	race = race_of_query(p, flow, query.header.id);
	if (race && awaits_answers(race)) {
		/* The ID is taken. This question's answer will not match that race, and so passes it by. */
		if (race->subject != subject_of(&query))
			return NEXT;
		/* A retransmission. Without the agent, it is what brings a held refusal back. */
		if (entrants && race->winner == NO_WINNER) {
			race->entrants |= entrants;
			return leave_by(p, flow, entrants, p->owner.links);
		}
	}
	/* An old race would take this message's answer for a loser's. */
	if (race)
		race->entrants = 0;
	if (!entrants || !begin_query_race(p, flow, entrants, subject_of(&query)))
		return NEXT;
	return leave_by(p, flow, entrants, p->owner.links);
}

/* A query that was not raced went on its flow's link alone. */
static __always_inline enum outcome pass_unraced_answer(struct __sk_buff *skb, const struct packet *p,
							const struct flow *flow, const struct dns_header *answer)
{
	__u32 link = 1 << bounded(flow->link, MAX_LINKS);

	if (p->link != flow->link || is_dns_refusal(answer))
		return NEXT;
	note_resolver_answer(p, link, link, 0);
	report_lookup(skb, p, flow);
	return NEXT;
}

/* Each answer adds to what is known, be it the winner, a loser or a refusal. */
static __always_inline enum outcome learn_from(const struct packet *p, const struct race *race,
					       enum outcome outcome)
{
	note_resolver_answer(p, race->entrants, links_that(race, ANSWERED), links_that(race, HAS_REFUSED));
	return outcome;
}

/* A packet that answers no raced query is neither elected nor dropped. */
__noinline enum outcome judge_dns_answer(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	struct site *config = only_entry(&site);
	struct dns_message answer;
	struct race *race;

	if (!p || !flow || !config || !read_dns_header(skb, p, &answer) ||
	    !(answer.header.flags & bpf_htons(DNS_RESPONSE)))
		return NEXT;
	race = race_of_query(p, flow, answer.header.id);
	if (!race || !has_entered(config, race, flow, p, &p->address[DESTINATION]))
		return pass_unraced_answer(skb, p, flow, &answer.header);
	/* A refusal need not repeat the question. */
	if (answer.header.questions && (!read_question(skb, p, &answer) || subject_of(&answer) != race->subject))
		return NEXT;
	note_answer(p);
	if (is_dns_refusal(&answer.header))
		return learn_from(p, race, judge_refusal(skb, p, flow, race));
	report_lookup(skb, p, flow);
	if (is_disbelieved(config, race, p, failing_at(config, SERVICE_DNS, p->family))) {
		record(race, HAS_REFUSED, p);
		return DROPPED + LOST_RACE;
	}
	/* The winner's later answers pass, so that a forged first one cannot shut out the true one. */
	p->elected = wins(race, p, RACED_DNS) || race->winner == p->link;
	return learn_from(p, race, p->elected ? NEXT : DROPPED + LOST_RACE);
}

/* An error that quotes too little to show the ID is taken to be about the flow's latest query. */
static __always_inline __be16 quoted_query(struct __sk_buff *skb, const struct packet *quote,
					   const struct flow *flow)
{
	__be16 id;

	if (udp_payload_at(quote) + sizeof(id) > udp_end(quote) || LOAD(skb, udp_payload_at(quote), id))
		return flow->latest_query;
	return id;
}
