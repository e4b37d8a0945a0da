// SPDX-License-Identifier: MIT OR GPL-2.0
/* Runs the datapath's readers and writers of packets on libFuzzer's inputs, and checks what they promise. */
#include "helpers.h"
#include "packet/framing.h"
#include "packet/quic.h"
#include "packet/reset.h"
#include "packet/rewrite.h"
#include "packet/syn_options.h"

/* An input begins with this. The rest is the packet, from its IP header on. */
struct setting {
	struct address to;
	__u16 port;
	__u16 mtu;
	__u16 gso_size;
	__u8 linear; /* how much of the frame can be read in place; 0 for all */
	__u8 filler; /* zeroes after the packet, in eights: QUIC wants 1,200 bytes */
	__u8 padding;
	__u8 summing;
	__u8 family : 1, has_ethernet : 1, end : 1, owes_hop : 1, is_gso : 1, keeps_length : 1;
};

struct input {
	struct setting setting;
	const __u8 *packet;
	__u32 size;
};

/* A fresh copy of the input's frame, with `padding` after the packet. */
static struct __sk_buff arrive(const struct input *in, __u8 padding)
{
	const struct setting *with = &in->setting;
	__u32 length = in->size + 8 * with->filler, padded = with->padding % 32;
	struct __sk_buff skb = {
		.protocol = bpf_htons(with->family == IPV6 ? ETH_P_IPV6 : ETH_P_IP),
		.gso_size = with->is_gso ? with->gso_size : 0,
	};
	__u8 *ip = buffer + HEADROOM;

	unguard();
	memset(buffer, 0, HEADROOM + length);
	memcpy(ip, in->packet, in->size);
	memset(ip + length, padding, padded);
	/* Otherwise nearly every change of the input's size would end at the first check. */
	if (!with->keeps_length && length >= ip_header_size(with->family))
		((half *)ip)[1 + with->family] = bpf_htons(length - (with->family == IPV6 ? 40 : 0));
	frame.ip_at = with->has_ethernet ? ETH_HLEN : 0;
	frame.start = ip - frame.ip_at;
	frame.summing = with->summing % 2 ? COMPLETE : UNSUMMED;
	frame.nic_sum = sum_of(ip, length + padded);
	skb.len = frame.ip_at + length + padded;
	skb.data = (unsigned long)frame.start;
	skb.data_end = skb.data + (with->linear && with->linear < skb.len ? with->linear : skb.len);
	guard(&skb);
	return skb;
}

static struct packet blank(const struct __sk_buff *skb)
{
	return (struct packet){ .family = family_of(skb), .ip_at = frame.ip_at, .now = 1 };
}

static struct packet parsed(struct __sk_buff *skb)
{
	struct packet p = blank(skb);

	assert(parse(skb, &p) == NEXT);
	return p;
}

static void assert_read_alike(const struct packet *a, const struct packet *b)
{
	assert(!memcmp(a->address, b->address, sizeof(a->address)) && !memcmp(a->port, b->port, sizeof(a->port)));
	assert(a->kind == b->kind && a->protocol == b->protocol && a->fragmented == b->fragmented);
	assert(a->length == b->length && a->payload == b->payload && a->ttl == b->ttl && a->tos == b->tos);
	assert(a->transport_at == b->transport_at && a->checksum_at == b->checksum_at);
	assert(a->seq == b->seq && a->ack == b->ack && a->tcp_flags == b->tcp_flags && a->tcp_header == b->tcp_header);
}

/* What each checksum is off by. If no write changes that, a right one stays right, and a wrong one wrong. */
struct errors {
	__u32 ip;
	__u32 transport;
	__u32 nic;
};

static struct errors errors_of(const struct __sk_buff *skb, const struct packet *p)
{
	__u32 size = p->ip_at + p->length - p->transport_at, pseudo = 0;
	const __u8 *ip = frame.start + p->ip_at;
	struct errors errors = {};

