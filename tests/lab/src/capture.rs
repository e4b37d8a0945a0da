//! Packet capture, for tests that count what was on the wire.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::SystemTime;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TcpHeader, TransportSlice, icmpv4, icmpv6};
use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::sockopt::{RcvBufForce, ReceiveTimestampns};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt};
use nix::sys::time::TimeSpec;
use socket2::{Domain, Socket, Type};

use crate::Host;

/// The source port of the agent's TCP and UDP probes.
const PROBE_PORT: u16 = 9747;

/// Packets wait in the socket until they are asked for, so there is no thread to fall behind.
const BUFFER_BYTES: usize = 128 << 20;

#[derive(Clone, Debug)]
pub struct Packet {
    /// By the kernel's clock.
    pub arrived: SystemTime,
    /// The port is 0 for protocols without one.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub hop_limit: u8,
    /// IPv4's; 0 with IPv6.
    pub identification: u16,
    pub tcp: Option<TcpHeader>,
    /// Bytes from the IP header on.
    pub length: usize,
    /// Bytes after the TCP or UDP header.
    pub payload_length: usize,
    /// One of the agent's probes, or the answer to one.
    pub is_probe: bool,
    pub is_ping: bool,
}

impl Packet {
    pub fn is_syn(&self) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.syn && !tcp.ack)
    }

    pub fn is_syn_ack(&self) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.syn && tcp.ack)
    }

    pub fn is_reset(&self) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.rst)
    }

    fn parse(bytes: &[u8], arrived: SystemTime) -> Option<Packet> {
        let packet = LaxSlicedPacket::from_ip(bytes).ok()?;
        let (source, destination, hop_limit, identification): (IpAddr, IpAddr, _, _) =
            match packet.net? {
                LaxNetSlice::Ipv4(ip) => (
                    ip.header().source_addr().into(),
                    ip.header().destination_addr().into(),
                    ip.header().ttl(),
                    ip.header().identification(),
                ),
                LaxNetSlice::Ipv6(ip) => (
                    ip.header().source_addr().into(),
                    ip.header().destination_addr().into(),
                    ip.header().hop_limit(),
                    0,
                ),
                LaxNetSlice::Arp(_) => return None,
            };
        let is_ping = match &packet.transport {
            Some(TransportSlice::Icmpv4(icmp)) => icmp.type_u8() == icmpv4::TYPE_ECHO_REQUEST,
            Some(TransportSlice::Icmpv6(icmp)) => icmp.type_u8() == icmpv6::TYPE_ECHO_REQUEST,
            _ => false,
        };
        let (source_port, destination_port, payload_length, tcp) = match packet.transport {
            Some(TransportSlice::Tcp(tcp)) => (
                tcp.source_port(),
                tcp.destination_port(),
                tcp.payload().len(),
                Some(tcp.to_header()),
            ),
            Some(TransportSlice::Udp(udp)) => (
                udp.source_port(),
                udp.destination_port(),
                udp.payload().len(),
                None,
            ),
            _ => (0, 0, 0, None),
        };
        Some(Packet {
            arrived,
            identification,
            source: (source, source_port).into(),
            destination: (destination, destination_port).into(),
            hop_limit,
            tcp,
            length: bytes.len(),
            payload_length,
            is_ping,
            is_probe: bytes.ends_with(b"synrace link check")
                || [source_port, destination_port].contains(&PROBE_PORT),
        })
    }
}

/// Records the IP packets that cross one interface, in both directions.
pub struct Capture {
    socket: Socket,
    packets: Vec<Packet>,
    probes: Vec<Packet>,
}

impl Capture {
    pub fn start(host: &Host, interface: &str) -> Capture {
        let socket = host.enter(|| open(interface)).unwrap_or_else(|error| {
            panic!("cannot capture on {interface} of {}: {error}", host.name())
        });
        Capture {
            socket,
            packets: Vec::new(),
            probes: Vec::new(),
        }
    }

    /// Every packet since the start, but for the agent's probes, which may come at any time.
    pub fn packets(&mut self) -> &[Packet] {
        let mut buffer = vec![0; 1 << 16];
        while let Some((length, arrived)) = receive(&self.socket, &mut buffer) {
            match Packet::parse(&buffer[..length], arrived) {
                Some(probe) if probe.is_probe => self.probes.push(probe),
                other => self.packets.extend(other),
            }
        }
        &self.packets
    }

    /// The same, followed by the probes.
    pub fn with_probes(&mut self) -> impl Iterator<Item = &Packet> {
        self.packets();
        self.packets.iter().chain(&self.probes)
    }

    pub fn count(&mut self, matches: impl Fn(&Packet) -> bool) -> usize {
        self.packets()
            .iter()
            .filter(|packet| matches(packet))
            .count()
    }
}

fn receive(socket: &Socket, buffer: &mut [u8]) -> Option<(usize, SystemTime)> {
    let (mut parts, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(TimeSpec));
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut control),
        MsgFlags::empty(),
    )
    .ok()?;
    let ControlMessageOwned::ScmTimestampns(time) = message.cmsgs().ok()?.next()? else {
        return None;
    };
    Some((message.bytes, SystemTime::UNIX_EPOCH + time.into()))
}

fn open(interface: &str) -> io::Result<Socket> {
    // With no protocol until `bind`, nothing from another interface slips in.
    let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
    setsockopt(&socket, RcvBufForce, &BUFFER_BYTES)?;
    setsockopt(&socket, ReceiveTimestampns, &true)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: if_nametoindex(interface)? as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `address`, which outlives the call.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    Ok(socket)
}
