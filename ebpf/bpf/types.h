/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What the datapath shares with the agent. common/ generates its Rust types from this file. */
#pragma once

#include <linux/types.h>
#include <stdbool.h>

#define MAX_LINKS 8
#define MAX_LANS 32
#define MAX_SOURCES 4 /* of one uplink */
#define ALL_LINKS 0xff
#define MAX_RULES 1024
#define MAX_RULE_LABELS 4096
#define MAX_ALIASES 4096
#define MAX_NAME 64
#define POOL_SHARES 4096
#define BY_BOND MAX_LINKS /* in place of a link */
#define MAX_REASONS 32
#define NO_LAN 0xff
#define BOND_CLASSES 4
#define MAX_HUB_ADDRESSES 32
#define MAX_FLOW_UPDATES 64 /* in one call */
#define DNS_PORT 53
#define CLOSED_SECONDS 60 /* as Linux's TIME_WAIT, so a port rests while the server remembers it */
#define PROBE_ID 9747 /* the identifier of the agent's pings, and the source port of its other probes */
#define PROBE_ISN 0x5ace0000 /* a TCP probe adds its number to this, */
#define PROBE_PORT 33434     /* and a UDP probe to this, where traceroute too expects no service */
#define PROBE_PORTS 64
#define MAX_PEERS 8
#define HOP_CHECK_MS 250     /* between checks of a gateway's MAC against the neighbour table */
#define NEXT_TO_NOTHING 2048 /* bytes: room for a redirect or a TLS alert, and too few for a certificate */

/* A resolver's answer can take many round trips of its own, where a SYN-ACK takes one. */
#define REFUSAL_WAIT_FACTOR 8

/* A bit for each link. */
typedef __u8 link_set;

enum family { IPV4, IPV6 };
enum direction { OUTBOUND, INBOUND };

/* What a link may fail at while it carries the rest. */
enum service { SERVICE_TCP, SERVICE_UDP, SERVICE_DNS, SERVICE_OTHER, SERVICES };

/* IPv4 is stored as ::ffff:a.b.c.d, so that one table serves both families. */
struct address {
	__u8 octets[16];
} __attribute__((aligned(8)));

/*
 * The key holds neither the LAN's address nor the link's, so both directions find the same entry,
 * and one insertion claims the port on every link. Ports are in host order, for bpftool's readers.
 * A flow that finds no port so may still claim one on a single alias, and then has that alias's ID.
 */
struct flow_key {
	struct address remote_address;
	__u16 remote_port;
	__u16 wan_port;
	__u8 protocol;
	__u8 unused;
	__u16 alias;
};

enum flow_state {
	RACING,      /* no link has won yet */
	OPENING,     /* TCP: the client has yet to acknowledge. Others: no reply yet. */
	ESTABLISHED,
	CLOSING,     /* one side has sent its FIN */
	CLOSED,      /* kept a while for the last ACK and retransmissions */
} __attribute__((packed));

enum algorithm {
	RACE,
	ADAPTIVE,
	FAILOVER,
	RANDOM,
	ROUND_ROBIN,
	WEIGHTED,
	EPSILON_GREEDY, /* the three bandits differ only in the odds that the agent gives */
	UCB,
	THOMPSON,
} __attribute__((packed));

enum affinity { BY_FLOW, SOFT, BY_PAIR, BY_CLIENT } __attribute__((packed));

enum udp_races {
	RACES_NOTHING,
	RACES_QUERIES,
	RACES_INITIALS,
	RACED_INITIALS, /* the flow has its link, but losers may still answer */
} __attribute__((packed));

enum flow_path {
	STEERED,   /* through the firewall, and then by our routes */
	UNSTEERED, /* the kernel chose its way, perhaps to the modem itself */
	DIRECT,    /* past netfilter, under `skip_netfilter` */
} __attribute__((packed));

#define NO_WINNER 0xffffffff
#define ALL_REFUSED 0xfffffffe