	unguard();
	if (p->protocol != IPPROTO_ICMP)
		pseudo = (p->family == IPV6 ? sum_of(ip + 8, 32) : sum_of(ip + 12, 8)) +
			 bpf_htons(p->protocol) + bpf_htons(size);
	if (p->family == IPV4)
		errors.ip = sum_of(ip, p->transport_at - p->ip_at);
	if (p->kind == KIND_UDP && !*(half *)(frame.start + p->checksum_at))
		errors.transport = MODULUS; /* it has none, and must get none */
	else if (frame.summing == PARTIAL)
		errors.transport = minus(sum_of(frame.start + p->checksum_at, 2), pseudo);
	else if (p->checksum_at)
		errors.transport = (pseudo + sum_of(frame.start + p->transport_at, size)) % MODULUS;
	if (frame.summing == COMPLETE)
		errors.nic = minus(frame.nic_sum, sum_of(frame.start + frame.ip_at, skb->len - frame.ip_at));
	guard(skb);
	return errors;
}

static void assert_errors(const struct __sk_buff *skb, const struct packet *p, struct errors expected)
{
	struct errors errors = errors_of(skb, p);

	assert(errors.ip == expected.ip);
	assert(errors.transport == expected.transport);
	assert(errors.nic == expected.nic);
}

/* An address of the packet's family, as the agent would give one. */
static struct address new_address(const struct setting *with)
{
	struct address to = with->to;

	if (with->family == IPV4)
		set_ipv4(&to, words(&to)[3]);
	else
		to.octets[0] |= 0x20;
	return to;
}

static __u16 new_port(const struct setting *with, const struct packet *p)
{
	bool has_port = p->kind == KIND_TCP || p->kind == KIND_UDP ||
			p->kind == (with->end == SOURCE ? KIND_ECHO_REQUEST : KIND_ECHO_REPLY);

	return has_port ? with->port : p->port[with->end];
}

static void check_rewrite(struct __sk_buff *skb, struct packet p, const struct setting *with)
{
	struct errors before = errors_of(skb, &p);
	struct address to = new_address(with);
	struct packet expected = p, found;

	p.owes_hop = with->owes_hop && p.ttl > 1;
	expected.ttl -= p.owes_hop;
	expected.address[with->end] = to;
	expected.port[with->end] = new_port(with, &p);
	assert(rewrite(skb, &p, with->end, &to, expected.port[with->end]) == NEXT);
	found = parsed(skb);
	assert_read_alike(&found, &expected);
	assert_errors(skb, &found, before);
}

static void check_quote(struct __sk_buff *skb, const struct packet *error, const struct setting *with)
{
	struct errors outer = errors_of(skb, error), inner;
	struct address to = new_address(with);
	struct packet quote, found;
	__u16 port;

	if (parse_quote(skb, error, &quote) != NEXT || quote.kind > KIND_PORTLESS)
		return;
	assert(quote.ip_at + quote.length == error->ip_at + error->length);
	inner = errors_of(skb, &quote);
	port = new_port(with, &quote);
	assert(rewrite_quote(skb, &quote, with->end, &to, port) == NEXT);
	quote.address[with->end] = to;
	quote.port[with->end] = port;
	assert(parse_quote(skb, error, &found) == NEXT);
	assert_read_alike(&found, &quote);
	assert_errors(skb, error, outer);
	assert_errors(skb, &quote, inner);
}

static void check_mss(struct __sk_buff *skb, struct packet p, const struct setting *with)
{
	struct errors before = errors_of(skb, &p);
	__u32 mtu = with->mtu | 128, wanted;
	struct packet found;

	read_syn_options(skb, &p);
	wanted = p.mss;
	assert(!p.mss_at || p.mss_at + 2 <= p.transport_at + p.tcp_header);
	assert(fit_mss(skb, &p, wanted, mtu) == NEXT);
	found = parsed(skb);
	read_syn_options(skb, &found);
	assert_read_alike(&found, &p);
	assert(found.mss == p.mss && found.mss <= wanted);
	assert(found.mss + ip_header_size(p.family) + sizeof(struct tcphdr) <= mtu);
	assert_errors(skb, &found, before);
}

