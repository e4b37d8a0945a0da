//! The state that a router keeps for its hub, and a hub for each router: member links and session.

use std::time::{Duration, Instant};

use crate::bucket::Bucket;
use crate::class::Class;
use crate::drops::{Drops, Reason};
use crate::frame::{Fragment, Frame, Offer, PACKET_OVERHEAD, STRIPE_OVERHEAD};
use crate::keys::PublicKey;
use crate::member::Member;
use crate::packet::{Header, SYN};
use crate::report::BondReport;
use crate::schedule::Scheduler;
use crate::session::{ActivePaths, Session};
use crate::settings::{DEVICE_MTU, Families, Mode};
use crate::streams::Streams;
use crate::transport::UdpSink;

const HOUSEKEEPING: Duration = Duration::from_millis(250);
/// By then QUIC's probes have backed off, so a new connection notices the link's return sooner.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);
/// While a rate limit holds packets back.
const PACING: Duration = Duration::from_millis(2);
/// A session outlasts a loss of all links for this long.
pub const SESSION_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Peer {
    pub key: PublicKey,
    pub members: Vec<Member>,
    pub session: Session,
    pub config: Option<(Mode, Scheduler)>,
    pub families: Families,
    /// The hub's, at either end.
    pub offer: Offer,
    pub wants_forwards: bool,
    pub rate_limit: Option<Bucket>,
    pub drops: Drops,
    pub random: fastrand::Rng,
    pub last_worked: Option<Instant>,
    sessions: u64,
    next_housekeeping: Instant,
    /// When to call [`Peer::tick`] at the latest.
    pub due: Instant,
}

