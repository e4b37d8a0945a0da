/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Takes the place of libbpf's header. helpers.h defines those that the parsers call. */
#pragma once

#include <linux/bpf.h>

#define __uint(name, value) int(*name)[value]
#define __type(name, type) typeof(type) *name
#define SEC(name)
/* Each function keeps its own line in the report of coverage. */
#undef __always_inline
#define __always_inline inline
#define __noinline

void *bpf_map_lookup_elem(void *map, const void *key);
long bpf_map_update_elem(void *map, const void *key, const void *value, __u64 flags);
__u64 bpf_ktime_get_ns(void);
__u64 bpf_ktime_get_coarse_ns(void);
__u64 bpf_jiffies64(void);
long bpf_redirect(__u32 ifindex, __u64 flags);
long bpf_skb_load_bytes(struct __sk_buff *skb, __u32 at, void *to, __u32 size);
long bpf_skb_load_bytes_relative(struct __sk_buff *skb, __u32 at, void *to, __u32 size, __u32 header);
long bpf_skb_store_bytes(struct __sk_buff *skb, __u32 at, const void *from, __u32 size, __u64 flags);
long bpf_skb_pull_data(struct __sk_buff *skb, __u32 size);
long bpf_skb_change_tail(struct __sk_buff *skb, __u32 size, __u64 flags);
long bpf_skb_vlan_pop(struct __sk_buff *skb);
long bpf_l3_csum_replace(struct __sk_buff *skb, __u32 at, __u64 from, __u64 to, __u64 flags);
long bpf_l4_csum_replace(struct __sk_buff *skb, __u32 at, __u64 from, __u64 to, __u64 flags);
__s64 bpf_csum_update(struct __sk_buff *skb, __u32 sum);
