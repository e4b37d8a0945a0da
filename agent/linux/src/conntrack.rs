//! Changes and deletes conntrack's entries.

use std::io;
use std::net::{IpAddr, SocketAddr};

use etherparse::{icmpv4, icmpv6};
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Protocol,
    Status, TCPFlags, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use synrace_net::{ICMP, ICMPV6, TCP};

use super::attributes::attribute;
use super::netlink::{Netlink, tolerate};

const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 0x08;
/// In both families, the attributes for the type and the code follow.
const CTA_PROTO_ICMP_ID: u16 = 4;
const CTA_PROTO_ICMPV6_ID: u16 = 7;

pub struct Conntrack(Netlink);

/// An entry that is not TCP's.
pub struct DatagramFlow {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Only of UDP.
    pub destination_port: Option<u16>,
    /// The destination after any port forward.
    pub answered_by: IpAddr,
    /// The source that the kernel's NAT has given it, if that is another.
    pub translated_to: Option<IpAddr>,
    /// It has a helper or was announced to one, and did not come in by a port forward.
    pub is_helped: bool,
}

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    /// For a connection of which conntrack has seen only some packets. It need not be there.
    pub fn stop_checking_window(
        &mut self,
        client: SocketAddr,
        server: SocketAddr,
    ) -> io::Result<()> {
        // The flags, and the mask of those to change.
        let liberal = TCPFlags::parse(&[IP_CT_TCP_FLAG_BE_LIBERAL; 2]).map_err(io::Error::other)?;
        let flags = ConntrackAttribute::CtaProtoInfo(vec![ProtoInfo::TCP(vec![
            ProtoInfoTCP::OriginalFlags(liberal.clone()),
            ProtoInfoTCP::ReplyFlags(liberal),
        ])]);
        let update = ConntrackMessage::New(vec![tuple(TCP, client, server), flags]);
        tolerate(self.send(client, update), &[libc::ENOENT])
    }

    pub fn delete(
        &mut self,
        protocol: u8,
        client: SocketAddr,
        server: SocketAddr,
    ) -> io::Result<()> {
        let delete = ConntrackMessage::Delete(vec![tuple(protocol, client, server)]);
        tolerate(self.send(client, delete), &[libc::ENOENT])
    }

    pub fn delete_datagram_flows(
        &mut self,
        mut test: impl FnMut(&DatagramFlow) -> bool,
    ) -> io::Result<()> {
        let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
        let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
        let deletions = self.0.dump(request, |entry| {
            let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = entry.inner
            else {
                return None;
            };
            let original = attribute!(attributes, ConntrackAttribute::CtaTupleOrig)?;
            let reply = attribute!(attributes, ConntrackAttribute::CtaTupleReply)?;
            let addresses = attribute!(original, Tuple::Ip)?;
            let source = attribute!(addresses, IPTuple::SourceAddress)?;
            let translated =
                attribute!(attribute!(reply, Tuple::Ip)?, IPTuple::DestinationAddress)?;
            let status = attribute!(attributes, ConntrackAttribute::CtaStatus)?;
            let transport = attribute!(original, Tuple::Proto)?;
            let is = |protocol| transport.contains(&ProtoTuple::Protocol(protocol));
            let flow = DatagramFlow {
                destination_port: (attribute!(transport, ProtoTuple::DestinationPort).copied())
                    .filter(|_| is(Protocol::Udp)),
                answered_by: *attribute!(attribute!(reply, Tuple::Ip)?, IPTuple::SourceAddress)?,
                source: *source,
                destination: *attribute!(addresses, IPTuple::DestinationAddress)?,
                translated_to: (translated != source).then_some(*translated),
                is_helped: status.intersects(Status::Helper | Status::Expected)
                    && !status.contains(Status::DstNat),
            };
            let key = ConntrackAttribute::CtaTupleOrig(original.clone());
            let delete = ConntrackMessage::Delete(vec![key]);
            (!is(Protocol::Tcp) && test(&flow)).then(|| NetfilterMessage::new(entry.header, delete))
        })?;
        (deletions.into_iter())
            .try_for_each(|delete| tolerate(self.0.change(delete, 0), &[libc::ENOENT]))
    }

    fn send(&mut self, client: SocketAddr, message: ConntrackMessage) -> io::Result<()> {
        let family = match client {
            SocketAddr::V4(_) => NetfilterProtoFamily::IPv4,
            SocketAddr::V6(_) => NetfilterProtoFamily::IPv6,
        };
        let header = NetfilterHeader::new(family, 0, 0);
        self.0.change(NetfilterMessage::new(header, message), 0)
    }
}

fn tuple(protocol: u8, client: SocketAddr, server: SocketAddr) -> ConntrackAttribute {
    let echo_request = |id: u16, kind: u8| {
        let values = [client.port().to_be_bytes().to_vec(), vec![kind], vec![0]];
        let attribute = |(key, value)| ProtoTuple::Other(DefaultNla::new(key, value));
        (id..).zip(values).map(attribute).collect()
    };
    let mut transport = match protocol {
        ICMP => echo_request(CTA_PROTO_ICMP_ID, icmpv4::TYPE_ECHO_REQUEST),
        ICMPV6 => echo_request(CTA_PROTO_ICMPV6_ID, icmpv6::TYPE_ECHO_REQUEST),
        _ => vec![
            ProtoTuple::SourcePort(client.port()),
            ProtoTuple::DestinationPort(server.port()),
        ],
    };
    transport.push(ProtoTuple::Protocol(Protocol::from(protocol)));
    ConntrackAttribute::CtaTupleOrig(vec![
        Tuple::Ip(vec![
            IPTuple::SourceAddress(client.ip()),
            IPTuple::DestinationAddress(server.ip()),
        ]),
        Tuple::Proto(transport),
    ])
}
