//! What `adaptive` keeps across a restart. Links go by name, and times are ages.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::adaptive::Adaptive;
use super::destinations::{Path, Size};
use super::estimate::{Estimate, Sums};
use super::load::{DOWN, UP};
use crate::links::Link;

/// The latest. The others soon learn from these again, and would only wear the disk.
const HOSTS_KEPT: usize = 512;

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    usual_size: Option<Size>,
    /// Download, then upload.
    capacities: BTreeMap<String, [Vec<(IpAddr, Speed)>; 2]>,
    /// The latest first.
    hosts: Vec<Host>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Host {
    address: IpAddr,
    size: Option<Size>,
    paths: BTreeMap<String, Way>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Way {
    rtt: Option<Duration>,
    speeds: [Option<(Speed, Duration)>; 2],
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Speed {
    averages: [Sums; 2],
    age_seconds: u32,
}

impl Speed {
    fn of(estimate: &Estimate, now: Instant) -> Self {
        Self {
            averages: [estimate.quick, estimate.steady],
            age_seconds: now.saturating_duration_since(estimate.sampled_at).as_secs() as u32,
        }
    }

    fn estimate(self, saved_at: Instant) -> Option<Estimate> {
        let [quick, steady] = self.averages;
        let sampled_at = saved_at.checked_sub(Duration::from_secs(self.age_seconds.into()))?;
        let is_sound = |sums: &Sums| sums.bytes > 0.0 && sums.seconds > 0.0;
        self.averages.iter().all(is_sound).then_some(Estimate {
            quick,
            steady,
            slowdown: None,
            sampled_at,
        })
    }
}

impl Memory {
    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty()
    }

    pub(super) fn of(adaptive: &Adaptive, now: Instant, links: &[Link]) -> Self {
        let capacity = |link: &Link| {
            let speeds = adaptive.capacities[link.slot].each_ref().map(|capacity| {
                (capacity
                    .estimates
                    .iter()
                    .map(|(host, one)| (host.ip(), Speed::of(one, now))))
                .collect()
            });
            (link.name.clone(), speeds)
        };
        let way = |path: &Path| Way {
            rtt: path.rtt,
            speeds: (path.speeds).map(|speed| speed.map(|(one, rtt)| (Speed::of(&one, now), rtt))),
        };
        let hosts = adaptive
            .destinations
            .latest()
            .take(HOSTS_KEPT)
            .map(|(address, known)| Host {
                address: address.ip(),
                size: known.size,
                paths: (links
                    .iter()
                    .map(|link| (link.name.clone(), way(&known.paths[link.slot]))))
                .collect(),
            });
        Self {
            usual_size: Some(adaptive.destinations.usual_size),
            capacities: links.iter().map(capacity).collect(),
            hosts: hosts.collect(),
        }
    }

    pub(super) fn restore(self, adaptive: &mut Adaptive, saved_at: Instant, links: &[Link]) {
        let destinations = &mut adaptive.destinations;
        destinations.usual_size = self.usual_size.unwrap_or(destinations.usual_size);
        for host in self.hosts.iter().rev() {
            let known = destinations.of(host.address.into());
            known.size = host.size;
            for (link, way) in links
                .iter()
                .filter_map(|link| Some((link, host.paths.get(&link.name)?)))
            {
                let path = &mut known.paths[link.slot];
                path.rtt = way.rtt;
                path.speeds = way
                    .speeds
                    .map(|speed| speed.and_then(|(one, rtt)| Some((one.estimate(saved_at)?, rtt))));
            }
        }
        for (link, speeds) in links
            .iter()
            .filter_map(|link| Some((link, self.capacities.get(&link.name)?)))
        {
            for direction in [DOWN, UP] {
                let estimates = (speeds[direction].iter())
                    .filter_map(|(host, one)| Some(((*host).into(), one.estimate(saved_at)?)));
                adaptive.capacities[link.slot][direction].estimates = estimates.collect();
            }
        }
    }
}
