//! What the handshakes and pings say of the way to each host, and so of each link's queue and jitter.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use smart_default::SmartDefault;
use synrace_common::{Address, Family, LinkSet, MAX_LINKS};

const MAX_HOSTS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// A path's least RTT is the least of this long, or of up to twice as long.
const BASE_PERIOD: Duration = Duration::from_secs(1800);
const QUEUE_SAMPLES: usize = 5;
const JITTER_SAMPLES: usize = 9;
/// Without a sample for this long, nothing is known of a link's queue.
const QUEUE_LIFETIME: Duration = Duration::from_secs(15);
/// Fewer answers may all have stood in one queue.
const TO_SETTLE: u8 = 3;
/// Less is noise.
pub const NOTABLE_QUEUE: Duration = Duration::from_millis(10);

/// The datapath is told again after this long, or when a delay has moved by a fifth and by this much.
const RETELL_AFTER: Duration = Duration::from_secs(120);
const RETELL_BEYOND: Duration = Duration::from_millis(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Handshake,
    Ping,
}

/// How far away whoever answered was.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sighting {
    pub rtt: Option<Duration>,
    pub hops: u8,
}

impl Sighting {
    /// Hosts send with a TTL of 64, 128 or 255.
    pub fn new(rtt: Option<Duration>, ttl: u8) -> Self {
        let initial = [64, 128, 255].into_iter().find(|initial| ttl <= *initial);
        let hops = initial.unwrap_or(ttl) - ttl;
        Self { rtt, hops }
    }

    pub fn is_far_quicker_than(self, other: Self) -> bool {
        (self.rtt.zip(other.rtt))
            .is_some_and(|(own, other)| own * 2 + Duration::from_millis(4) < other)
    }
}

/// The latest samples, in microseconds.
#[derive(Clone, Copy, SmartDefault)]
struct Window<const N: usize> {
    #[default([0; N])]
    samples: [u32; N],
    count: u32,
}

impl<const N: usize> Window<N> {
    fn add(&mut self, sample: Duration) {
        self.samples.rotate_right(1);
        self.samples[0] = micros(sample);
        self.count = (self.count + 1).min(N as u32);
    }

    fn median(mut self) -> Option<Duration> {
        let samples = &mut self.samples[..self.count as usize];
        samples.sort_unstable();
        let middle = samples.len().checked_sub(1)? / 2;
        Some(Duration::from_micros(samples[middle].into()))
    }
}

pub fn micros(time: Duration) -> u32 {
    time.as_micros().min(1 << 28) as u32
}

/// The answers of one kind from one host over one link, in microseconds.
#[derive(Clone, Copy)]
struct Timing {
    /// In this period, and in the one before.
    least: [u32; 2],
    latest: u32,
    answers: u8,
    hops: u8,
    /// It has been timed while the link had no queue, so its least RTT has none.
    is_clean: bool,
}

impl Timing {
    fn least(self) -> Duration {
        Duration::from_micros(self.least[0].min(self.least[1]).into())
    }
}

#[derive(Clone, Copy, Default)]
struct Path {
    /// By source. A proxy that answers handshakes sets them far apart.
    timings: [Option<Timing>; 2],
    /// Without the link's queue.
    delays: Window<3>,
}

struct Host {
    paths: [Path; MAX_LINKS],
    period_began: Instant,
    told: Option<(Instant, [Duration; MAX_LINKS])>,
}

#[derive(Clone, Copy, Default)]
struct Link {
    /// To a typical host.
    delay: Option<Duration>,
    queues: Window<QUEUE_SAMPLES>,
    queue_sampled_at: Option<Instant>,
    jitters: Window<JITTER_SAMPLES>,
    /// Of the nearest host that has answered a ping.
    least_hops: Option<u8>,
}

#[derive(SmartDefault)]
pub struct Delays {
    #[default(LruCache::new(MAX_HOSTS))]
    hosts: LruCache<Address, Box<Host>>,
    links: [[Link; MAX_LINKS]; 2],
    /// For the datapath: hosts and networks, with the delay on each link.
    pub news: Vec<(Address, [Duration; MAX_LINKS])>,
}

impl Link {
    fn queue(&self, now: Instant) -> Option<Duration> {
        self.queue_sampled_at
            .filter(|at| now < *at + QUEUE_LIFETIME)?;
        self.queues.median()
    }
}

