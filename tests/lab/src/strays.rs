//! Where synrace is not in charge, the bare kernel sends everything by its best default route,
//! whatever the source: a reset for a loser's late answer, say, or a client's last ACK. No test can
//! know that none of these is still to come, and an ISP would blame them on synrace. So they are
//! dropped on the router itself. What synrace steers always reaches the ISPs' check.

use crate::{Family, Host, Lab};

/// The name of the nftables table that drops them, and lists their sources.
pub const STRAYS_TABLE: &str = "lab_strays";

impl Host {
    /// For the time from `synrace down` to the next agent. [`Agent::down`](crate::Agent::down)
    /// calls it.
    pub fn hold_strays_back(&self) {
        self.drop_strays(|_| String::new());
    }

    pub(crate) fn let_strays_out(&self) {
        // Mostly there is no such table.
        self.try_run(&format!("nft delete table inet {STRAYS_TABLE}"));
    }

    fn drop_strays(&self, condition: impl Fn(Family) -> String) {
        let [v4, v6] = Family::BOTH.map(condition);
        self.nft(&format!(
            r#"table inet {STRAYS_TABLE} {{
                set sources4 {{ type ipv4_addr; flags dynamic; }}
                set sources6 {{ type ipv6_addr; flags dynamic; }}
                chain postrouting {{
                    type filter hook postrouting priority srcnat + 1;
                    oifname != "wan*" accept
                    rt ip nexthop 169.254.97.46 accept
                    rt ip6 nexthop fe80::7379:6e72:6163:6500 accept
                    fib saddr . oif type local accept
                    {v4} add @sources4 {{ ip saddr }} drop
                    {v6} add @sources6 {{ ip6 saddr }} drop
                }}
            }}"#
        ));
    }
}

impl Lab {
    /// For a link that keeps its addresses, and is about to be taken away from the agent.
    pub fn hold_back_strays_of(&self, number: u8) {
        let wan = self.wan(number);
        (self.router)
            .drop_strays(|family| format!("{} saddr {}", family.nft(), wan.address(family)));
    }
}