/* Where each set of links lies in a race's `answers`. */
enum answer {
	ANSWERED = 0,
	HAS_REFUSED = 8,
	HAS_STALE_SOCKET = 16, /* its server still remembers an earlier connection */
};

/* Of a SYN, a DNS query or a QUIC Initial. The times are of CLOCK_MONOTONIC, and wrap. */
struct race {
	__u32 started_us;
	__u32 first_refusal_us;
	__u32 winner;
	__u32 answers;
	__u32 subject;      /* a hash of what a datagram's answer must repeat, or the winning SYN-ACK's ISN */
	link_set entrants;  /* none if the flow has had no race */
	link_set owners;    /* the links on which the source stays as it is */
	link_set picked;    /* the entrants that were believed to work when it began */
	__u8 retransmitted; /* so an answer times nothing (Karn's rule) */
};

/* What a flow has to give back. Whichever CPU clears a bit does that, so it happens once. */
enum resource {
	TABLE_ENTRY = 1,
	HOST_SHARE = 2,  /* it counts among its host's flows */
	ADMISSION = 4,   /* it counts toward `max_flows`, and no flood can displace it */
	QUEUE_SLOT = 8,  /* it is in `transients` */
	CACHE_SLOT = 16, /* for its outbound packets; the next bit is for inbound ones */
	USED_FAST_PATH = 64, /* so conntrack has to be told if it is reset */
	RECORDED = 128,
	KILLED = 256, /* so its server is reset too */
};

/* Why a flow stays on the kernel's path. */
enum exemption {
	BY_RULE = 1,     /* `fast_path = false` */
	BY_FIREWALL = 2, /* one of its rules needs every packet */
};

/* Up to `race`, the fields lie where layout 1 had them. */
struct flow {
	struct address lan_address;
	__u16 lan_port;
	__u8 link;
	enum flow_state state;
	__u8 link_epoch;
	__u8 keeps_address; /* the source is the link's own, so it is not translated */
	__u8 offloaded;
	__u8 lan;
	__u32 leased_at[2]; /* by direction, in jiffies */
	__u32 client_seq;   /* these three lag by less than SEQUENCE_STEP */
	__u32 client_ack;
	__u32 server_ack;
	__u8 lan_mac[6];
	__u8 awaits_loss; /* the agent wants to hear of the next one */
	link_set choices; /* its rule's links; it leaves for any of them that outranks its own */
	__u32 last_seen;  /* seconds of CLOCK_MONOTONIC */
	__u32 client_isn;
	__u16 syn_payload;
	__u8 reported; /* the agent hears of its race and its end, or of its DNS answers */
	enum flow_path path;
	__u8 sent_fin[2];
	enum algorithm algorithm;
	enum affinity affinity;
	__u8 confined; /* its rule allows no fallback */
	enum udp_races races;
	__u16 latest_query; /* its DNS ID, as on the wire */
	struct race race;
	__u32 resources;
	__u32 ticket;     /* its place in `transients` */
	__u32 screening;  /* the site's, when `exemptions` was worked out */
	__u8 exemptions;
	__u8 unused;
	__u16 label; /* of its rule */
	__u64 packets[2]; /* by direction; the fast path adds its own when a lease ends */
	__u64 bytes[2];   /* from the IP header on */
	__u32 started_at; /* in seconds */
	__u16 started_ms;
	__u16 alias; /* the tag of its public address, unless that is the link's own */
};

/* A flow as it was when it ended. */
struct record {
	struct flow_key key;
	struct flow flow;
	__u64 at_ns;
};

struct usage_key {
	struct address host;
	__u64 link;
};

/* Of the flows that have left the table. */
struct usage {
	__u64 bytes[2];
};

/* One of a link's further public addresses. It stays when it is removed, for its flows' records. */
struct alias {
	struct address address;
	__u16 tag; /* its ID, plus MAX_ALIASES for each earlier use of that */
	__u8 link;
	__u8 is_in_use;
	__u8 unused[4];
};

/* Each LAN address falls into one share, and so keeps one alias. */
struct pool {
	__u16 tags[POOL_SHARES];
};