impl Peer {
    pub fn new(now: Instant, key: PublicKey, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            key,
            members: Vec::new(),
            session: Session::new(now, Scheduler::Htmt, &mut random),
            config: None,
            families: Families::default(),
            offer: Offer::default(),
            wants_forwards: false,
            rate_limit: None,
            drops: Drops::default(),
            random,
            last_worked: None,
            sessions: 0,
            next_housekeeping: now,
            due: now,
        }
    }

    /// Ends the session with all its subtunnels, and readies the next.
    pub fn restart(&mut self, now: Instant, reason: &str, udp: &mut dyn UdpSink) {
        for member in &mut self.members {
            member.close(now, reason, udp);
        }
        let packets = self.session.buffers.queues.packets() + self.session.reorder.packets();
        self.drops.add(Reason::SessionEnded, packets);
        let scheduler = self.config.map_or(Scheduler::Htmt, |config| config.1);
        let next = Session::new(now, scheduler, &mut self.random);
        let ended = std::mem::replace(&mut self.session, next);
        self.session.local_id = ended.local_id.wrapping_add(1);
        self.streams().take_over(ended.buffers.streams);
        self.due = now;
    }

    pub fn begin_session(&mut self, now: Instant, remote_id: u64) {
        self.session.remote_id = Some(remote_id);
        self.last_worked = Some(now);
        self.sessions += 1;
    }

    pub fn has_timed_out(&self, now: Instant) -> bool {
        let is_too_old = |at| now > at + SESSION_TIMEOUT;
        self.session.remote_id.is_some() && self.last_worked.is_some_and(is_too_old)
    }

    pub fn disconnect(&mut self, now: Instant, index: usize, reason: &str, udp: &mut dyn UdpSink) {
        let unacked = self.members[index].close(now, reason, udp);
        self.session.reinject(now, unacked);
        self.due = now;
    }

    /// Queues a packet for the other end. Returns whether its flow is new, or was idle.
    pub fn send_packet(
        &mut self,
        now: Instant,
        header: &Header,
        class: Class,
        mut packet: Vec<u8>,
    ) -> bool {
        if packet.len() > DEVICE_MTU as usize {
            self.drops.count(Reason::MalformedPacket);
            return false;
        }
        self.clamp_mss(now, header, &mut packet);
        let queues = &mut self.session.buffers.queues;
        let (flow, is_new) = queues.id_of(&header.flow);
        queues.push(now, flow, packet.into(), &mut self.drops);
        self.session.schedule.wake(now, flow, class);
        self.due = now;
        is_new
    }

    pub fn clamp_mss(&self, now: Instant, header: &Header, packet: &mut [u8]) {
        if (header.tcp_flags(packet)).is_some_and(|flags| flags & SYN != 0) {
            let subtunnels = self.members.iter().filter_map(|one| one.subtunnel.as_ref());
            if let Some(room) = subtunnels.map(|one| one.expected_room(now)).min() {
                header.clamp_mss(
                    packet,
                    room - PACKET_OVERHEAD - usize::from(self.stripes()) * STRIPE_OVERHEAD,
                );
            }
        }
    }

    fn stripes(&self) -> bool {
        self.offer.stripes
            && self
                .config
                .is_some_and(|config| config.1 == Scheduler::Stripe)
    }

    /// The next frame that has arrived on a member link.
    pub fn next_frame(&mut self, now: Instant, index: usize) -> Option<Frame> {
        self.due = now;
        let subtunnel = self.members.get_mut(index)?.subtunnel.as_mut()?;
        loop {
            match subtunnel.next_frame()? {
                Ok(frame) => return Some(frame),
                Err(_) => self.drops.count(Reason::MalformedFrame),
            }
        }
    }

    /// The next packet that is complete, and whose turn in its flow it is.
    pub fn next_packet(&mut self) -> Option<(Header, Vec<u8>)> {
        self.session.reorder.ready.pop_front()
    }

    fn accept_fragment(&mut self, now: Instant, fragment: Fragment) {
        let (number, follows) = (fragment.packet, fragment.follows);
        let Some(mut packet) = self.session.reassembly.add(fragment, &mut self.drops) else {
            return;
        };
        let Some(header) = Header::of(&packet) else {
            return self.drops.count(Reason::MalformedPacket);
        };
        self.clamp_mss(now, &header, &mut packet);
        let previous =
            (follows.filter(|back| *back > 0)).map(|back| number.wrapping_sub(back.into()));
        let previous =
            previous.map(|previous| (previous, self.session.reassembly.has_finished(previous)));
        self.session
            .reorder
            .add(now, number, previous, (header, packet));
    }

    /// Handles the frames that router and hub treat alike.
    pub fn accept(&mut self, now: Instant, frame: Frame) {
        match frame {
            Frame::Padding(_) => {}
            Frame::Packet(fragment) => self.accept_fragment(now, fragment),
            Frame::Stream(stream, message) => {
                if self.streams().take(stream, message).is_none() {
                    self.drops.count(Reason::UnexpectedFrame);
                }
            }
            _ => self.drops.count(Reason::UnexpectedFrame),
        }
    }

    pub fn streams(&mut self) -> &mut Streams {
        &mut self.session.buffers.streams
    }

    fn rank_in_use(&self) -> Option<u8> {
        let working = self.members.iter().filter(|member| member.is_working());
        working.map(|member| member.rank).min()
    }

    /// Does all that is due, and sends all that can be sent.
    pub fn tick(&mut self, now: Instant, udp: &mut dyn UdpSink) {
        if self.session.is_overloaded() {
            self.restart(now, "too much has gone unacknowledged", udp);
        }
        self.run_timers(now, udp);
        if now >= self.next_housekeeping {
            self.next_housekeeping = now + HOUSEKEEPING;
            self.session.expire(now, &mut self.drops);
            self.members.iter_mut().for_each(|one| one.record(now));
        }
        let timers = [
            self.dispatch_within_limit(now),
            self.session.reorder.expire(now),
        ];
        self.due = timers
            .into_iter()
            .flatten()
            .fold(self.next_housekeeping, Instant::min);
        for subtunnel in (self.members.iter_mut()).filter_map(|member| member.subtunnel.as_mut()) {
            subtunnel.transmit(now, udp);
            self.due = subtunnel.due().map_or(self.due, |due| due.min(self.due));
        }
    }

    fn run_timers(&mut self, now: Instant, udp: &mut dyn UdpSink) {
        for index in 0..self.members.len() {
            let Some(subtunnel) = &mut self.members[index].subtunnel else {
                continue;
            };
            subtunnel.advance(now);
            let is_silent =
                subtunnel.liveness.silence(now) > LONGEST_SILENCE.max(6 * subtunnel.srtt());
            let silence = is_silent.then_some("the other end has stopped answering");
            if let Some(reason) = subtunnel.close_reason().or(silence).map(str::to_owned) {
                self.disconnect(now, index, &reason, udp);
            }
        }
    }

    /// What the limit holds back waits in the flows' queues, as it does for a full link.
    fn dispatch_within_limit(&mut self, now: Instant) -> Option<Instant> {
        let queued = |members: &[Member]| {
            members
                .iter()
                .filter_map(Member::path)
                .map(|path| path.queued)
                .sum::<u64>()
        };
        let Some(mut bucket) = self.rate_limit.take() else {
            return self.dispatch(now, u64::MAX);
        };
        let before = queued(&self.members);
        let due = self.dispatch(now, bucket.available(now) as u64);
        bucket.take(queued(&self.members).saturating_sub(before));
        let is_short = bucket.available(now) < bucket.burst() / 2.0;
        self.rate_limit = Some(bucket);
        if is_short { Some(now + PACING) } else { due }
    }

    /// Each path may take `allowance` bytes.
    fn dispatch(&mut self, now: Instant, allowance: u64) -> Option<Instant> {
        let rank = self.rank_in_use();
        if rank.is_some() {
            self.last_worked = Some(now);
        }
        let mut active = ActivePaths {
            can_stripe: self.stripes(),
            is_over_limit: allowance == 0,
            ..ActivePaths::default()
        };
        for member in &mut self.members {
            let path = member.path();
            let Some(subtunnel) = &mut member.subtunnel else {
                continue;
            };
            // Reinject a stalled subtunnel's frames only if another one can carry them.
            if subtunnel.liveness.is_stalled() && rank.is_some() {
                subtunnel.tracker.abandon_all();
            }
            self.session.reinject(now, subtunnel.tracker.take_unacked());
            let is_standby = rank.is_some_and(|rank| member.rank > rank);
            subtunnel.liveness.is_standby = is_standby;
            if let Some(mut path) = path.filter(|_| !is_standby && !subtunnel.liveness.is_stalled())
            {
                path.in_flight = (path.in_flight).max(
                    path.window
                        .saturating_sub(path.queued.saturating_add(allowance)),
                );
                active.paths.push(path);
                active.subtunnels.push(subtunnel);
            }
        }
        self.session.dispatch(now, active, &mut self.drops)
    }

    pub fn report(&self, now: Instant) -> BondReport {
        let rank = self.rank_in_use();
        BondReport {
            public_key: self.key,
            up: rank.is_some(),
            mode: self.config.map(|config| config.0),
            scheduler: self.config.map(|config| match config.1 {
                Scheduler::Stripe if rank.is_some() && !self.stripes() => Scheduler::Htmt,
                scheduler => scheduler,
            }),
            families: self.families,
            sessions: self.sessions,
            queued_bytes: self.session.buffers.queues.bytes() as u64,
            proxy: self.session.buffers.streams.report(),
            subtunnels: (self.members.iter().map(|member| member.report(now, rank))).collect(),
            drops: self.drops.by_name(),
            takes_new_flows: false,
            forwards: Vec::new(),
            backups: Vec::new(),
        }
    }
}
