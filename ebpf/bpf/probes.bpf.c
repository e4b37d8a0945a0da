// SPDX-License-Identifier: MIT OR GPL-2.0
/*
 * One program for each thing that the datapath needs of the kernel. The agent loads them, and never
 * runs them, to name what is missing. A version would not tell, as distributions backport features.
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

SEC("classifier")
int programs(struct __sk_buff *skb)
{
	return skb->len;
}

SEC("classifier")
int helpers(struct __sk_buff *skb)
{
	return bpf_jiffies64() + bpf_ktime_get_coarse_ns() + bpf_redirect_neigh(skb->ifindex, NULL, 0, 0);
}

SEC("classifier")
int atomics(struct __sk_buff *skb)
{
	volatile __u64 word = skb->len;

	return __sync_fetch_and_or(&word, 1) + __sync_val_compare_and_swap(&word, 1, 2);
}

__noinline int read_memory(const __u32 *word)
{
	return word ? *word : 0;
}

SEC("classifier")
int pointers(struct __sk_buff *skb)
{
	__u32 word = skb->len;

	return read_memory(&word);
}

__noinline int read_context(struct __sk_buff *skb)
{
	return skb->len;
}

SEC("classifier")
int contexts(struct __sk_buff *skb)
{
	return read_context(skb) + 1;
}
