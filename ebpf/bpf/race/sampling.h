/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The agent is one thread behind one ring buffer, so each CPU reports only so many races a second. In
 * the others the datapath resets the losers itself.
 */
#pragma once

#include "base/maps.h"

/* So many may come at once, after a quiet time. */
#define REPORTS_IN_A_BURST 256
/* Waking the agent costs more than a race, so a sample is of this many in a row. */
#define REPORTS_IN_A_SAMPLE 32

/* The agent needs far fewer DNS answers, to see whether a link makes them up. */
#define LOOKUP_INTERVAL_US (50 * US_PER_MS)
#define LOOKUPS_IN_A_BURST 64

static __always_inline bool may_report_lookup(void)
{
	struct cpu_state *cpu = only_entry(&per_cpu);
	__u32 now = bpf_ktime_get_coarse_ns() / 1000, ahead;

	if (!cpu)
		return false;
	ahead = cpu->lookups_until_us - now;
	if (ahead > (LOOKUPS_IN_A_BURST + 1) * LOOKUP_INTERVAL_US)
		ahead = 0;
	if (ahead > LOOKUPS_IN_A_BURST * LOOKUP_INTERVAL_US)
		return false;
	cpu->lookups_until_us = now + ahead + LOOKUP_INTERVAL_US;
	return true;
}

static __always_inline bool may_report(const struct site *site, __u32 now_us)
{
	struct cpu_state *cpu = only_entry(&per_cpu);
	__u32 ahead, burst_us = REPORTS_IN_A_BURST * site->report_interval_us;

	if (!cpu)
		return false;
	ahead = cpu->reports_until_us - now_us;
	if (ahead > burst_us + site->report_interval_us)
		ahead = 0;
	cpu->is_sampling = ahead + (cpu->is_sampling ? REPORTS_IN_A_SAMPLE * site->report_interval_us : 0) > burst_us;
	if (cpu->is_sampling)
		return false;
	cpu->reports_until_us = now_us + ahead + site->report_interval_us;
	return true;
}
