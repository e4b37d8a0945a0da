//! A site whose router is Debian, with systemd-networkd as the client of each provider's DHCP.

use synrace_lab::agent::Status;
use synrace_lab::{Connection, Family, Lab, Link, Process, Site, Wan, ms, wait_for, wait_until};

use crate::guest::{Card, Guest, mac};

pub const VIRTIO: &str = "virtio-net-pci";
const CARDS: [Card; 3] = [("lan", VIRTIO), ("wan1", VIRTIO), ("wan2", "e1000e")];

const FIREWALL: &str = r#"flush ruleset
table inet firewall {
    chain input {
        type filter hook input priority filter; policy drop;
        meta l4proto ipv6-icmp accept
        ct state established,related accept
        iifname { "lo", "lan" } accept
        udp dport 68 accept
    }
    chain forward {
        type filter hook forward priority filter; policy drop;
        ct state invalid drop
        ct state established,related accept
        iifname { "lan", "docker0" } oifname "wan*" accept
    }
    chain postrouting {
        type nat hook postrouting priority srcnat;
        oifname "wan*" masquerade
    }
}"#;

pub struct Deployment {
    pub router: Guest,
    _providers: Vec<Process>,
    pub lab: Lab,
}

/// The link with the best default route is the slow one, so only a race leads to `wan2`.
pub fn slow_and_fast() -> Site {
    Site::with_links([Link::tap(ms(400)), Link::tap(ms(10))])
}

/// Names the guest's cards, and gives each to systemd-networkd with its `settings`.
pub fn configure_network(guest: &Guest, cards: &[Card], settings: &[String]) {
    for (index, ((name, _), settings)) in cards.iter().zip(settings).enumerate() {
        let (file, mac) = (format!("/etc/systemd/network/10-{name}"), mac(index));
        guest.write(
            &format!("{file}.link"),
            &format!("[Match]\nMACAddress={mac}\n[Link]\nName={name}"),
        );
        guest.write(
            &format!("{file}.network"),
            &format!("[Match]\nName={name}\n[Network]\n{settings}"),
        );
    }
    guest.run(
        "udevadm control --reload; udevadm trigger --action add --subsystem-match net; udevadm settle
         systemctl enable --now systemd-networkd; systemctl start network-online.target",
    );
}

/// Hands out the address that the provider's check of sources expects, and advertises its prefix.
fn serve_addresses(wan: &Wan) -> Process {
    wan.isp
        .nft("insert rule inet source_check prerouting udp dport 67 accept");
    let (address, number) = (wan.address(Family::V4), wan.number);
    wan.isp.spawn(&format!(
        "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --interface=customer --no-ping \
         --dhcp-leasefile=/run/leases --dhcp-authoritative --dhcp-range={address},{address} \
         --dhcp-range=2001:db8:{number}::,ra-only"
    ))
}

impl Deployment {
    /// A router that works, and has never heard of synrace.
    pub fn without_synrace(site: Site) -> Deployment {
        let lab = site.build();
        let providers = lab.wans.iter().map(serve_addresses).collect();
        let router = Guest::debian(&lab.router, &CARDS);
        router.write(
            "/etc/sysctl.d/router.conf",
            "net.ipv4.ip_forward = 1\nnet.ipv6.conf.all.forwarding = 1\nnet.ipv4.conf.all.rp_filter = 1",
        );
        router.write("/etc/nftables.conf", FIREWALL);
        router.run("systemctl restart systemd-sysctl; systemctl enable --now nftables");
        let lan = "Address=198.18.0.1/24\nAddress=2001:db8:a::1/64".into();
        let wan = |number: u8| {
            format!(
                "DHCP=ipv4\nIPv6AcceptRA=yes\n[DHCPv4]\nRouteMetric={number}00\n\
                 [IPv6AcceptRA]\nToken=::2\nRouteMetric={number}00"
            )
        };
        configure_network(&router, &CARDS, &[lan, wan(1), wan(2)]);
        let site = Deployment {
            router,
            _providers: providers,
            lab,
        };
        site.await_downloads_on(1);
        site
    }

    /// Follows docs/getting-started.md with the package `deb`.
    pub fn install(&self, deb: &str, config: &str) {
        self.router
            .run(&format!("apt-get install --yes /mnt/{deb}.deb"));
        self.router.write(
            "/etc/synrace/config.toml",
            &format!("lan = ['lan']\n{config}"),
        );
        self.router
            .run("synrace check; systemctl enable --now synrace");
    }

    /// With the current package, racing.
    pub fn racing() -> Deployment {
        let site = Deployment::without_synrace(slow_and_fast());
        site.install("current", "");
        site.await_downloads_on(2);
        site.forgive_strays();
        site
    }

    #[track_caller]
    pub fn await_status(&self, what: &str, is_wanted: impl Fn(&Status) -> bool) {
        wait_until(what, || {
            let json = self.router.try_run("synrace status --json");
            json.is_ok_and(|json| is_wanted(&serde_json::from_str(&json).unwrap()))
        });
    }

    /// In both families.
    #[track_caller]
    pub fn await_downloads_on(&self, link: u8) {
        await_downloads_on(&self.lab, link);
    }

    /// One in each family, and on `link`. A stalled guest may let another link win first.
    #[track_caller]
    pub fn connections_on(&self, link: u8) -> [Connection; 2] {
        Family::BOTH.map(|family| {
            wait_for("a connection on the link", || {
                let connection = self.lab.connect(family);
                connection.exchange(10_000);
                (connection.wan == link).then_some(connection)
            })
        })
    }

    /// While synrace is not in charge, the kernel answers by its best route, whatever the source.
    pub fn forgive_strays(&self) {
        for wan in &self.lab.wans {
            wan.take_foreign_packets();
        }
    }
}

#[track_caller]
pub fn await_downloads_on(lab: &Lab, link: u8) {
    for family in Family::BOTH {
        wait_until(
            &format!("a download on link {link} over {family:?}"),
            || {
                let download =
                    lab.try_download(lab.client(), family, 50_000, "--connect-timeout 5");
                download.is_ok_and(|download| download.wan == link)
            },
        );
    }
}

#[track_caller]
pub fn exchange(connections: &[Connection; 2]) {
    for connection in connections {
        connection.exchange(50_000);
    }
}

/// A property of a unit.
#[track_caller]
pub fn show(guest: &Guest, unit: &str, property: &str) -> String {
    let value = guest.run(&format!(
        "systemctl show --value --property {property} {unit}"
    ));
    value.trim().into()
}

/// It is running, and has not failed since the boot.
#[track_caller]
pub fn assert_healthy(guest: &Guest, unit: &str) {
    assert_eq!(show(guest, unit, "ActiveState"), "active");
    assert_eq!(show(guest, unit, "NRestarts"), "0");
}
