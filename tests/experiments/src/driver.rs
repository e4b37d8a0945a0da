//! What a scenario can do in its lab.

use std::net::IpAddr;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use synrace_lab::addresses::Subnet;
use synrace_lab::emulator::Direction;
use synrace_lab::{Family, Lab};

use super::job::Job;
use super::results::Transfer;
use super::scenario::Scenario;
use super::traffic::{self, Request};

pub struct Driver<'a> {
    pub lab: &'a Lab,
    pub job: &'a Job,
    pub scenario: &'a Scenario,
    began: Instant,
    transfers: Mutex<Vec<Transfer>>,
}

/// One transfer to make. Rounds, clients and destinations are numbered from 1.
#[derive(Clone, Copy)]
pub struct TransferSpec {
    pub round: u32,
    pub client: u8,
    pub destination: u8,
    pub direction: Direction,
    pub bytes: u64,
}

impl TransferSpec {
    pub fn download(round: u32, bytes: u64) -> TransferSpec {
        TransferSpec {
            round,
            client: 1,
            destination: 1,
            direction: Direction::Down,
            bytes,
        }
    }
}

pub fn destination(number: u8) -> IpAddr {
    Subnet::SERVER.host(Family::V4, number)
}

impl<'a> Driver<'a> {
    pub fn new(lab: &'a Lab, job: &'a Job, scenario: &'a Scenario) -> Driver<'a> {
        Driver {
            lab,
            job,
            scenario,
            began: Instant::now(),
            transfers: Mutex::default(),
        }
    }

    /// The same numbers for every contender of a repeat.
    pub fn random(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.job.seed)
    }

    pub fn wait_until(&self, since_beginning: Duration) {
        thread::sleep(since_beginning.saturating_sub(self.began.elapsed()));
    }

    pub fn transfer(&self, spec: TransferSpec) {
        let TransferSpec {
            direction, bytes, ..
        } = spec;
        let socket = traffic::socket(&self.lab.clients[usize::from(spec.client) - 1]);
        let start = self.began.elapsed();
        let request = Request {
            direction,
            bytes,
            rate: 0,
        };
        let timing = traffic::transfer(socket, destination(spec.destination), request);
        let seconds = |time: Duration| time.as_micros() as f64 / 1e6;
        let mut transfers = self.transfers.lock().expect("no transfer panics");
        transfers.push(Transfer {
            contender: self.job.contender,
            seed: self.job.seed,
            round: spec.round,
            client: spec.client,
            destination: spec.destination,
            upload: direction == Direction::Up,
            bytes,
            link: timing.link,
            start_seconds: seconds(start),
            connect_seconds: timing.connected.map(seconds),
            half_seconds: timing.half.map(seconds),
            seconds: seconds(timing.ended),
            complete: timing.complete,
        });
    }

    pub fn download_in_a_row(&self, count: u32, bytes: u64) {
        (1..=count).for_each(|round| self.transfer(TransferSpec::download(round, bytes)));
    }

    /// Starts flows of other users on a link, each limited to `rate` in bit/s unless that is 0.
    pub fn congest(&self, link: u8, direction: Direction, flows: usize, rate: u64) {
        let wan = self.lab.wan(link);
        let neighbour = wan.neighbour.as_ref().expect("the link has a neighbour");
        for _ in 0..flows {
            traffic::start_endless(
                neighbour,
                wan.server_for_neighbour(Family::V4),
                direction,
                rate,
            );
        }
    }

    /// Lowers a link's download rate to so many Mbit/s. Its buffer keeps its size in bytes.
    pub fn slow_down(&self, link: u8, rate: u64) {
        self.lab
            .wan(link)
            .change_one_way(Direction::Down, |conditions| {
                conditions.bits_per_second = Some(rate * 1_000_000);
            });
    }

    pub fn into_transfers(self) -> Vec<Transfer> {
        self.transfers.into_inner().expect("no transfer panics")
    }
}
