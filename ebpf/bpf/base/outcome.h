/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What becomes of a packet. Every step returns an outcome, and only a hook makes a verdict of it. */
#pragma once

#include <linux/pkt_cls.h>

#include "base/maps.h"

/* The last three have an `enum reason` added, which is counted. */
enum outcome {
	NEXT, /* this step has gone well, or had no say: take the next one */
	PASS, /* to the kernel, or to the interface's other programs */
	REDIRECT,
	PASSED = 1 * MAX_REASONS,  /* it may not be ours, and we cannot read it */
	DROPPED = 2 * MAX_REASONS,
	BOUNCED = 3 * MAX_REASONS, /* it has been turned into the RST that answers it */
};

/* The verifier wants checks for NULL that cannot fail. */
#define IMPOSSIBLE (DROPPED + REWRITE_FAILED)

/* Takes a step, and returns its outcome unless that is NEXT. */
#define TRY(step)                         \
	do {                              \
		enum outcome of = (step); \
		if (of != NEXT)           \
			return of;        \
	} while (0)

static __always_inline enum reason reason_of(enum outcome outcome)
{
	return bounded(outcome, MAX_REASONS);
}

static __always_inline int verdict_of(enum outcome outcome)
{
	if (outcome >= DROPPED)
		TALLY(drops[reason_of(outcome)]);
	else if (outcome >= PASSED)
		TALLY(passes[reason_of(outcome)]);
	if (outcome == REDIRECT || outcome >= BOUNCED)
		return TC_ACT_REDIRECT;
	/* Unlike TC_ACT_OK, this lets the interface's other programs run. */
	return outcome >= DROPPED ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

static __always_inline enum outcome redirect(__u32 ifindex, __u64 flags)
{
	bpf_redirect(ifindex, flags);
	return REDIRECT;
}

/*
 * A packet that we redirect meets our program on the other interface. The note says what is left
 * to do there. It travels in tc_index, because skb->mark belongs to the user.
 */
enum note {
	NOTE_DONE = 0x5ac0,
	NOTE_RESOLVE,       /* have the kernel find the gateway's MAC */
	NOTE_CHECK,         /* it may have */
	NOTE_LEARN,         /* it has: remember it */
	NOTE_FOR_CONNTRACK, /* our own, and not to leave the router */
	NOTE_NO_LEASE,      /* on its way to a LAN, where there is nothing to learn from it */
	NOTE_ALIGNED,       /* it has come in once more, so that it starts with its IP header */
	NOTE_LEFT = 0x5b00, /* by a link, whose number packet/stacking.h adds */
};

static __always_inline bool take_note(struct __sk_buff *skb, enum note note)
{
	if (skb->tc_index != note)
		return false;
	skb->tc_index = 0;
	return true;
}
