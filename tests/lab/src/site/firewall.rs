//! The lab's nftables rule sets.

use crate::{Family, Host};

/// What a careful administrator has on a router before synrace arrives.
pub fn install_usual(router: &Host) {
    router.nft(
        r#"table inet firewall {
            chain input {
                type filter hook input priority filter; policy drop;
                icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, mld-listener-report, mld2-listener-report } accept
                ct state invalid counter drop
                ct state established,related accept
                iifname { "lo", "lan" } accept
            }
            chain forward {
                type filter hook forward priority filter; policy drop;
                ct state invalid counter drop
                ct state established,related accept
                iifname "lan" oifname "wan*" accept
            }
            chain postrouting {
                type nat hook postrouting priority srcnat;
                oifname "wan*" masquerade
            }
        }"#,
    );
    router.set_sysctl("net.ipv4.conf.all.rp_filter", 1);
}

pub fn install_modem(modem: &Host) {
    modem.nft(
        r#"table inet modem {
            chain input {
                type filter hook input priority filter;
                iifname "uplink" meta l4proto { tcp, udp } drop
            }
            chain forward {
                type filter hook forward priority filter; policy drop;
                ct state invalid drop
                ct state established,related accept
                iifname "customer" accept
            }
            chain postrouting {
                type nat hook postrouting priority srcnat;
                oifname "uplink" masquerade
            }
        }"#,
    );
}

/// Drops and counts packets from the customer with a source that it does not own.
/// The sets remember who they came from, for the failure message.
pub fn install_source_check(provider: &Host, owned: &[(Family, String)]) {
    let accept =
        |(family, source): &(Family, String)| format!("{} saddr {source} accept\n", family.nft());
    let accept_owned: String = owned.iter().map(accept).collect();
    provider.nft(&format!(
        r#"table inet source_check {{
            counter foreign {{ }}
            set culprits4 {{ type ipv4_addr . inet_proto; flags dynamic; }}
            set culprits6 {{ type ipv6_addr . inet_proto; flags dynamic; }}
            chain prerouting {{
                type filter hook prerouting priority raw;
                iifname != "customer" accept
                {accept_owned}
                ip6 saddr {{ ::, fe80::/10 }} meta l4proto ipv6-icmp accept
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept
                add @culprits4 {{ ip saddr . meta l4proto }}
                add @culprits6 {{ ip6 saddr . meta l4proto }}
                counter name foreign drop
            }}
        }}"#
    ));
}
