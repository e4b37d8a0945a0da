//! What the datapath reports. Its `struct event` has one shape for all kinds, and this gives each
//! kind the fields that it fills in.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use synrace_net::{TCP, UDP};

use crate::generated::{self, Address, Affinity, Algorithm, EventKind, FlowKey, MAX_LINKS};
use crate::link_set::LinkSet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    /// A SYN-ACK has gone on to the client.
    Won {
        answer: Answer,
        /// The entrants that were believed to work when the race began.
        picked: LinkSet,
        /// How many flows `adaptive` has put on the link, this one included.
        placed: u16,
    },
    /// A SYN-ACK came after the winner's, and its server needs an RST.
    Lost(Answer),
    /// A SYN-ACK has to wait for a link with a head start.
    Held {
        answer: Answer,
        /// The link that the affinity remembers.
        remembered: LinkSet,
        frame: &'a [u8],
    },
    /// An RST or an ICMP error. It has a frame if it is to be delivered once the other links have had
    /// their time.
    Refused {
        answer: Answer,
        frame: &'a [u8],
    },
    /// The same for a DNS query or a QUIC Initial.
    DatagramRefused {
        link: usize,
        frame: &'a [u8],
    },
    /// These losers never answered, in a race that was not reported. Their servers may need an RST.
    StayedSilent(Connection, LinkSet),
    /// The host's new flows are being refused.
    HostRefused(RefusedHost),
    /// It has left a standby link, and its server needs an RST.
    FailedBack(Connection),
    /// These two come only while an algorithm learns.
    Progressed(Connection),
    SawLoss(Connection),
    Finished(Connection),
    /// The LAN is talking to this host, so it may be probed.
    DestinationUsed {
        host: IpAddr,
        tcp_port: Option<u16>,
    },
    ProbeAnswered {
        probe: Probe,
        ttl: u8,
    },
    /// An answer to a DNS query, whether it has won or not.
    LookedUp {
        key: FlowKey,
        link: usize,
        ttl: u8,
        frame: &'a [u8],
    },
    /// A fragment has overtaken its datagram's first.
    EarlyFragment {
        datagram: Datagram,
        frame: &'a [u8],
    },
    FirstFragment(Datagram),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    pub key: FlowKey,
    pub client_isn: u32,
}

/// A TCP connection, as seen on one link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Connection {
    pub id: ConnectionId,
    pub link: usize,
    pub lan_address: Address,
    pub lan_port: u16,
    /// The links on which it keeps the LAN's address.
    pub owners: LinkSet,
    /// The links of its rule.
    pub choices: LinkSet,
    pub algorithm: Algorithm,
    pub affinity: Affinity,
    /// What the client has acknowledged, and what the server has.
    pub acks: [u32; 2],
    /// Where the client's latest segment ended.
    pub client_seq: u32,
    pub label: u16,
}

/// One link's answer to a SYN, and the state of the race at that moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Answer {
    pub connection: Connection,
    /// Only a link's first answer to a SYN that was sent once has one.
    pub rtt: Option<Duration>,
    pub ttl: u8,
    pub entrants: LinkSet,
    pub answered: LinkSet,
    pub refused: LinkSet,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RefusedHost {
    pub address: IpAddr,
    pub flows: u32,
    /// Otherwise it holds more than its share of a table that is short of room.
    pub is_at_limit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    pub slot: usize,
    pub target: IpAddr,
    pub sequence: u16,
    pub kind: ProbeKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeKind {
    Ping,
    /// To this port, which its answer leaves out.
    Syn(u16),
    /// To a closed port, which has room for only `PROBE_PORTS` sequence numbers.
    Datagram,
}

/// An inbound datagram that came in fragments.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Datagram {
    pub sender: Address,
    pub id: u32,
    pub link: usize,
}

