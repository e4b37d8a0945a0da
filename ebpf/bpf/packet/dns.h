/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Reads as much of a DNS message as a race needs (RFC 1035, and RFC 6891 for OPT). */
#pragma once

#include "packet/udp_payload.h"

/* A name under ip6.arpa has 34, and the root. A query for a longer one is not raced. */
#define MAX_LABELS 40
#define MAX_LABEL 63
#define NAME_ROOM 256
#define TYPE_OPT 41

enum dns_flag {
	DNS_RESPONSE = 0x8000,
	DNS_OPCODE = 0x7800,
	DNS_AUTHORITATIVE = 0x0400,
	DNS_TRUNCATED = 0x0200,
	DNS_RECURSION_DESIRED = 0x0100,
	DNS_RECURSION_AVAILABLE = 0x0080,
	DNS_RCODE = 0x000f,
};

enum dns_rcode { RCODE_NO_ERROR = 0, RCODE_NO_SUCH_NAME = 3, RCODE_REFUSED = 5 };

struct dns_header {
	__be16 id;
	__be16 flags;
	__be16 questions;
	__be16 answers;
	__be16 authorities;
	__be16 additionals;
};

struct dns_message {
	struct dns_header header;
	struct reading question;
};

static __always_inline bool read_dns_header(struct __sk_buff *skb, const struct packet *p,
					    struct dns_message *message)
{
	message->question = (struct reading){ udp_payload_at(p) + sizeof(message->header), 0 };
	return message->question.at <= udp_end(p) && !LOAD(skb, udp_payload_at(p), message->header);
}

/* The slack lets the last word be read like any other. */
struct dns_question {
	__u64 words[2 * NAME_ROOM / 8 + 1];
	/* In memory the verifier treats this as unknown, and so checks each round only once. */
	volatile __u32 length;
};

MAP(question_room, PERCPU_ARRAY, __u32, struct dns_question, 1);

/* Hashes the name, whatever its case, with the type and the class. Returns false if it is bad. */
__noinline int read_question(struct __sk_buff *skb, const struct packet *p, struct dns_message *message)
{
	struct dns_question *room = only_entry(&question_room);
	__u32 available, label = 1, name;
	__u8 *bytes;

	if (!p || !message || !room || message->header.questions != bpf_htons(1))
		return false;
	bytes = (__u8 *)room->words;
	available = udp_end(p) - message->question.at;
	available = available < NAME_ROOM + sizeof(word) ? available : NAME_ROOM + sizeof(word);
	if (!available ||
	    bpf_skb_load_bytes(skb, message->question.at, bytes, bounded_size(available, 2 * NAME_ROOM)))
		return false;
	room->length = 0;
	for (int i = 0; i < MAX_LABELS && label && label <= MAX_LABEL && room->length < NAME_ROOM; i++) {
		label = bytes[bounded(room->length, NAME_ROOM)];
		room->length += 1 + label;
	}
	name = room->length;
	if (label || name + sizeof(word) > available)
		return false;
	message->question.at += name + sizeof(word);
	/* Four single bytes, as they may lie at any alignment. */
	for (__u32 i = 0; i < sizeof(word); i++)
		label = label << 8 | bytes[bounded(name + i, 2 * NAME_ROOM)];
	digest(&message->question, label);
	for (__u32 i = 0; i < NAME_ROOM / 8 && 8 * i < name; i++) {
		__u64 letters = bpf_be64_to_cpu(room->words[i]) | 0x2020202020202020;

		digest(&message->question, name - 8 * i >= 8 ? letters : letters >> 8 * (8 - name % 8) % 64);
	}
	return true;
}

/*
 * One question, and after it at most an OPT record. Any other record may be a signature, which a
 * server can accept only once, or a change to a zone. After read_dns_header().
 */
static __always_inline bool read_plain_query(struct __sk_buff *skb, const struct packet *p,
					     struct dns_message *query)
{
	const struct dns_header *header = &query->header;
	struct {
		__u8 name;
		__be16 type;
		__u8 limits_and_flags[6];
		__be16 length;
	} __attribute__((packed)) record;

	if (p->fragmented || skb->gso_size || header->flags & bpf_htons(DNS_RESPONSE | DNS_OPCODE) ||
	    header->answers || header->authorities || !read_question(skb, p, query))
		return false;
	if (!header->additionals)
		return query->question.at == udp_end(p);
	return header->additionals == bpf_htons(1) && !LOAD(skb, query->question.at, record) &&
	       !record.name && record.type == bpf_htons(TYPE_OPT) &&
	       query->question.at + sizeof(record) + bpf_ntohs(record.length) == udp_end(p);
}

/* Whether the server might have said more to another address. */
static __always_inline bool is_dns_refusal(const struct dns_header *answer)
{
	__u16 flags = bpf_ntohs(answer->flags), rcode = flags & DNS_RCODE;
	__u16 standing = flags & (DNS_RECURSION_DESIRED | DNS_RECURSION_AVAILABLE |
				  DNS_AUTHORITATIVE | DNS_TRUNCATED);

	if (!answer->questions || (rcode != RCODE_NO_ERROR && rcode != RCODE_NO_SUCH_NAME))
		return true;
	/* Some resolvers turn a stranger away with an empty answer, or a referral to the root. */
	return standing == DNS_RECURSION_DESIRED && rcode == RCODE_NO_ERROR && !answer->answers;
}
