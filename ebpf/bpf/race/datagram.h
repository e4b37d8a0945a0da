/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What races of DNS queries and of QUIC Initials share. Their flow is opened like any other, on the
 * link that it would have without a race, which claims its port on every link.
 *
 * A race of several links does not tell the agent that they were asked: a QUIC server answers only
 * one address, and a resolver may serve only one.
 */
#pragma once

#include "choice/datagram.h"
#include "forward/deliver.h"
#include "race/election.h"

static __always_inline bool is_enabled(const struct site *site, const enum raced_protocol protocol)
{
	return contains(site->raced_protocols, protocol);
}

/*
 * Returns the links on which to race the packet, or 0 if it is not raced. A race of one, which is
 * not counted, keeps it off a handicapped or demoted link. After find_rule().
 */
__noinline int datagram_entrants(const struct packet *p, __u32 protocol)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	__u32 links, winner;

	if (!config || !rule || !is_raced(rule->algorithm))
		return 0;
	/* Every query is a new race, so racing any would spread the host over the links. */
	if (protocol == RACED_DNS && has_strict_affinity(rule))
		return 0;
	links = racing_links(p);
	/*
	 * A modem that has lost its line may answer queries itself, and a QUIC flow would leave a
	 * dead link in the middle of its handshake. Only the agent keeps this knowledge fresh.
	 */
	if (protocol == RACED_QUIC || p->has_agent)
		links = best_of(config, links, p);
	links = links & ~(rule->algorithm == ADAPTIVE ? config->demoted : config->distrust.lying) ?: links;
	/* No datagram is held for a head start. */
	links &= ~behind(config->less_handicapped, links);
	/* Without the agent, a link that was left out may be the only one that works. */
	winner = protocol == RACED_QUIC && !p->has_agent ? last_winner_for(p) : 0;
	return winner & ~links ? 0 : links;
}

/* A flow needs no race to use its own link, which is given as a set. */
static __always_inline __u32 unless_only(__u32 links, __u32 own_link)
{
	return links == own_link ? 0 : links;
}

static __always_inline struct race new_datagram_race(struct site *site, const struct packet *p,
						     __u32 entrants, __u32 subject,
						     const enum raced_protocol protocol)
{
	struct race race = new_race(site, p, entrants, now_us());

	race.subject = subject;
	if (is_several(entrants))
		TALLY(datagram_races[protocol]);
	else
		note_asked(one_of(entrants, 0), p->family, protocol == RACED_DNS ? SERVICE_DNS : SERVICE_UDP, NULL);
	return race;
}

/* For a good answer. Returns whether it is the first. */
static __always_inline bool wins(struct race *race, const struct packet *p,
				 const enum raced_protocol protocol)
{
	__u32 link = bounded(p->link, MAX_LINKS);

	record(race, ANSWERED, p);
	if (!elect(race, link))
		return false;
	if (is_several(race->entrants))
		TALLY(datagram_wins[protocol][link]);
	else
		note_heard(link, p->family, protocol == RACED_DNS ? SERVICE_DNS : SERVICE_UDP);
	return true;
}
