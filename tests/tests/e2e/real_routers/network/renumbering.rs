//! A provider hands out a new address, and keeps, deprecates or silently drops the old one.

use std::net::{IpAddr, Ipv6Addr, SocketAddrV6};

use nix::net::if_::if_nametoindex;
use socket2::{Domain, Protocol, Socket, Type};
use synrace_lab::addresses::Subnet;
use synrace_lab::{Agent, Call, Connection, Family, Host, Lab, PATIENCE, wait_until};

use crate::pinned::*;
use crate::support::{fast_path_packets, offload, wans};

const HOUR: u32 = 3600;

/// The router's address in the provider's prefix of this number.
fn address(family: Family, prefix: u8) -> IpAddr {
    match family {
        Family::V4 => Subnet::access(1).host(family, 100 + prefix),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0x11, prefix.into(), 0, 0, 0, 2).into(),
    }
}

/// A site whose `wan1` has no address until the provider gives it one.
fn site() -> Lab {
    let lab = veth_site().usual_firewall().build();
    let (router, isp) = (&lab.router, &lab.wan(1).isp);
    router.nft("insert rule inet firewall input icmpv6 type nd-router-advert accept");
    router.set_sysctl("net.ipv4.conf.wan1.promote_secondaries", 1);
    router.set_sysctl("net.ipv6.conf.wan1.accept_ra", 2);
    router.ip("route del ::/0 dev wan1
               address del 2001:db8:1::2/64 dev wan1
               token set ::2 dev wan1");
    router.set_sysctl("net.ipv6.conf.wan1.use_tempaddr", 2);
    isp.ip("route add 2001:db8:11::/48 dev customer");
    isp.nft(
        "insert rule inet source_check prerouting ip saddr 198.19.1.0/24 accept
         insert rule inet source_check prerouting ip6 saddr 2001:db8:11::/48 accept",
    );
    (lab.server).ip("route add 2001:db8:11::/48 via 2001:db8:201::2");
    lease(&lab, 1, HOUR);
    router.ip("address del 198.19.1.2/24 dev wan1");
    lab
}

/// Gives or renews the addresses of that number, as a DHCP client and a router advertisement do.
fn lease(lab: &Lab, prefix: u8, preferred: u32) {
    let [ipv4, ipv6] = Family::BOTH.map(|family| address(family, prefix));
    lab.router.ip(&format!(
        "address replace {ipv4}/24 dev wan1 valid_lft {HOUR} preferred_lft {preferred}"
    ));
    let IpAddr::V6(network) = ipv6 else {
        unreachable!()
    };
    let advertisement = [
        // From a default router for half an hour, and then an autonomous /64 (RFC 4861).
        &[134, 0, 0, 0, 64, 0, 0x07, 0x08][..],
        &[0; 8],
        &[3, 4, 64, 0xc0],
        &HOUR.to_be_bytes(),
        &preferred.to_be_bytes(),
        &[0; 4],
        &network.octets()[..8],
        &[0; 8],
    ];
    lab.wan(1).isp.enter(|| {
        let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
        socket.set_multicast_hops_v6(255).unwrap();
        let customer = if_nametoindex("customer").unwrap();
        let all_nodes = SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, customer);
        (socket.send_to(&advertisement.concat(), &all_nodes.into())).unwrap();
    });
    wait_until("the advertisement to take effect", || {
        let listing = lab.router.run(&format!("ip address show to {ipv6}"));
        !listing.is_empty() && listing.contains("deprecated") == (preferred == 0)
    });
}

fn stop_routing(lab: &Lab, prefix: u8) {
    for family in Family::BOTH {
        let (ip, gone) = (family.nft(), address(family, prefix));
        block(lab, 1, &format!("{ip} daddr {gone}"));
    }
}

fn start(lab: &Lab, fast_path: &str) -> Agent {
    lab.start_agent_with_config(&with_rules(&format!("fast_path = '{fast_path}'")))
}

#[track_caller]
fn await_addresses(agent: &Agent, prefix: u8) {
    let wanted = Family::BOTH.map(|family| address(family, prefix).to_string());
    wait_until(&format!("the addresses {wanted:?}"), || {
        let status = agent.status();
        let link = status.link(1);
        link.addresses == wanted && [&link.ipv4.state, &link.ipv6.state] == ["up"; 2]
    });
}

#[track_caller]
fn connect_as(lab: &Lab, host: &Host, source: IpAddr) -> Connection {
    let listener = lab.listen_on(servers(1)[usize::from(source.is_ipv6())]);
    let client = host.dial(0, listener.local_addr().unwrap()).unwrap();
    let (server, peer) = listener.accept().unwrap();
    assert_eq!(peer.ip(), source);
    for end in [&client, &server] {
        end.set_nodelay(true).unwrap();
        end.set_read_timeout(Some(PATIENCE)).unwrap();
    }
    Connection {
        client,
        server,
        wan: 1,
    }
}

/// A connection and a call in each family.
struct Flows {
    connections: [Connection; 2],
    calls: [Call; 2],
}

impl Flows {
    #[track_caller]
    fn begin(lab: &Lab, agent: &Agent, prefix: u8) -> Self {
        await_addresses(agent, prefix);
        let flows = Self {
            connections: Family::BOTH.map(|f| connect_as(lab, lab.client(), address(f, prefix))),
            calls: servers(1).map(|server| lab.call(server)),
        };
        flows.await_calls_as(prefix);
        flows
    }