/* What flows refer to a rule by. Unlike the rule's place, it lasts through a reload. */
struct label {
	char name[MAX_NAME];
	__u16 aliases[2][MAX_LINKS]; /* its `public_address`, as tags */
	__u8 is_for_one_host;        /* which then has those addresses' ports to itself */
	__u8 is_in_use;
};

struct rule_labels {
	__u16 ids[MAX_RULES];
};

/* A place in the queue of flows that a newer one may displace. */
struct transient {
	struct flow_key key;
	__u32 ticket;
	__u32 unused;
};

/* What the fast path does to one direction's packets. */
struct action {
	struct address address;
	__u8 lan_mac[6];
	__u16 port; /* as on the wire */
	__u32 leased_at;
	__u32 seq;
	__u32 ack;
	__u16 address_change; /* what these two add to a checksum */
	__u16 port_change;
	__u16 generation;
	__u8 link;
	__u8 lan;
	__u8 whence; /* its address on the link, as table/sources.h says */
	__u8 awaits_loss;
	__u8 step_bits; /* the flow is told when `seq` or `ack` changes above so many bits */
	__u8 unused;
};

/* One cache line. */
struct cached_flow {
	struct action action;
	__u64 seal;
	__u64 traffic; /* the packets and bytes that the flow has yet to be told of */
};

/* A LAN address. The counts wrap, and their difference is its number of open flows. */
struct host {
	__u32 opened;
	__u32 ended;
	__u32 refusal_told_at; /* in seconds, like the next */
	__u32 forwarded_at;    /* `forwards` has had no news of it since */
	__u32 lan_ifindex;  /* the routes led there, */
	__u32 checked_at;   /* at this time in jiffies */
	__u8 mac[6];        /* only while a rule asks for it */
	__u8 unused[2];
};

enum raced_protocol { RACED_DNS, RACED_QUIC, RACED_PROTOCOLS };

struct datagram_race_key {
	struct flow_key flow;
	__u16 query; /* the DNS ID, as on the wire; 0 for QUIC */
	__u8 unused[6];
};

/* On which links a DNS server serves us. Its key is its address. */
struct resolver {
	__u32 last_seen; /* its latest real answer over UDP */
	link_set served;
	link_set tried;
	__u8 unused[2];
};

struct mapping_key {
	__u16 wan_port;
	__u8 protocol;
	__u8 family;
};

/* Ties a LAN socket to one link and one port, whatever it sends to (RFC 4787). */
struct mapping {
	struct address lan_address;
	__u16 lan_port;
	__u8 link;
	link_set choices; /* as in a flow */
	__u32 last_seen;
};

/* For `affinity = "client"` the destination is all zeroes. */
struct pair_key {
	struct address source;
	struct address destination;
};

struct remembered_link {
	__u32 last_seen;
	__u8 link;
	enum affinity affinity;
	__u8 has_call; /* so `calls` is worth a look */
	__u8 unused;
};

/* A pair's latest UDP flow. Its key is a `pair_key`. */
struct call {
	__u32 last_seen;
	__u16 remote_port;
	__u8 link;
	__u8 unused;
};

/* A pair's next flow takes each link with a chance in proportion to these. */
struct odds {
	__u16 links[MAX_LINKS];
};

struct fragment_key {
	struct address address[2];
	__u32 id;
	__u8 protocol;
	__u8 direction;
	__u8 unused[2];
};

/* What was done to a datagram's first fragment, the only one with ports. */
struct fragment {
	struct address new_address;
	__u32 last_seen;
	__u8 link;
	__u8 is_direct;
	__u8 lan; /* these two for a direct flow's inbound datagram */
	__u8 lan_mac[6];
	__u8 unused[3];
};

/* A flow as its host sees it. */
struct arrival_key {
	struct address local_address;
	struct address remote_address;
	__u16 local_port;
	__u16 remote_port;
	__u32 protocol;
};