impl Delays {
    /// Returns whether the link's queue seems to have changed.
    pub fn add(
        &mut self,
        now: Instant,
        remote: Address,
        slot: usize,
        source: Source,
        seen: Sighting,
    ) -> bool {
        let Some(rtt) = seen.rtt else { return false };
        let links = &mut self.links[remote.family() as usize];
        let host = self.hosts.get_or_insert_mut(remote, || {
            Box::new(Host {
                paths: Default::default(),
                period_began: now,
                told: None,
            })
        });
        host.age(now);
        let (link, path) = (&mut links[slot], &mut host.paths[slot]);
        let queue = link.queue(now).unwrap_or_default();
        let before = path.timings[source as usize];
        let mut timing = before.unwrap_or(Timing {
            least: [u32::MAX; 2],
            latest: 0,
            answers: 0,
            hops: seen.hops,
            is_clean: false,
        });
        timing.least[0] = timing.least[0].min(micros(rtt));
        (timing.latest, timing.hops) = (micros(rtt), seen.hops);
        timing.answers = timing.answers.saturating_add(1);
        timing.is_clean |= queue < NOTABLE_QUEUE;
        path.timings[source as usize] = Some(timing);
        if source == Source::Ping {
            link.least_hops = Some(
                link.least_hops
                    .map_or(seen.hops, |least| least.min(seen.hops)),
            );
        } else if path
            .sighting(Source::Ping)
            .is_some_and(|ping| seen.is_far_quicker_than(ping))
        {
            return false;
        }
        let mut has_changed = false;
        if let Some(before) = before.filter(|before| before.is_clean) {
            let sample = rtt.saturating_sub(timing.least());
            has_changed = sample.abs_diff(queue) > (queue / 2).max(NOTABLE_QUEUE * 2);
            if link.queue(now).is_none() {
                link.queues = Window::default();
            }
            link.queues.add(sample);
            link.queue_sampled_at = Some(now);
            (link.jitters).add(Duration::from_micros(
                before.latest.abs_diff(timing.latest).into(),
            ));
        }
        let floor = if timing.is_clean {
            timing.least()
        } else {
            Duration::ZERO
        };
        (path.delays).add(
            rtt.saturating_sub(link.queue(now).unwrap_or_default())
                .max(floor),
        );
        host.teach(links, slot);
        if let Some(delays) = host.news(now, links) {
            self.news
                .extend([(remote, delays), (network_of(remote), delays)]);
        }
        has_changed
    }

    /// Gives the host's least RTT and its latest number of hops, by slot.
    pub fn sightings(&self, remote: Address) -> impl Fn(usize, Source) -> Option<Sighting> + Copy {
        let host = self.hosts.peek(&remote);
        move |slot, source| host?.paths[slot].sighting(source)
    }

    /// Whether the host has answered enough pings on the link to go by their least RTT.
    pub fn has_settled(&self, remote: Address, slot: usize) -> bool {
        (self.hosts.peek(&remote))
            .and_then(|host| host.paths[slot].timings[Source::Ping as usize])
            .is_some_and(|pings| pings.answers >= TO_SETTLE)
    }

    pub fn least_hops(&self, family: Family, slot: usize) -> Option<u8> {
        self.links[family as usize][slot].least_hops
    }

    /// To a typical host, without the queue.
    pub fn delay(&self, family: Family, slot: usize) -> Option<Duration> {
        self.links[family as usize][slot].delay
    }

    pub fn queue(&self, now: Instant, family: Family, slot: usize) -> Option<Duration> {
        self.links[family as usize][slot].queue(now)
    }

    /// How much one RTT usually differs from the one before.
    pub fn jitter(&self, family: Family, slot: usize) -> Option<Duration> {
        self.links[family as usize][slot].jitters.median()
    }

    pub fn forget(&mut self, slot: usize) {
        (self.links.iter_mut()).for_each(|links| links[slot] = Link::default());
        (self.hosts.iter_mut()).for_each(|(_, host)| host.paths[slot] = Path::default());
    }
}

impl Path {
    fn sighting(&self, source: Source) -> Option<Sighting> {
        self.timings[source as usize].map(|timing| Sighting {
            rtt: Some(timing.least()),
            hops: timing.hops,
        })
    }
}

impl Host {
    fn age(&mut self, now: Instant) {
        if now < self.period_began + BASE_PERIOD {
            return;
        }
        self.period_began = now;
        for timing in self.paths.iter_mut().flat_map(|path| &mut path.timings) {
            let least = timing
                .map(|old| old.least[0])
                .filter(|least| *least < u32::MAX);
            *timing = timing.zip(least).map(|(old, least)| Timing {
                least: [u32::MAX, least],
                ..old
            });
        }
    }

