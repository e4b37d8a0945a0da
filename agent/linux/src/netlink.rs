//! Requests over any netlink family. The kernel answers within the call, so they simply block.

use std::io;
use std::ops::ControlFlow;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REQUEST, NetlinkBuffer,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::AddressFamily;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use nix::sys::socket::{setsockopt, sockopt::SndBufForce};
use synrace_net::Family;

/// The kernel fills no datagram beyond 32 KiB, unless a single message needs it.
pub const RECEIVE_BYTES: usize = 64 << 10;

pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    /// For interfaces, addresses, routes and `tc`.
    pub fn route() -> io::Result<Self> {
        Self::open(NETLINK_ROUTE)
    }

    pub(crate) fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            sequence: 0,
            buffer: Vec::with_capacity(RECEIVE_BYTES),
        })
    }

    pub fn change<M: Message>(&mut self, message: M, flags: u16) -> io::Result<()> {
        self.exchange([(message, flags | NLM_F_ACK)], |_| {})
    }

    /// Succeeds if it exists already.
    pub fn create<M: Message>(&mut self, message: M) -> io::Result<()> {
        let outcome = self.change(message, NLM_F_CREATE | NLM_F_EXCL);
        tolerate(outcome, &[libc::EEXIST])
    }

    pub fn get<M: Message>(&mut self, request: M) -> io::Result<M> {
        let mut answer = None;
        self.exchange([(request, NLM_F_ACK)], |message| answer = Some(message))?;
        answer.ok_or_else(|| io::Error::other("the kernel's answer was unreadable"))
    }

    /// Keeps only what `pick` returns, since a routing table may hold the whole Internet.
    pub fn dump<M: Message, T>(
        &mut self,
        request: M,
        mut pick: impl FnMut(M) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut attempts_left = 8;
        loop {
            let mut picked = Vec::new();
            let request = [(request.clone(), NLM_F_DUMP)];
            match self.exchange(request, |message| picked.extend(pick(message))) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted && attempts_left > 0 => {
                    attempts_left -= 1;
                }
                outcome => return outcome.map(|()| picked),
            }
        }
    }

    /// Lists only what `request` selects, until `on_answer` has seen enough. The kernel works a
    /// datagram at a time, and closing the socket is the only way to spare it the rest.
    pub(crate) fn dump_start<M: Message>(
        mut self,
        request: M,
        on_answer: impl FnMut(M) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.socket.set_netlink_get_strict_chk(true)?;
        self.converse([(request, NLM_F_DUMP)], on_answer)
    }

    /// Sends the messages in one datagram. Exactly one must ask for an acknowledgement or a dump.
    pub fn exchange<M: Message>(
        &mut self,
        messages: impl IntoIterator<Item = (M, u16)>,
        mut on_answer: impl FnMut(M),
    ) -> io::Result<()> {
        self.converse(messages, |message| {
            on_answer(message);
            ControlFlow::Continue(())
        })
    }

    fn converse<M: Message>(
        &mut self,
        messages: impl IntoIterator<Item = (M, u16)>,
        mut on_answer: impl FnMut(M) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        self.buffer.clear();
        for (message, flags) in messages {
            let mut header = NetlinkHeader::default();
            header.flags = NLM_F_REQUEST | flags;
            header.sequence_number = self.sequence;
            let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
            message.finalize();
            let start = self.buffer.len();
            self.buffer.resize(start + message.buffer_len(), 0);
            message.serialize(&mut self.buffer[start..]);
        }
        if self.buffer.len() > RECEIVE_BYTES {
            // A transaction must be one datagram. If this is refused, the send says whether it fits.
            let _ = setsockopt(&self.socket, SndBufForce, &self.buffer.len());
        }
        self.socket.send(&self.buffer, 0)?;
        let mut outcome = Ok(());
        loop {
            self.buffer.clear();
            self.socket.recv(&mut self.buffer, 0)?;
            let answers = messages_in::<M>(&self.buffer);
            for answer in answers.filter(|answer| answer.header.sequence_number == self.sequence) {
                if answer.header.flags & NLM_F_DUMP_INTR != 0 {
                    outcome = Err(io::ErrorKind::Interrupted.into());
                }
                match answer.payload {
                    NetlinkPayload::InnerMessage(message) => match on_answer(message) {
                        ControlFlow::Break(()) => return outcome,
                        ControlFlow::Continue(()) => {}
                    },
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return outcome,
                    _ => {}
                }
            }
        }
    }
}

/// A non-blocking socket for the notifications of some multicast groups.
pub(crate) fn subscribe(protocol: isize, groups: &[u32]) -> io::Result<Socket> {
    let mut socket = Socket::new(protocol)?;
    socket.bind_auto()?;
    socket.set_non_blocking(true)?;
    for group in groups {
        socket.add_membership(*group)?;
    }
    Ok(socket)
}

pub fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}

pub trait Message: NetlinkSerializable + NetlinkDeserializable + Clone {}

impl<M: NetlinkSerializable + NetlinkDeserializable + Clone> Message for M {}

/// Skips what it cannot decode: one exotic interface must not hide the others.
pub fn messages_in<M: Message>(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkMessage<M>> {
    let split = move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = datagram.get(..length)?;
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or(&[]);
        Some(message)
    };
    // netlink-packet-netfilter panics if a nested constant has a wrong length.
    let decode = |bytes| std::panic::catch_unwind(move || NetlinkMessage::deserialize(bytes).ok());
    std::iter::from_fn(split).filter_map(move |bytes| decode(bytes).ok()?)
}

/// Treats the given error numbers as success, for changes that may have happened already.
pub fn tolerate(outcome: io::Result<()>, harmless: &[i32]) -> io::Result<()> {
    match outcome {
        Err(error) if error.raw_os_error().is_some_and(|n| harmless.contains(&n)) => Ok(()),
        outcome => outcome,
    }
}
