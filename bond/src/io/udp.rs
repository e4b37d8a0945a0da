//! The subtunnels' UDP sockets. They send with GSO and receive with GRO.

use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeSpec;
use noq_proto::{EcnCodepoint, FourTuple, Transmit};
use noq_udp::{RecvMeta, UdpSocketState};
use socket2::{Domain, Socket, Type};

use crate::router::Sockets;
use crate::settings::Link;
use crate::transport::{UdpPacket, UdpSink};

const SOCKET_BUFFER: usize = 4 << 20;
const MAX_GSO_BYTES: usize = 65_000;
const READ_BUFFERS: usize = 8;
/// The most packets to read from one socket before doing other work.
const READ_BATCH: usize = 256;

struct UdpSocket {
    socket: Socket,
    state: UdpSocketState,
    /// The most segments in a GSO batch. noq-udp's own limit drops to 1 for good after any EINVAL,
    /// which anyone can cause by sending from port 0.
    segments: usize,
    is_readable: bool,
}

/// Packets for one destination. All but the last have the size of the first.
struct GsoBatch {
    socket: usize,
    first: Transmit,
    packets: usize,
}

pub struct Udp {
    registry: Registry,
    first_token: usize,
    sockets: BTreeMap<usize, UdpSocket>,
    batch: Option<GsoBatch>,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// Packets that could not be sent. The owner resets this when it counts them.
    pub failures: usize,
    /// Slows reading, since the kernel reports only the timestamp of the last packet read.
    pub wants_timestamps: bool,
}

impl Udp {
    pub fn new(registry: &Registry, first_token: usize) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            first_token,
            sockets: BTreeMap::new(),
            batch: None,
            outgoing: Vec::with_capacity(MAX_GSO_BYTES),
            incoming: vec![0; READ_BUFFERS << 16],
            failures: 0,
            wants_timestamps: false,
        })
    }

    pub fn bind(&mut self, id: usize, address: SocketAddr, device: Option<&str>) -> io::Result<()> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind_device(device.map(str::as_bytes))?;
        socket.bind(&address.into())?;
        // Exceed net.core.rmem_max and wmem_max if we have the capability.
        if setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER).is_err()
            || setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER).is_err()
        {
            socket.set_recv_buffer_size(SOCKET_BUFFER)?;
            socket.set_send_buffer_size(SOCKET_BUFFER)?;
        }
        let source = &mut SourceFd(&socket.as_raw_fd());
        (self.registry).register(source, Token(self.first_token + id), Interest::READABLE)?;
        self.add(id, socket, true)
    }

    /// For another thread's [`Udp::add`].
    pub fn duplicate(&self, id: usize) -> io::Result<Socket> {
        self.sockets
            .get(&id)
            .ok_or(io::ErrorKind::NotFound)?
            .socket
            .try_clone()
    }

    /// Unless it `is_read`, it is only for sending.
    pub fn add(&mut self, id: usize, socket: Socket, is_read: bool) -> io::Result<()> {
        let state = UdpSocketState::new((&socket).into())?;
        let entry = UdpSocket {
            socket,
            segments: state.max_gso_segments().get(),
            state,
            is_readable: is_read,
        };
        self.close(id);
        self.sockets.insert(id, entry);
        Ok(())
    }

    pub fn on_event(&mut self, id: usize) {
        if let Some(entry) = self.sockets.get_mut(&id) {
            entry.is_readable = true;
        }
    }

    pub fn is_readable(&self) -> bool {
        self.sockets.values().any(|entry| entry.is_readable)
    }

    /// The received packets, each with the ID of its socket.
    pub fn read(&mut self) -> Vec<(usize, UdpPacket)> {
        let mut arrivals = Vec::new();
        let wants_timestamps = self.wants_timestamps;
        let at_once = if wants_timestamps { 1 } else { READ_BUFFERS };
        for (id, entry) in &mut self.sockets {
            let (limit, mut attempts) = (arrivals.len() + READ_BATCH, 0..READ_BATCH);
            while entry.is_readable && arrivals.len() < limit && attempts.next().is_some() {
                let mut buffers: Vec<_> = (self.incoming.chunks_mut(1 << 16))
                    .take(at_once)
                    .map(IoSliceMut::new)
                    .collect();
                let mut metas = [RecvMeta::default(); READ_BUFFERS];
                let socket = &entry.socket;
                let count = match entry.state.recv(socket.into(), &mut buffers, &mut metas) {
                    Ok(count) => count,
                    // Any other error is about an earlier packet, and reading it clears it.
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => continue,
                    Err(_) => 0,
                };
                entry.is_readable = count == at_once;
                let timestamp = wants_timestamps.then(|| last_timestamp(socket)).flatten();
                for (buffer, meta) in buffers.iter().zip(&metas[..count]) {
                    let packets = buffer[..meta.len].chunks(meta.stride.max(1));
                    arrivals.extend(packets.map(|packet| (*id, arrival(meta, packet, timestamp))));
                }
            }
        }
        arrivals
    }
}