    #[track_caller]
    fn await_calls_as(&self, prefix: u8) {
        for (call, family) in self.calls.iter().zip(Family::BOTH) {
            call.await_echo_as(address(family, prefix));
        }
    }

    #[track_caller]
    fn assert_go_on(&self, agent: &Agent, prefix: u8, is_fast: bool) {
        self.await_calls_as(prefix);
        for (connection, family) in self.connections.iter().zip(Family::BOTH) {
            if is_fast {
                offload(agent, connection);
            }
            let before = fast_path_packets(agent);
            (0..100).for_each(|_| connection.exchange(100));
            // More than one direction's packets.
            assert_eq!(fast_path_packets(agent) - before > 160, is_fast);
            let flow = agent.flow_from(connection.source()).unwrap();
            assert_eq!(flow.translated.ip(), address(family, prefix));
        }
    }

    #[track_caller]
    fn assert_leave_for(&self, prefix: u8) {
        self.await_calls_as(prefix);
        self.connections.iter().for_each(assert_reset);
    }
}

fn renumber_properly(fast_path: &str) {
    let (lab, is_fast) = (site(), fast_path != "off");
    let mut agent = start(&lab, fast_path);
    let first = Flows::begin(&lab, &agent, 1);
    lease(&lab, 2, HOUR);
    let second = Flows::begin(&lab, &agent, 2);
    // Renewing the older one changes nothing.
    lease(&lab, 1, HOUR);
    agent.order("reload");
    await_addresses(&agent, 2);
    lease(&lab, 1, 0);
    first.assert_go_on(&agent, 1, is_fast);

    agent.kill();
    first.connections.iter().for_each(|tcp| tcp.exchange(9000));
    lease(&lab, 2, 0);
    lease(&lab, 3, HOUR);
    let agent = start(&lab, fast_path);
    let third = Flows::begin(&lab, &agent, 3);
    first.assert_go_on(&agent, 1, is_fast);

    let [ipv4, ipv6] = Family::BOTH.map(|family| address(family, 1));
    (lab.router).ip(&format!(
        "address del {ipv4}/24 dev wan1\naddress del {ipv6}/64 dev wan1"
    ));
    first.assert_leave_for(3);
    for (flows, prefix) in [(second, 2), (third, 3)] {
        flows.assert_go_on(&agent, prefix, is_fast);
        flows.calls.into_iter().for_each(Call::assert_nothing_lost);
        flows.connections.into_iter().for_each(Connection::close);
    }
}

#[test]
fn flows_keep_a_deprecated_address_with_xdp() {
    renumber_properly("xdp");
}

#[test]
fn flows_keep_a_deprecated_address_with_tc() {
    renumber_properly("tc");
}

#[test]
fn flows_keep_a_deprecated_address_with_no_fast_path() {
    renumber_properly("off");
}

#[test]
fn flows_leave_an_address_that_is_no_longer_routed() {
    let lab = site();
    let agent = start(&lab, "tc");
    let old = Flows::begin(&lab, &agent, 1);
    // In the other order, the link could be found dead meanwhile, and the calls would leave it.
    lease(&lab, 2, HOUR);
    let new = Flows::begin(&lab, &agent, 2);
    stop_routing(&lab, 1);
    old.assert_leave_for(2);
    new.assert_go_on(&agent, 2, true);
}

#[test]
fn a_new_address_that_does_not_work_is_given_up_for_good() {
    let lab = site();
    let mut agent = start(&lab, "tc");
    let old = Flows::begin(&lab, &agent, 1);
    stop_routing(&lab, 2);
    lease(&lab, 2, HOUR);
    wait_until("the new address to be tried", || {
        agent.log().contains(&address(Family::V6, 2).to_string())
    });
    await_addresses(&agent, 1);
    agent.kill();
    let agent = start(&lab, "tc");
    agent.order("reload");
    assert_eq!(agent.status().link(1).addresses[1], "2001:db8:11:1::2");
    old.connections.iter().for_each(|tcp| tcp.exchange(9000));
}

#[test]
fn flows_from_a_delegated_prefix_last_as_long_as_the_prefix() {
    let lab = site();
    let (isp, client) = (
        &lab.wan(1).isp,
        synrace_lab::addresses::client(Family::V6, 1),
    );
    let router = lab.router.run("ip -6 -brief address show wan1 scope link");
    let router = router.split([' ', '/']).find(|word| word.contains("::"));
    isp.ip(&format!(
        "route add 2001:db8:a::/48 via {} dev customer",
        router.unwrap()
    ));
    isp.nft("insert rule inet source_check prerouting ip6 saddr 2001:db8:a::/48 accept");
    (lab.server).ip("route add 2001:db8:a::/48 via 2001:db8:201::2");
    let config = |keys| with_rules(&wans([keys, ""]));
    let agent = lab.start_agent_with_config(&config("prefixes = ['2001:db8:a::/48']"));
    await_addresses(&agent, 1);
    let connection = connect_as(&lab, lab.client(), client);

    lease(&lab, 2, HOUR);
    await_addresses(&agent, 2);
    lab.router
        .ip("address flush dev wan1 to 2001:db8:11:1::/64");
    agent.order("reload");
    connection.exchange(50_000);
    reload(&lab, &agent, &config(""));
    assert_reset(&connection);
}
