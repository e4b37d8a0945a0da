/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Finds a new flow's rule. Each field of the packet is looked up once, and gives the set of rules
 * that it satisfies; the first rule in all the sets applies. So 1,000 rules cost as much as one.
 */
#pragma once

#include "table/admission.h"

#define LOOPBACK_IFINDEX 1
#define RULE_WORDS (MAX_RULES / 64)

/* Leaves in `candidates` only the rules that the packet satisfies in this field. */
__noinline int narrow_rules(struct __sk_buff *skb, const struct packet *p, __u32 book,
			    enum match_field field)
{
	struct match_key key = { 8 * (sizeof(key) - sizeof(key.length)), book, field, {} };
	struct rule_set *left = only_entry(&candidates), *satisfied;

	if (!p || !left)
		return 0;
	if (field <= MATCH_DESTINATION) {
		/* The family follows the field, or ::/0 would take in IPv4's mapped addresses. */
		key.value[0] = p->family;
		__builtin_memcpy(&key.value[2], &p->address[bounded(field, 2)], sizeof(struct address));
	} else if (field == MATCH_PORT || field == MATCH_SOURCE_PORT) {
		__u16 port = field == MATCH_PORT ? p->port[DESTINATION] : p->port[SOURCE];

		/* A ping's identifier is no port. */
		port = p->kind <= KIND_UDP ? port : 0;
		key.value[0] = port >> 8;
		key.value[1] = port;
	} else if (field == MATCH_LAN) {
		__be32 ifindex = bpf_htonl(skb->ingress_ifindex ?: LOOPBACK_IFINDEX);

		__builtin_memcpy(key.value, &ifindex, sizeof(ifindex));
	} else if (field == MATCH_MAC) {
		const struct host *host = host_at(&p->address[SOURCE]);

		if (host)
			__builtin_memcpy(key.value, host->mac, sizeof(host->mac));
	} else if (field == MATCH_PROTOCOL) {
		key.value[0] = p->protocol;
	} else if (field == MATCH_DSCP) {
		key.value[0] = p->tos >> 2;
	} else {
		key.value[0] = skb->mark >> 8 * (field - MATCH_MARK);
	}
	satisfied = bpf_map_lookup_elem(&matches, &key);
	if (satisfied)
		for (int i = 0; i < RULE_WORDS; i++)
			left->words[i] &= satisfied->words[i];
	return 0;
}

/* Returns the first rule of the book that matches, or MAX_RULES. */
__noinline int match_rules(struct __sk_buff *skb, const struct packet *p, __u32 book, __u32 fields)
{
	struct rule_set *left = only_entry(&candidates);

	if (!p || !left)
		return 0;
	__builtin_memset(left, 0xff, sizeof(*left));
	for (__u32 field = 0; field < MATCH_FIELDS; field++)
		if (contains(fields, field))
			narrow_rules(skb, p, book, field);
	for (int i = 0; i < RULE_WORDS; i++)
		if (left->words[i])
			return 64 * i + lowest_bit(left->words[i]);
	return MAX_RULES;
}

/* Sets the packet's `rule`. The last rule of a book holds the defaults, and matches everything. */
static __always_inline void find_rule(struct __sk_buff *skb, struct packet *p)
{
	struct site *config = only_entry(&site);
	struct rulebook *book;
	__u32 index;

	if (!config || p->has_rule)
		return;
	index = config->rulebook;
	p->has_rule = true;
	p->rule = index * MAX_RULES;
	book = bpf_map_lookup_elem(&rules, &index);
	if (book && book->fields)
		p->rule += match_rules(skb, p, index, book->fields) & (MAX_RULES - 1);
}

/* After find_rule(). */
static __always_inline struct rule *rule_of(const struct packet *p)
{
	__u32 index = p->rule / MAX_RULES;
	struct rulebook *book = bpf_map_lookup_elem(&rules, &index);

	return book ? &book->rules[bounded(p->rule, MAX_RULES)] : NULL;
}

/* 0 for the defaults. */
__noinline int label_of(const struct packet *p)
{
	__u32 index = p ? p->rule / MAX_RULES : 0;
	struct rule_labels *book = bpf_map_lookup_elem(&rule_labels, &index);

	return p && book ? book->ids[bounded(p->rule, MAX_RULES)] : 0;
}

static __always_inline bool has_addresses_to_itself(const struct packet *p)
{
	__u32 id = label_of(p);
	const struct label *label = bpf_map_lookup_elem(&labels, &id);

	return label && label->is_for_one_host;
}
