//! One link's QUIC connection. It sends frames, and hands back those that may not have arrived.

use std::mem;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use bytes::Bytes;
use noq_proto::{
    Connection, ConnectionError, ConnectionEvent, ConnectionHandle, DatagramEvent, EndpointEvent,
    Event, PathId, TransportErrorCode,
};
use rustls::AlertDescription;
use rustls::pki_types::CertificateDer;

use super::congestion::Observer;
use super::inflight::InflightLimit;
use super::liveness::Liveness;
use super::tls;
use super::tracker::FrameTracker;
use super::udp::{SharedEndpoint, UdpPacket, UdpSink};
use crate::frame::{Frame, Malformed};
use crate::keys::PublicKey;

pub const CONNECTION_ID_BYTES: usize = 4;
/// What QUIC sets aside in a packet: its header, the tag, and a datagram frame's header.
const OVERHEAD: usize = 1 + CONNECTION_ID_BYTES + 4 + 16 + 9;
/// By then, MTU discovery has reached the link's MTU if the path allows it.
const MTU_SEARCH: Duration = Duration::from_secs(3);

pub struct Subtunnel {
    endpoint: SharedEndpoint,
    handle: ConnectionHandle,
    connection: Connection,
    observer: Observer,
    /// `None` for packet trains.
    inflight_limit: Option<InflightLimit>,
    socket: usize,
    max_payload: u16,
    pub created: Instant,
    /// Until then, the handshake's packet numbers could be mistaken for those of datagrams.
    is_confirmed: bool,
    close_reason: Option<String>,
    last_remote: Option<SocketAddr>,
    /// The rest of the datagram that is being read.
    unread: Bytes,
    /// QUIC's free send buffer while it holds no datagram.
    empty_space: usize,
    pub tracker: FrameTracker,
    pub liveness: Liveness,
}

impl Subtunnel {
    pub(super) fn new(
        now: Instant,
        endpoint: SharedEndpoint,
        (handle, mut connection): (ConnectionHandle, Connection),
        observer: Observer,
        socket: usize,
        max_payload: u16,
    ) -> Self {
        Self {
            endpoint,
            handle,
            empty_space: connection.datagrams().send_buffer_space(),
            connection,
            observer,
            socket,
            max_payload,
            inflight_limit: Some(InflightLimit::default()),
            created: now,
            is_confirmed: false,
            close_reason: None,
            last_remote: None,
            unread: Bytes::new(),
            tracker: FrameTracker::default(),
            liveness: Liveness::new(now),
        }
    }

    pub fn handle(&self) -> ConnectionHandle {
        self.handle
    }

    pub fn peer_key(&self) -> Option<PublicKey> {
        let identity = self.connection.crypto_session().peer_identity()?;
        let keys = identity.downcast::<Vec<CertificateDer>>().ok()?;
        tls::key_in(keys.first()?).filter(|_| self.is_confirmed)
    }

    pub fn remote(&self) -> Option<SocketAddr> {
        let remote = self.connection.network_path(PathId::ZERO).ok()?.remote();
        Some(SocketAddr::new(remote.ip().to_canonical(), remote.port()))
    }

    /// Why the connection has ended, if it has.
    pub fn close_reason(&self) -> Option<&str> {
        self.close_reason.as_deref()
    }

    pub fn srtt(&self) -> Duration {
        let srtt = self.connection.rtt(PathId::ZERO).unwrap_or_default();
        srtt.max(Duration::from_micros(1))
    }

    pub fn min_rtt(&self) -> Duration {
        self.observer.state().min_rtt
    }

    /// The part of the congestion window that is used.
    pub fn window(&self) -> u64 {
        let window = self.congestion_window();
        (self.inflight_limit.as_ref()).map_or(window, |limit| limit.usable(window))
    }

    fn congestion_window(&self) -> u64 {
        (self.connection.congestion_state(PathId::ZERO)).map_or(0, |state| state.window())
    }

    /// Bytes in flight, and bytes that wait to be sent.
    pub fn unacked_bytes(&self) -> (u64, u64) {
        (self.observer.state().in_flight, self.tracker.queued_bytes())
    }