/* A flow that goes through the bond. Its key is an `arrival_key`, whose local end is the client. */
struct bonded_flow {
	__u32 last_seen;
	__u8 class;
	enum flow_state state; /* by what the client has sent */
	__u16 label;
};

struct prefix {
	__u32 length;
	__u8 octets[16];
};

struct owner {
	link_set links;
	__u8 is_link_address; /* and not merely inside a prefix routed to the link */
};

/* One address family on one link. */
struct uplink {
	struct address address; /* for new flows */
	struct address gateway; /* all zeroes if the route names only the device */
	__u8 epoch;             /* that address's, as in its `source` */
	__u8 unused[7];
};

enum served {
	NO_FLOWS,
	UNTRANSLATED_FLOWS, /* the address is gone, which means nothing to those */
	ALL_FLOWS,
} __attribute__((packed));

/* One of an uplink's addresses. A flow's epoch, modulo MAX_SOURCES, is the place of its own. */
struct source {
	struct address address;
	__u8 epoch; /* grows by MAX_SOURCES to end its flows */
	enum served serves;
	__u8 is_silent; /* its probes go unanswered, and another address's do not */
	__u8 unused[5];
};

struct port {
	char name[16];
	__u32 ifindex;
	__u32 mtu;
	__u8 mac[6];
	__u8 has_ethernet;
	__u8 takes_xdp; /* an XDP redirect to this interface is safe */
};

struct link {
	struct port port;
	struct uplink uplinks[2];
};

struct timeouts {
	__u32 tcp_established;
	__u32 tcp_transitory;
	__u32 udp;
	__u32 icmp;
	__u32 affinity;
};

struct bond {
	__u32 devices[BOND_CLASSES]; /* each class's TUN device, as an ifindex; 0 without a bond */
	__u8 families;               /* those that it carries now, as a bit mask */
	__u8 unused[7];
	struct address hub_addresses[MAX_HUB_ADDRESSES]; /* the hub refuses traffic for these */
};

/* Links that are alive, and yet of no use for something. */
struct distrust {
	struct address doubted_host;
	link_set failing[2][SERVICES]; /* by family */
	link_set lying;    /* they complete handshakes that lead nowhere, and so fail at TCP and DNS */
	link_set doubted;  /* the same for connections to `doubted_host`, until another link has been tried */
	link_set on_trial; /* a lying link that is to get one connection, */
	__u8 trial;        /* unless `activity` has this number already */
	__u8 lost_families; /* those in which no link is alive and honest, while the other has one */
	__u8 unused[3];
};

/* All that the agent decides. The two-element arrays are by family. */
struct site {
	__u32 max_flows;
	__u32 lease_jiffies; /* 0 turns the fast path off */
	__u32 hop_check_jiffies;
	__u32 refusal_wait_ms;
	struct timeouts timeouts;
	__u32 route_mtu[2];
	link_set usable[2];  /* links with carrier, address and gateway */
	link_set healthy[2]; /* usable links that are believed to reach the Internet */
	__u8 preferred[2];
	link_set shunned[2]; /* draining links, while another one works */
	link_set benched[2]; /* links kept out of races: degraded, or flapping */
	link_set draining;   /* as the operator asked; kept here to outlive the agent */
	link_set watched;    /* links whose ingress has another program, which must see every packet */
	__u8 frozen;     /* the cache is being emptied for a resize, so nothing may enter it */
	__u8 rulebook;   /* the entry of `rules` in force; the agent writes to the other */
	__u8 measuring;  /* an algorithm learns from the flows' progress */
	link_set demoted;    /* lying links, and those that `adaptive` has found far slower than another */
	link_set outranking[2][MAX_LINKS];    /* by link: the working links of better tiers */
	link_set less_handicapped[MAX_LINKS]; /* by link: those with a smaller fixed handicap */
	__u16 weights[MAX_LINKS];
	__u8 raced_protocols; /* a set of `enum raced_protocol` */
	__u8 skips_netfilter;
	link_set asking_conntrack; /* links whose qdisc finds an upload's LAN host in conntrack */
	__u8 unused;
	__u32 max_flows_per_host; /* 0 for no limit */
	__u32 report_interval_us; /* each CPU reports one race in this time at most, on average */
	__u32 screening;          /* a hash of what exempts flows from the fast path; 0 if nothing does */
	__u32 exempting_fields;   /* those that the firewall's book asks about, as a bit mask */
	struct distrust distrust;
	link_set aliased[2];
	__u8 logs_flows;
	__u8 notes_macs;
	__u32 names_version; /* changes with `aliases`, `pools` and `labels` */
	struct link links[MAX_LINKS];
	struct port lans[MAX_LANS];
	struct bond bond;
	struct source sources[2][MAX_LINKS][MAX_SOURCES];
	__u64 secrets[10]; /* for hashes that outsiders must not predict */
	__u16 generation;  /* changes with anything above, and outdates the cache */
	__u8 padding[6];
};

