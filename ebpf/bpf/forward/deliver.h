/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The last step in each direction: translate, and let the packet go. */
#pragma once

#include "forward/transmit.h"
#include "packet/rewrite.h"
#include "packet/syn_options.h"
#include "table/fragments.h"
#include "table/flows.h"

/* A packet's fate, copied out of its flow, which may end before the packet has left. */
struct translation {
	struct address address;
	__u8 lan_mac[6]; /* these three are for an inbound packet that goes past netfilter */
	__u8 is_direct;
	__u8 lan;
	__u16 port;
	__u8 link;
};

__noinline enum outcome translate_out(struct __sk_buff *skb, struct packet *p, const struct translation *to,
				      __u32 mss)
{
	struct site *config = only_entry(&site);

	if (!p || !to || !config)
		return IMPOSSIBLE;
	if (p->fragmented && p->kind != KIND_LATER_FRAGMENT)
		remember_fragment(p, OUTBOUND, &to->address, to->link);
	TRY(fit_mss(skb, p, mss, link_at(config, to->link)->port.mtu));
	return rewrite(skb, p, SOURCE, &to->address, to->port);
}

/* For a packet that is not a flow's own. */
__noinline enum outcome send_out(struct __sk_buff *skb, struct packet *p, const struct translation *to)
{
	if (!p || !to)
		return IMPOSSIBLE;
	if (p->tcp_flags & SYN)
		read_syn_options(skb, p);
	TRY(translate_out(skb, p, to, p->mss));
	return transmit(skb, p, to->link);
}

/* For a source that the link owns. */
static __always_inline enum outcome send_untranslated(struct __sk_buff *skb, struct packet *p, __u32 link)
{
	struct translation same = { .address = p->address[SOURCE], .port = p->port[SOURCE], .link = link };

	return send_out(skb, p, &same);
}

static __always_inline enum outcome leave_by(struct packet *p, const struct flow *flow, __u32 links, __u32 keepers)
{
	p->whence = OWN_ADDRESS;
	p->public = flow->label;
	p->exits = links;
	p->keepers = keepers;
	return NEXT;
}

static __always_inline enum outcome leave_by_own_link(struct site *site, struct packet *p, const struct flow *flow)
{
	p->exits = 1 << bounded(flow->link, MAX_LINKS);
	p->keepers = ALL_LINKS;
	p->whence = whence_of(site, flow, p->family);
	p->public = flow->alias;
	return NEXT;
}

static __always_inline const struct address *kept_address(struct site *site, const struct packet *p, __u32 link)
{
	const struct alias *alias = p->whence == ALIAS_ADDRESS ? live_alias(p->public) : NULL;

	if (p->whence == OWN_ADDRESS)
		return &p->address[SOURCE];
	if (p->whence >= FORMER_ADDRESS)
		return &source_at(site, link, p->family, p->whence)->address;
	return alias ? &alias->address : &uplink_at(site, link, p->family)->address;
}

/* `kept` is the host's own address, unless the packet leaves by its flow's own link. */
__noinline int address_copy(const struct packet *p, const struct address *kept, struct translation *to)
{
	struct site *config = only_entry(&site);

	if (p && kept && to && config)
		to->address = contains(p->keepers, to->link) ? *kept :
							       *address_on(config, kept, p->public, to->link, p->family);
	return 0;
}

/* Sends a flow's packet on each of its `exits`, with that link's source address and MSS. */
__noinline enum outcome fan_out(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct translation to = {};
	struct address kept;
	__u32 links, last, mss;

	if (!p || !config)
		return IMPOSSIBLE;
	links = p->exits;
	/* Our routes may have been removed: the flow goes on, where it was. */
	if (links != 1u << p->link)
		p->steered = true;
	if (p->steered)
		links &= usable_links(config, p->family);
	if (!links)
		return DROPPED + LINK_DOWN;
	to.port = p->key.wan_port;
	mss = p->mss;
	/* The original needs no copy and no redirect if it stays on the link it was routed to. */
	last = one_of(links, p->link);
	kept = *kept_address(config, p, last);
	for (__u32 turn = 1; turn <= MAX_LINKS; turn++) {
		__u32 link = (last + turn) % MAX_LINKS;

		if (!contains(links, link))
			continue;
		to.link = link;
		address_copy(p, &kept, &to);
		TRY(translate_out(skb, p, &to, mss));
		if (turn < MAX_LINKS)
			transmit_copy(skb, config, p, link);
	}
	return transmit(skb, p, last);
}

static __always_inline bool is_direct_flow(const struct site *site, const struct flow *flow)
{
	return flow->path == DIRECT && site->skips_netfilter && flow->lan != NO_LAN;
}

static __always_inline struct translation to_lan(const struct site *site, const struct flow *flow)
{
	struct translation to = {
		.address = flow->lan_address,
		.is_direct = is_direct_flow(site, flow),
		.lan = flow->lan,
		.port = flow->lan_port,
	};

	copy_mac(to.lan_mac, flow->lan_mac);
	return to;
}

__noinline int remember_inbound_fragment(const struct packet *first, const struct translation *to)
{
	struct fragment *fate;
	bool was_awaited;

	if (!first || !to)
		return 0;
	was_awaited = has_early_fragments(first);
	fate = remember_fragment(first, INBOUND, &to->address, first->link);
	if (fate) {
		fate->lan = to->lan;
		copy_mac(fate->lan_mac, to->lan_mac);
		fate->is_direct = to->is_direct;
	}
	/* If the address stays, the kernel has the early ones where they belong. */
	if (was_awaited && (to->is_direct || !same_address(&to->address, &first->address[DESTINATION])))
		publish(fragment_event(FIRST_FRAGMENT, first));
	return 0;
}

__noinline enum outcome send_in(struct __sk_buff *skb, struct packet *p, struct translation *to)
{
	struct site *config = only_entry(&site);
	const struct port *lan;

	if (!p || !to || !config)
		return IMPOSSIBLE;
	lan = lan_at(config, to->lan);
	to->is_direct = to->is_direct && lan->ifindex && can_be_forwarded(skb, p, lan->mtu);
	p->owes_hop = to->is_direct;
	if (p->fragmented && p->kind != KIND_LATER_FRAGMENT)
		remember_inbound_fragment(p, to);
	/* The client's segments will have to fit our routes, which have the smallest link's MTU. */
	if (p->tcp_flags & SYN)
		read_syn_options(skb, p);
	TRY(fit_mss(skb, p, p->mss, config->route_mtu[bounded(p->family, 2)]));
	TRY(rewrite(skb, p, DESTINATION, &to->address, to->port));
	if (!to->is_direct)
		return PASS;
	TRY(address_frame(skb, p, to->lan_mac, lan->mac));
	skb->tc_index = NOTE_DONE;
	return redirect(lan->ifindex, 0);
}