    pub fn slot_bytes(&self) -> u64 {
        self.connection.current_mtu().into()
    }

    /// How many bytes of frames a datagram holds.
    pub fn room(&self) -> usize {
        usize::from(self.connection.current_mtu()) - OVERHEAD
    }

    /// The room to clamp an MSS to. During MTU discovery, assume that it will succeed.
    pub fn expected_room(&self, now: Instant) -> usize {
        match now < self.created + MTU_SEARCH {
            true => usize::from(self.max_payload) - OVERHEAD,
            false => self.room(),
        }
    }

    /// Lets packets leave back to back, for packet trains.
    pub fn lift_congestion_control(&mut self) {
        self.observer.state().is_unlimited = true;
        self.inflight_limit = None;
    }

    /// For a router, where each connection has its own endpoint. False if the packet is not for it.
    pub fn on_packet(&mut self, now: Instant, packet: UdpPacket) -> bool {
        let event = packet.feed(now, &self.endpoint, &mut Vec::new());
        let Some(DatagramEvent::ConnectionEvent(_, event)) = event else {
            return false;
        };
        self.on_quic_event(event);
        true
    }

    pub fn on_quic_event(&mut self, event: ConnectionEvent) {
        self.connection.handle_event(event);
        self.poll_events();
    }

    /// Read all frames after each packet: QUIC acknowledges even datagrams that it has no room for.
    pub fn next_frame(&mut self) -> Option<Result<Frame, Malformed>> {
        while self.unread.is_empty() {
            self.unread = self.connection.datagrams().recv()?;
            self.tracker.counters.received_bytes += self.unread.len() as u64;
        }
        Some(Frame::decode(&mut self.unread).inspect_err(|_| self.unread.clear()))
    }

    fn poll_events(&mut self) {
        while let Some(event) = self.connection.poll_endpoint_events() {
            // `drop` reports the connection as drained, which must happen only once.
            if !event.is_drained()
                && let Some(answer) = self.endpoint.lock().handle_event(self.handle, event)
            {
                self.connection.handle_event(answer);
            }
        }
        while let Some(event) = self.connection.poll() {
            match event {
                Event::HandshakeConfirmed => {
                    self.is_confirmed = true;
                    *self.observer.state() = Default::default();
                }
                Event::ConnectionLost { reason } => self.close_reason = Some(explain(&reason)),
                _ => {}
            }
        }
    }

    /// Runs the timers, and learns what became of the packets in flight.
    pub fn advance(&mut self, now: Instant) {
        if self.connection.poll_timeout().is_some_and(|due| due <= now) {
            self.connection.handle_timeout(now);
            self.poll_events();
        }
        if self.is_confirmed {
            // After a NAT rebinding, packets to the old port are lost, but not to congestion.
            let remote = self.remote();
            if mem::replace(&mut self.last_remote, remote) != remote {
                self.tracker.abandon_all();
            }
            self.process_acks(now);
            self.check_staged();
            self.liveness.check(now, self.srtt());
            if self.pings_at().is_some_and(|due| due <= now) {
                self.tracker.push(Frame::Padding(0), false);
            }
        }
    }

    fn process_acks(&mut self, now: Instant) {
        let mut state = self.observer.state();
        let acknowledged = state.acknowledged.take();
        (self.tracker).process_acks(mem::take(&mut state.outcomes), acknowledged);
        if let Some((rtt, limit)) = state.fresh_rtt.take().zip(self.inflight_limit.as_mut()) {
            let delivered = self.tracker.counters.delivered_bytes;
            limit.on_ack(now, rtt, delivered, self.liveness.last_full);
            state.window_cap = limit.window_cap();
        }
        if acknowledged.is_some() {
            self.liveness.on_ack(now, self.tracker.has_in_flight());
        }
    }

    /// When the MTU shrinks, QUIC either drops the staged datagram or never sends it.
    fn check_staged(&mut self) {
        if self.has_staged_left() {
            self.tracker.unstage();
        } else if self.tracker.staged_bytes() > Some(self.room()) {
            self.close_reason = Some("its path has changed".into());
        }
    }

