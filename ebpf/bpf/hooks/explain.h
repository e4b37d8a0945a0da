/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What would become of a new flow, for `synrace explain`. It asks the functions that real packets
 * ask, in their order, and stops short of those that change anything.
 */
#pragma once

#include "hooks/bond.h"
#include "race/datagram.h"

static __always_inline struct shortlist explain_links(const struct packet *p, struct site *site,
						      const struct rule *rule, __u32 eligible)
{
	__u32 links = 0;

	if (p->owner.is_link_address)
		return (struct shortlist){ BASIS_OWN_ADDRESS, p->owner.links };
	if (p->kind == KIND_TCP && has_lost_family(site, p, rule))
		return (struct shortlist){ BASIS_LOST_FAMILY, 0 };
	if (!is_several(eligible))
		return (struct shortlist){ eligible ? BASIS_ONLY_LINK : BASIS_NO_LINK, eligible };
	if (p->kind == KIND_TCP && is_raced(rule->algorithm)) {
		/* Links that are believed dead get a copy too, but are not expected to win. */
		links = entrants_for(p, true) & eligible;
		return (struct shortlist){ is_several(links) ? BASIS_RACE : BASIS_AFFINITY, links };
	}
	if (p->kind == KIND_UDP && p->port[DESTINATION] == DNS_PORT && is_enabled(site, RACED_DNS))
		links = datagram_entrants(p, RACED_DNS);
	return links ? (struct shortlist){ BASIS_DNS_RACE, links } : shortlist_for(p, site, rule);
}

/* After find_rule(). */
__noinline int explain_choice(const struct packet *p, struct link_choice *choice)
{
	struct site *config = only_entry(&site);
	const struct rule *rule = p ? rule_of(p) : NULL;
	enum outcome by_bond = NEXT;
	struct shortlist list;

	if (!config || !rule || !choice)
		return 0;
	choice->rule = p->rule % MAX_RULES;
	if (rule->bonds && !p->owner.is_link_address) {
		choice->offered_to_bond = true;
		choice->is_for_hub = is_for_hub(p);
		if (has_bond(config) && !choice->is_for_hub)
			by_bond = try_bond(config, rule, p);
	}
	if (by_bond != NEXT) {
		choice->basis = by_bond == REDIRECT ? BASIS_BOND : BASIS_CONFINED_TO_BOND;
		return 0;
	}
	choice->eligible = best_of(config, racing_links(p), p);
	choice->remembered = recall_link(p, rule->affinity);
	list = explain_links(p, config, rule, choice->eligible);
	choice->basis = list.basis;
	choice->links = list.links;
	return 0;
}