impl<'a> Event<'a> {
    /// Reads a record of the ring buffer. The time is in microseconds of `CLOCK_MONOTONIC`, and only
    /// events about a connection or a probe have one.
    pub fn parse(record: &'a [u8]) -> Option<(Self, u32)> {
        let (raw, frame) = record.split_at_checked(size_of::<generated::Event>())?;
        let raw: generated::Event = bytemuck::pod_read_unaligned(raw);
        let (link, remote) = (usize::from(raw.link) % MAX_LINKS, raw.key.remote_address);
        let connection = Connection {
            id: ConnectionId {
                key: raw.key,
                client_isn: raw.client_isn,
            },
            link,
            lan_address: raw.lan_address,
            lan_port: raw.lan_port,
            owners: raw.owners,
            choices: raw.choices,
            algorithm: raw.algorithm,
            affinity: raw.affinity,
            acks: [raw.client_ack, raw.server_ack],
            client_seq: raw.client_seq,
            label: raw.label,
        };
        let answer = Answer {
            connection,
            rtt: (raw.rtt_us != 0).then(|| Duration::from_micros(raw.rtt_us.into())),
            ttl: raw.ttl,
            entrants: raw.entrants,
            answered: raw.answered,
            refused: raw.refused,
        };
        let datagram = Datagram {
            sender: remote,
            id: raw.client_isn,
            link,
        };
        let event = match raw.kind {
            EventKind::WON => Self::Won {
                answer,
                picked: raw.favourite,
                placed: raw.placed,
            },
            EventKind::LOST => Self::Lost(answer),
            EventKind::HELD => Self::Held {
                answer,
                remembered: raw.favourite,
                frame,
            },
            EventKind::REFUSED => Self::Refused { answer, frame },
            EventKind::DATAGRAM_REFUSED => Self::DatagramRefused { link, frame },
            EventKind::STAYED_SILENT => Self::StayedSilent(connection, raw.entrants),
            EventKind::OVER_SHARE | EventKind::OVER_LIMIT => Self::HostRefused(RefusedHost {
                address: raw.lan_address.ip(),
                flows: raw.client_isn,
                is_at_limit: raw.kind == EventKind::OVER_LIMIT,
            }),
            EventKind::FAILED_BACK => Self::FailedBack(connection),
            EventKind::PROGRESSED => Self::Progressed(connection),
            EventKind::SAW_LOSS => Self::SawLoss(connection),
            EventKind::FINISHED => Self::Finished(connection),
            EventKind::DESTINATION_USED => Self::DestinationUsed {
                host: remote.ip(),
                tcp_port: (raw.key.protocol == TCP).then_some(raw.key.remote_port),
            },
            EventKind::PROBE_ANSWERED => Self::ProbeAnswered {
                probe: Probe {
                    slot: link,
                    target: remote.ip(),
                    sequence: raw.client_isn as u16,
                    kind: match raw.key.protocol {
                        TCP => ProbeKind::Syn(0),
                        UDP => ProbeKind::Datagram,
                        _ => ProbeKind::Ping,
                    },
                },
                ttl: raw.ttl,
            },
            EventKind::LOOKED_UP => Self::LookedUp {
                key: raw.key,
                link,
                ttl: raw.ttl,
                frame,
            },
            EventKind::EARLY_FRAGMENT => Self::EarlyFragment { datagram, frame },
            EventKind::FIRST_FRAGMENT => Self::FirstFragment(datagram),
            _ => return None,
        };
        Some((event, raw.at_us))
    }

    pub fn answer(&self) -> Option<&Answer> {
        match self {
            Self::Won { answer, .. }
            | Self::Lost(answer)
            | Self::Held { answer, .. }
            | Self::Refused { answer, .. } => Some(answer),
            _ => None,
        }
    }
}

impl Connection {
    pub fn client(&self) -> SocketAddr {
        SocketAddr::new(self.lan_address.ip(), self.lan_port)
    }

    pub fn remote(&self) -> Address {
        self.id.key.remote_address
    }

    pub fn on_link(self, link: usize) -> Self {
        Self { link, ..self }
    }
}