static void check_reset(struct __sk_buff *skb, const struct packet *p)
{
	struct packet reset;

	/* It leaves by an interface, where the sum of a receiving NIC means nothing. */
	if (frame.summing == COMPLETE)
		frame.summing = UNSUMMED;
	if (answer_with_reset(skb, p, INBOUND, LOST_RACE) < BOUNCED)
		return;
	reset = parsed(skb);
	assert(reset.tcp_flags == RST && reset.seq == p->ack && !reset.payload);
	assert(reset.ip_at + reset.length == skb->len);
	for (int end = SOURCE; end <= DESTINATION; end++)
		assert(same_address(&reset.address[end], &p->address[!end]) && reset.port[end] == p->port[!end]);
	assert_errors(skb, &reset, (struct errors){});
}

/* All that a race takes from a datagram. */
struct meaning {
	__u32 is_query, is_refusal, question, is_initial, connection_id, is_addressed;
};

static struct meaning meaning_of(struct __sk_buff *skb, const struct packet *p)
{
	struct meaning meaning = {};
	struct dns_message message;
	struct reading initials = {};

	if (read_dns_header(skb, p, &message)) {
		struct dns_message answer = message;

		meaning.is_query = read_plain_query(skb, p, &message);
		meaning.is_refusal = is_dns_refusal(&answer.header);
		if (read_question(skb, p, &answer)) {
			assert(answer.question.at <= udp_end(p));
			meaning.question = answer.question.hash;
		}
		assert(!meaning.is_query || meaning.question == message.question.hash);
	}
	meaning.is_initial = has_only_initials(skb, p, &initials);
	meaning.connection_id = meaning.is_initial ? initials.hash : 0;
	meaning.is_addressed = is_addressed_to(skb, p, meaning.connection_id);
	return meaning;
}

/* Ethernet's padding is no part of the datagram. */
static void check_datagram(struct __sk_buff *skb, const struct packet *p, const struct input *in)
{
	struct meaning first = meaning_of(skb, p), second;
	struct __sk_buff again = arrive(in, 0xff);

	/* The IP header may count some of it in. */
	if (p->length > in->size + 8 * in->setting.filler)
		return;
	second = meaning_of(&again, p);
	assert(!memcmp(&first, &second, sizeof(first)));
}

int LLVMFuzzerTestOneInput(const __u8 *bytes, size_t size)
{
	struct packet p, general;
	struct __sk_buff skb;
	struct input in;

	if (size < sizeof(in.setting) || size > MAX_FRAME / 2)
		return 0;
	memcpy(&in.setting, bytes, sizeof(in.setting));
	in.packet = bytes + sizeof(in.setting);
	in.size = size - sizeof(in.setting);
	skb = arrive(&in, 0);
	p = general = blank(&skb);
	if (parse(&skb, &p) != NEXT)
		return 0;
	assert(p.transport_at <= p.ip_at + p.length && p.ip_at + p.length <= skb.len);
	assert(!starts_with_ip_header(&skb) || p.length == skb.len);
	/* The shortcut for plain packets agrees with the general parser. */
	assert(parse_any(&skb, &general) == NEXT);
	assert_read_alike(&p, &general);
	if (in.setting.summing % 4 == 2 && p.kind <= KIND_UDP && !p.fragmented)
		frame.summing = PARTIAL;
	if (p.kind == KIND_ICMP_ERROR)
		check_quote(&skb, &p, &in.setting);
	if (p.tcp_flags & SYN)
		check_mss(&skb, p, &in.setting);
	check_rewrite(&skb, p, &in.setting);
	p = parsed(&skb);
	if (p.kind == KIND_TCP)
		check_reset(&skb, &p);
	if (p.kind == KIND_UDP)
		check_datagram(&skb, &p, &in);
	return 0;
}
