/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * `adaptive` without a wait. The agent publishes what it knows, so that the datapath can work out each
 * link's handicap as agent/core/src/learning/forecast.rs does, and see when an answer cannot be beaten.
 */
#pragma once

#include "race/election.h"

#define PS_PER_US 1000000
/* More than this behind, the counts are those of another agent. */
#define MOST_UNCOUNTED 1024

static __always_inline struct event *count_placement(struct event *won)
{
	struct activity *all = only_entry(&activity);

	if (won && all && won->algorithm == ADAPTIVE)
		won->placed = __sync_fetch_and_add(&all->placed[bounded(won->link, MAX_LINKS)], 1) + 1;
	return won;
}

/* A flow shares the link evenly with those that are running, and those that the agent has yet to hear of. */
__noinline int handicap_us(const struct plan *plan, __u32 link)
{
	const struct forecast *all = only_entry(&forecast);
	const struct activity *news = only_entry(&activity);
	__u64 uncounted, us = 0;

	if (!plan || !all || !news)
		return 0;
	link = bounded(link, MAX_LINKS);
	uncounted = (__u16)(news->placed[link] - all->counted[link]);
	if (uncounted > MOST_UNCOUNTED)
		uncounted = 0;
	for (int direction = 0; direction < 2; direction++) {
		const struct lane *lane = &all->lanes[direction][link];
		__u64 size = plan->bytes[direction], cost = plan->costs[direction][link];
		__u64 competing = size * lane->flows / PLAN_PARTS;

		competing = (competing < lane->bytes ? competing : lane->bytes) + uncounted * size;
		us += size * (cost > lane->cost ? cost : lane->cost) / PS_PER_US + competing / 1000 * lane->byte_time / 1000;
	}
	us = us * PLAN_PARTS / (plan->rounds ?: PLAN_PARTS) + all->handicap_us[link];
	return us < 1 << 28 ? us : 1 << 28;
}

/* A rival that is still silent cannot come sooner than now. */
static __always_inline int may_be_beaten(const struct plan *plan, const struct race *race, __u32 rival, __u32 score)
{
	__u32 soonest, age;

	if (!plan || !race)
		return true;
	soonest = plan->least_rtt_us[bounded(rival, MAX_LINKS)];
	age = age_us(race);
	if (age > soonest && !contains(links_that(race, ANSWERED), rival))
		soonest = age;
	return soonest + handicap_us(plan, rival) < score;
}

/* `remembered` is the link that soft affinity favours, as a set. */
__noinline int is_sure_to_win(const struct packet *syn_ack, const struct flow *flow, __u32 rivals, __u32 remembered)
{
	const struct forecast *all = only_entry(&forecast);
	__u32 rtt, score, soft, beaten = 0;
	const struct plan *plan;
	struct address host;

	if (!syn_ack || !flow || !all)
		return false;
	host = syn_ack->address[SOURCE];
	plan = bpf_map_lookup_elem(&plans, &host) ?: (void *)&all->usual;
	if (plan->trial & (rivals | 1 << bounded(syn_ack->link, MAX_LINKS)))
		return contains(plan->trial, syn_ack->link);
	rtt = age_us(&flow->race);
	score = rtt + handicap_us(plan, syn_ack->link);
	soft = rtt / 100 * all->soft_percent > all->soft_us ? rtt / 100 * all->soft_percent : all->soft_us;
	if (plan->is_bulk)
		soft = score / 100 * BULK_HEAD_START_PERCENT;
	if (contains(remembered, syn_ack->link))
		score = score > soft ? score - soft : 0;
#pragma nounroll
	for (__u32 rival = 0; rival < MAX_LINKS && !beaten; rival++)
		if (contains(rivals, rival))
			beaten = may_be_beaten(plan, &flow->race, rival, score + soft * bounded(remembered >> rival, 2));
	return !beaten;
}