    fn timed(&self) -> LinkSet {
        LinkSet::ALL.filter(|slot| self.paths[slot].delays.count > 0)
    }

    /// Links are compared on the same hosts, so a host that only one has reached gives it just a start.
    fn teach(&self, links: &mut [Link; MAX_LINKS], slot: usize) {
        let timed = self.timed();
        if !timed.has_several() && links[slot].delay.is_some() {
            return;
        }
        for slot in timed.slots() {
            let own = self.paths[slot].delays.median().unwrap_or_default();
            links[slot].delay = Some(links[slot].delay.map_or(own, |old| (old * 3 + own) / 4));
        }
    }

    /// A link that has not reached this host is taken to compare with the others as it usually does.
    fn news(&mut self, now: Instant, links: &[Link; MAX_LINKS]) -> Option<[Duration; MAX_LINKS]> {
        let known = self
            .timed()
            .slots()
            .next()
            .filter(|_| self.timed().has_several())?;
        let usual = |slot: usize| links[slot].delay.unwrap_or(Duration::from_secs(1));
        let reference = self.paths[known].delays.median()?;
        let delays = std::array::from_fn(|slot| {
            let own = self.paths[slot].delays.median();
            own.unwrap_or_else(|| (reference + usual(slot)).saturating_sub(usual(known)))
        });
        let is_told = self.told.is_some_and(|(at, told)| {
            let is_near = |slot: usize| {
                told[slot].abs_diff(delays[slot]) <= (told[slot] / 5).max(RETELL_BEYOND)
            };
            now < at + RETELL_AFTER && self.timed().slots().all(is_near)
        });
        (!is_told).then(|| self.told.insert((now, delays)).1)
    }
}

/// Its /24 or /48, as `ebpf/bpf/choice/grades.h` looks it up.
fn network_of(mut host: Address) -> Address {
    let kept = match host.family() {
        Family::V4 => 15,
        Family::V6 => 6,
    };
    host.octets[kept..].fill(0);
    host
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::race::examples::ms;

    fn time(delays: &mut Delays, now: Instant, host: u8, rtts: [u64; 2]) {
        for (slot, rtt) in rtts.into_iter().enumerate() {
            let (host, seen) = (
                IpAddr::from([203, 0, 113, host]),
                Sighting::new(Some(ms(rtt)), 60),
            );
            delays.add(now, host.into(), slot, Source::Ping, seen);
        }
    }

    fn queues(delays: &Delays, now: Instant) -> [Option<Duration>; 2] {
        [0, 1].map(|slot| delays.queue(now, Family::V4, slot))
    }

    #[test]
    fn a_queue_is_what_all_hosts_share_and_newcomers_do_not_hide_it() {
        let (mut delays, now) = (Delays::default(), Instant::now());
        for extra in [[0, 0, 0], [0, 0, 0], [0, 90, 0], [0, 90, 0]] {
            (1..=3).for_each(|host| {
                time(
                    &mut delays,
                    now,
                    host,
                    [10 + extra[usize::from(host - 1)], 40],
                )
            });
        }
        assert_eq!(queues(&delays, now), [Some(ms(0)); 2]);
        (1..=3).for_each(|_| time(&mut delays, now, 1, [310, 40]));
        (10..30).for_each(|host| (0..2).for_each(|_| time(&mut delays, now, host, [320, 50])));
        assert_eq!(queues(&delays, now), [Some(ms(300)), Some(ms(0))]);
        assert_eq!(delays.news.last().unwrap().1[..2], [ms(20), ms(50)]);
        assert_eq!(queues(&delays, now + QUEUE_LIFETIME), [None; 2]);
    }

    #[test]
    fn a_longer_route_stops_counting_as_a_queue() {
        let (mut delays, mut now) = (Delays::default(), Instant::now());
        time(&mut delays, now, 1, [10, 40]);
        for _ in 0..BASE_PERIOD.as_secs() / 4 {
            now += Duration::from_secs(10);
            time(&mut delays, now, 1, [60, 40]);
        }
        assert_eq!(queues(&delays, now), [Some(ms(0)); 2]);
        assert!(delays.delay(Family::V4, 0).unwrap() > ms(59));
    }
}