    fn has_staged_left(&mut self) -> bool {
        self.tracker.staged_bytes().is_some()
            && self.connection.datagrams().send_buffer_space() == self.empty_space
    }

    fn pings_at(&self) -> Option<Instant> {
        (self.is_confirmed && self.tracker.queued_bytes() == 0).then(|| self.liveness.pings_at())
    }

    pub fn due(&self) -> Option<Instant> {
        let stall = self.liveness.stalls_at(self.srtt());
        let timers = [self.connection.poll_timeout(), stall, self.pings_at()];
        timers.into_iter().flatten().min()
    }

    /// Sends one packet at a time, so that each datagram is paired with its packet's number.
    pub fn transmit(&mut self, now: Instant, udp: &mut dyn UdpSink) {
        let (in_flight, queued) = self.unacked_bytes();
        let is_full = in_flight + queued + self.slot_bytes() > self.window();
        let mut packet = Vec::new();
        self.stage(now);
        while self.send_packet(now, &mut packet, udp) {
            if self.has_staged_left() {
                let number = self.observer.state().last_sent;
                self.tracker.on_packet_sent(number, packet.len());
                self.liveness.on_sent(now);
            }
            // The kernel may refuse an MTU probe, and with it the rest of its GSO batch.
            if packet.len() as u64 > self.slot_bytes() {
                udp.flush();
            }
            self.stage(now);
        }
        if is_full {
            let mut state = self.observer.state();
            state.full_until = state.last_sent;
            self.liveness.last_full = Some(now);
        }
    }

    fn send_packet(&mut self, now: Instant, packet: &mut Vec<u8>, udp: &mut dyn UdpSink) -> bool {
        packet.clear();
        let transmit = (self.connection).poll_transmit(now, NonZeroUsize::MIN, packet);
        (transmit.inspect(|transmit| udp.send(self.socket, transmit, packet))).is_some()
    }

    /// Hands QUIC a datagram only if it can leave now. One that waited would hold up QUIC's ACKs.
    fn stage(&mut self, now: Instant) {
        let (in_flight, queued) = self.unacked_bytes();
        if self.tracker.staged_bytes().is_some() || queued == 0 || !self.is_confirmed {
            return;
        }
        self.liveness.expect_ack(now);
        let window = match self.tracker.has_urgent() {
            true => self.congestion_window(),
            false => self.window(),
        };
        if in_flight + self.slot_bytes() > window && self.tracker.has_in_flight() {
            return;
        }
        let datagram = self.tracker.stage(self.room());
        if let Err(error) = self.connection.datagrams().send(datagram.into(), false) {
            self.tracker.unstage();
            self.close_reason.get_or_insert(error.to_string());
        }
    }

    /// Sends one CONNECTION_CLOSE. If that is lost, the other end times out.
    pub fn close(&mut self, now: Instant, reason: &str, udp: &mut dyn UdpSink) {
        self.tracker.abandon_all();
        (self.connection).close(now, 0u8.into(), reason.to_owned().into());
        self.send_packet(now, &mut Vec::new(), udp);
    }
}

impl Drop for Subtunnel {
    fn drop(&mut self) {
        self.poll_events();
        (self.endpoint.lock()).handle_event(self.handle, EndpointEvent::drained());
    }
}

/// Says why a connection ended, and what to do about it where that is known.
fn explain(error: &ConnectionError) -> String {
    let denied = TransportErrorCode::crypto(AlertDescription::AccessDenied.into());
    match error {
        ConnectionError::TransportError(error) if error.code == denied => {
            "the other end's key is not the pinned one; check `hub_key`".into()
        }
        ConnectionError::ConnectionClosed(close) if close.error_code == denied => {
            "the hub does not know this router's key; add it there as a [[hub.peer]]".into()
        }
        ConnectionError::ApplicationClosed(close) => {
            let reason = String::from_utf8_lossy(&close.reason[..close.reason.len().min(100)]);
            format!("the other end closed it: {}", reason.escape_debug())
        }
        ConnectionError::Reset => "the other end has forgotten it, as after a restart".into(),
        other => other.to_string().escape_debug().take(200).collect(),
    }
}