/* A mark is matched one byte at a time, lowest first, so that any mask can be a set of prefixes. */
enum match_field {
	MATCH_SOURCE,
	MATCH_DESTINATION,
	MATCH_PROTOCOL,
	MATCH_PORT,
	MATCH_DSCP,
	MATCH_LAN,
	MATCH_MARK,
	MATCH_SOURCE_PORT = MATCH_MARK + 4,
	MATCH_MAC,
	MATCH_FIELDS,
};

/* Each rulebook has a second book in `matches`, of the flows that the firewall must see whole. */
#define FIREWALL_BOOKS 2

/* A prefix of one field's value, in network order. The length counts `book` and `field` too. */
struct match_key {
	__u32 length;
	__u8 book;
	__u8 field;
	__u8 value[18];
};

struct rule_set {
	__u64 words[MAX_RULES / 64];
};

/* What a rule does. What it matches is in `matches`. */
struct rule {
	link_set links;
	__u8 falls_back;
	enum algorithm algorithm;
	enum affinity affinity;
	__u8 order[MAX_LINKS]; /* for FAILOVER */
	__u32 turns[2];        /* flows that round robin has placed: others, and TCP */
	__u8 bonds;            /* then the rest is for what the bond cannot carry */
	__u8 bond_class;
	__u8 bypasses;
	__u8 exempts; /* from the fast path */
};

struct rulebook {
	__u32 fields; /* those that any rule asks about, as a bit mask */
	struct rule rules[MAX_RULES];
};

struct heartbeat {
	__u64 heartbeat_ns;
	__u64 resets_sent[MAX_LINKS]; /* by the agent; kept here to outlive it */
};

/* What the datapath has learned of one uplink. The times are in jiffies. */
struct hop {
	struct address gateway; /* or while not `known`, the destination that `mac` has answered for */
	__u32 checked_at;
	__u32 asked_at; /* a flow sent something that should be answered */
	__u32 heard_at; /* a flow received something */
	__u32 told_at;  /* the agent was told of a destination, */
	__u32 told_of;  /* whose address ends in this */
	__u8 mac[6];
	__u8 known;
	__u8 owes_answer; /* to a DNS query, */
	__u32 queried_at; /* the first of which left then */
};

struct learned {
	struct hop hops[2][MAX_LINKS];
	__u8 last_winner[2];
	__u8 unused[6];
};

/* When one uplink last sent something that should be answered, and last received, in jiffies. */
struct uplink_activity {
	__u32 asked_at[SERVICES];
	__u32 heard_at[SERVICES];
	__u32 peers_at[MAX_PEERS]; /* in place of `asked_at` for UDP that has been answered, by its host's hash */
};

struct activity {
	struct uplink_activity uplinks[2][MAX_LINKS];
	__u32 placed[MAX_LINKS]; /* reported flows under `adaptive` */
	__u32 trial;             /* the latest that has had its connection */
	__u32 called_at;         /* when `callers` last had a packet, in seconds */
};