/// SO_TIMESTAMPNS would push other control messages out of noq-udp's buffer.
fn last_timestamp(socket: &Socket) -> Option<Duration> {
    const SIOCGSTAMPNS: libc::Ioctl = 0x8907;
    let mut timestamp = *TimeSpec::new(0, 0).as_ref();
    // SAFETY: this request writes one `timespec`, and is given one.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSTAMPNS, &raw mut timestamp) };
    (status == 0).then(|| TimeSpec::from(timestamp).into())
}

fn arrival(meta: &RecvMeta, packet: &[u8], timestamp: Option<Duration>) -> UdpPacket {
    UdpPacket {
        timestamp,
        path: FourTuple::new(meta.addr, meta.dst_ip),
        ecn: meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)),
        bytes: packet.into(),
    }
}

impl UdpSink for Udp {
    fn flush(&mut self) {
        let Some(batch) = self.batch.take() else {
            return;
        };
        let transmit = noq_udp::Transmit {
            destination: batch.first.destination,
            ecn: (batch.first.ecn).and_then(|ecn| noq_udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: &self.outgoing,
            segment_size: Some(batch.first.size),
            src_ip: batch.first.src_ip,
        };
        if let Some(entry) = self.sockets.get_mut(&batch.socket)
            && let Err(error) = entry.state.try_send((&entry.socket).into(), &transmit)
        {
            self.failures += batch.packets;
            // The outgoing interface does not support GSO.
            if error.raw_os_error() == Some(libc::EIO) {
                entry.segments = 1;
            }
        }
        self.outgoing.clear();
    }

    fn send(&mut self, socket: usize, transmit: &Transmit, packet: &[u8]) {
        let most = (self.sockets.get(&socket)).map_or(1, |entry| entry.segments);
        let route = |transmit: &Transmit| (transmit.destination, transmit.ecn, transmit.src_ip);
        let fits = |batch: &GsoBatch| {
            (batch.socket, route(&batch.first)) == (socket, route(transmit))
                && packet.len() <= batch.first.size
                && self.outgoing.len() == batch.packets * batch.first.size
                && self.outgoing.len() + packet.len() <= MAX_GSO_BYTES
                && batch.packets < most
        };
        if !self.batch.as_ref().is_some_and(fits) {
            self.flush();
        }
        let batch = self.batch.get_or_insert(GsoBatch {
            socket,
            first: Transmit { ..*transmit },
            packets: 0,
        });
        batch.packets += 1;
        self.outgoing.extend_from_slice(packet);
    }
}

impl Sockets for Udp {
    fn open(&mut self, socket: usize, link: &Link, source: IpAddr) -> io::Result<()> {
        self.bind(socket, (source, 0).into(), Some(&link.interface))
    }

    fn close(&mut self, socket: usize) {
        self.flush();
        self.sockets.remove(&socket);
    }
}
