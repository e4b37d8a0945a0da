/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Keeps a flow from the links that are alive, but drop its protocol or answer in the server's place. */
#pragma once

#include "choice/resolvers.h"

/* These two are for an outbound packet. */
__noinline int failing_links(const struct packet *p)
{
	struct site *config = only_entry(&site);
	enum service service;
	__u32 links, at_least = 0;

	if (!p || !config)
		return 0;
	service = service_of(p->protocol, p->port[DESTINATION]);
	links = failing_at(config, service, p->family);
	if (service == SERVICE_TCP && config->distrust.doubted &&
	    same_address(&p->address[DESTINATION], &config->distrust.doubted_host))
		links |= config->distrust.doubted;
	if (service == SERVICE_TCP && p->port[DESTINATION] == DNS_PORT) {
		at_least = links;
		links |= failing_at(config, SERVICE_DNS, p->family);
		service = SERVICE_DNS;
	}
	if (service == SERVICE_DNS && links && !(healthy_links(config, p->family) & ~links & ~strangers_to_resolver(p)))
		return at_least;
	return links;
}

static __always_inline __u32 working_links(struct site *site, const struct packet *p)
{
	return healthy_but(site, failing_links(p), p->family);
}

/* Its copy was only to show whether it still lies. Without the agent, a repeated SYN overrules that. */
static __always_inline bool is_disbelieved(struct site *site, const struct race *race, const struct packet *answer,
					   __u32 liars)
{
	return contains(liars & ~race->picked, answer->link) && race->picked & healthy_links(site, answer->family) &&
	       (answer->has_agent || !race->retransmitted);
}

/* Returns the lying link among `entrants` that this one connection is to try, if any. */
static __always_inline __u32 claim_trial(struct site *site, __u32 entrants)
{
	struct activity *all = only_entry(&activity);
	__u32 link = entrants & site->distrust.on_trial, trial = site->distrust.trial;

	return link && all && __sync_lock_test_and_set(&all->trial, trial) != trial ? link : 0;
}