/* What the agent has measured of one uplink. */
struct grade {
	__u32 delay_us;    /* to a typical host */
	__u32 penalty_us;  /* for its queue, jitter, loss and handicap */
	__u32 patience_us; /* a SYN that is younger may still be answered */
};

struct grades {
	struct grade uplinks[2][MAX_LINKS];
	link_set measured[2];
	link_set untimed[2]; /* nothing has shown how slow they may be */
	link_set poor[2];    /* a call would suffer from their queue, jitter or loss */
	__u8 unused[2];
};

/* To a host, or to the network whose address is its key, by link and without the links' queues. */
struct delays {
	__u32 us[MAX_LINKS];
	__u32 measured_at; /* in seconds */
};

#define PLAN_PARTS 16 /* fractions are counted in these */
/* For a host that serves files, soft affinity is worth this share of a flow's time. */
#define BULK_HEAD_START_PERCENT 3

/* What `adaptive` expects of a flow to one host. Costs are picoseconds for each byte. */
struct plan {
	__u32 bytes[2];            /* these are for downloads, and then uploads */
	__u32 costs[2][MAX_LINKS]; /* beyond what slow start explains */
	__u32 least_rtt_us[MAX_LINKS];
	__u16 rounds;  /* round trips, in sixteenths */
	__u8 is_bulk;  /* so soft affinity counts for little */
	link_set trial; /* it is to get the next flow */
};

/* What `adaptive` knows of one direction of a link. */
struct lane {
	__u32 cost; /* at the least, to any host */
	__u32 byte_time; /* at its capacity, in picoseconds */
	__u32 flows;     /* those that are running, in sixteenths, */
	__u32 bytes;     /* and what they have yet to carry */
};

struct forecast {
	struct plan usual; /* for a host that has none */
	struct lane lanes[2][MAX_LINKS];
	__u32 counted[MAX_LINKS]; /* how many of `placed` the lanes include */
	__u32 handicap_us[MAX_LINKS];
	__u32 soft_us; /* soft affinity's head start is the larger of these two */
	__u32 soft_percent;
};

struct flow_counts {
	__u64 created;
	__u64 removed;
};

/* What the CPUs share. A busy one takes many places at a time, so `created` can run ahead. */
struct census {
	__u64 created;
	__u64 removed;
	__u32 next_ticket;
	__u32 unused;
};

/* What each CPU keeps for itself, so that it seldom touches `census` or `events`. */
struct cpu_state {
	struct flow_counts admissions;
	__u32 places;     /* taken from `census`, and not yet given to a flow */
	__u32 counted_at; /* in jiffies */
	__u32 next_ticket;
	__u32 reprieves;  /* saved up by displacing flows, and spent on sparing some */
	__u32 reports_until_us;
	__u32 is_sampling; /* it has used up its reports, and is saving for several */
	__u32 lookups_until_us;
	__u32 unused;
};

/*
 * Why a packet was dropped, or handed to the kernel untranslated. Only ever append. In lower case,
 * these are the labels in `status` and the metrics.
 */
enum reason {
	TRUNCATED,
	MALFORMED,
	UNSUPPORTED,
	NO_LINK,
	LINK_DOWN,
	TABLE_FULL,
	NO_PORT,
	NO_FLOW,
	BAD_SEQUENCE,
	LOST_RACE,
	REFUSAL_HELD,
	UNDECIDED,
	ORPHAN_FRAGMENT,
	REWRITE_FAILED,
	COPY_FAILED,
	PROBE_ANSWER,
	HEAD_START,
	BOND_DOWN,
	HOST_LIMIT,
	SPOOFED,
	CONNTRACK_FIN,
};

struct counters {
	__u64 xdp_packets;
	__u64 tc_packets;
	__u64 races;
	__u64 events_lost;
	__u64 wins[MAX_LINKS];
	__u64 resets_sent[MAX_LINKS]; /* by the datapath */
	__u64 drops[MAX_REASONS];
	__u64 passes[MAX_REASONS];
	__u64 datagram_races[RACED_PROTOCOLS];
	__u64 datagram_wins[RACED_PROTOCOLS][MAX_LINKS];
};

