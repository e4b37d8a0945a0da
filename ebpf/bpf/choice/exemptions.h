/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Which flows must stay on the kernel's path, for their rule or for a firewall that needs every packet. */
#pragma once

#include "choice/rules.h"

/*
 * For an outbound packet that has passed the firewall. A rule's exemption lasts, because the mark that
 * it matched may have been set on the first packet alone.
 */
static __always_inline void screen_flow(struct __sk_buff *skb, const struct site *site, struct packet *p,
					struct flow *flow)
{
	__u32 screening = *(const volatile __u32 *)&site->screening;
	__u8 exemptions = flow->exemptions & BY_RULE;
	const struct rule *rule;

	if (flow->screening == screening)
		return;
	find_rule(skb, p);
	rule = rule_of(p);
	if (rule && rule->exempts)
		exemptions |= BY_RULE;
	if (site->exempting_fields &&
	    match_rules(skb, p, FIREWALL_BOOKS + site->rulebook, site->exempting_fields) < MAX_RULES)
		exemptions |= BY_FIREWALL;
	flow->exemptions = exemptions;
	*(volatile __u32 *)&flow->screening = screening;
}

/* After a change, a flow waits for screen_flow(). So a new limit holds from the next packet on. */
static __always_inline bool is_exempt(const struct site *site, const struct flow *flow)
{
	return flow->path != DIRECT && (flow->screening != site->screening || flow->exemptions);
}