enum event_kind {
	WON,
	LOST,
	REFUSED, /* a held refusal's frame follows the event */
	DESTINATION_USED = 5, /* the LAN is talking to it, so it may be probed */
	PROBE_ANSWERED, /* client_isn holds the probe's number */
	EARLY_FRAGMENT, /* it came before its first; its frame follows, and client_isn holds its ID */
	FIRST_FRAGMENT, /* that datagram's first has been translated */
	HELD,           /* a SYN-ACK that has to wait; its frame follows */
	PROGRESSED,     /* these two come only while `measuring` */
	SAW_LOSS,
	FINISHED,
	FAILED_BACK,      /* a flow left a standby link; server_ack is what its server expects next */
	DATAGRAM_REFUSED, /* a held refusal of a DNS query or a QUIC Initial; its frame follows */
	STAYED_SILENT,    /* the `entrants` lost a race that was not reported, and never answered */
	OVER_SHARE,       /* the table is short of room, and this host holds client_isn flows */
	OVER_LIMIT,       /* it holds `max_flows_per_host` */
	LOOKED_UP,        /* an answer to a DNS query; its frame follows */
} __attribute__((packed));

struct event {
	struct flow_key key;
	struct address lan_address;
	__u32 client_isn;
	__u32 rtt_us; /* 0 when there is no sample */
	__u32 at_us;  /* CLOCK_MONOTONIC, wrapping */
	__u32 client_ack;
	__u32 server_ack;
	__u16 lan_port;
	enum event_kind kind;
	__u8 link;
	link_set entrants;
	link_set owners;
	link_set refused;
	link_set answered;
	link_set favourite; /* for HELD the link that the affinity remembers, else `picked` */
	enum algorithm algorithm;
	enum affinity affinity;
	link_set choices;
	__u32 client_seq;
	__u16 placed; /* for WON: its link's count in `activity` */
	__u8 ttl;     /* of an answer */
	__u8 unused;
	__u16 label;
	__u8 padding[6];
};

/* What settles a new flow's links. */
enum basis {
	BASIS_NO_LINK,
	BASIS_OWN_ADDRESS,
	BASIS_ONLY_LINK,
	BASIS_RACE,
	BASIS_DNS_RACE,
	BASIS_AFFINITY,
	BASIS_LAST_WINNER, /* only while the agent is away */
	BASIS_PREFERRED,
	BASIS_FAILOVER,
	BASIS_DRAW, /* the algorithm draws one of several links */
	BASIS_BOND,
	BASIS_CONFINED_TO_BOND,
	BASIS_CALL,
	BASIS_MEASURED,
	BASIS_LOST_FAMILY,
} __attribute__((packed));

/* What the `explain` program finds for a flow's first packet. */
struct link_choice {
	__u32 rule;
	enum basis basis;
	link_set links;      /* those that the flow may end up on */
	link_set eligible;   /* those that its rule, the tiers and the links' health leave */
	link_set remembered; /* by its affinity */
	__u8 offered_to_bond;
	__u8 is_for_hub;
	__u8 unused[2];
};

enum update_kind {
	EXPIRE,
	STRAND,         /* ends a TCP flow as if its link had been given up */
	KILL,           /* ends any flow */
	UNCACHE,        /* frees its slots in the cache, and adds what they have counted */
	RESET_LOSERS,   /* of a race that the agent has not heard of */
	ADOPT,          /* takes it over from the table that is being replaced */
	CHECK_PORT,     /* makes `ports` agree with it, or with the mapping if it has no remote end */
	WRITE_OFF,      /* counts flows that the map evicted as removed */
	WRITE_OFF_HOST, /* the same for the host at `lan_address` */
};

/* The agent changes flows through the datapath, which first checks that the entry is as expected. */
struct flow_update {
	struct flow_key key;
	struct address lan_address;
	enum update_kind kind;
	__u32 expected; /* The client_isn to STRAND, the last_seen to EXPIRE, the LAN's port, or how many. */
};
