//! A router's months, in simulated time.

use chrono::NaiveDate;

use super::calendar::{Month, SETTLING};
use super::meter::tests::at;
use super::*;
use crate::config::QuotaAction;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

struct Router {
    quotas: Quotas,
    quota: Quota,
    now: Instant,
    clock: NaiveDateTime,
    counter: u64,
    boots: u32,
    disk: String,
    writes: u32,
}

fn date(text: &str) -> NaiveDate {
    text.parse().unwrap()
}

impl Router {
    /// At the start of `day`, having used `bytes` of a million.
    fn on(day: &str, bytes: u64) -> Self {
        let now = Instant::now();
        let mut router = Self {
            quotas: Quotas::resume(Ledger::default(), "0", now),
            quota: Quota {
                bytes: 1_000_000,
                reset_day: 1,
                action: QuotaAction::Stop,
            },
            now,
            clock: date(day).into(),
            counter: 777,
            boots: 0,
            disk: String::new(),
            writes: 0,
        };
        router.pass(Duration::ZERO, 0);
        router.pass(HOUR, bytes);
        router
    }

    /// Returns the count.
    fn pass(&mut self, time: Duration, bytes: u64) -> u64 {
        self.now += time;
        self.clock += time;
        self.counter += bytes;
        let readings = at(3, [self.counter - self.counter / 4, self.counter / 4]);
        if let Some(ledger) =
            (self.quotas).count(self.now, self.clock, [("lte", self.quota, &readings)])
        {
            self.disk = serde_json::to_string(&ledger).unwrap();
            self.writes += 1;
        }
        self.quotas.account("lte").unwrap().used()
    }

    fn set_clock(&mut self, day: &str) -> u64 {
        self.clock = date(day).into();
        self.pass(SECOND, 0)
    }

    fn kill_and_restart(&mut self) {
        let ledger = serde_json::from_str(&self.disk).unwrap();
        self.quotas = Quotas::resume(ledger, &self.boots.to_string(), self.now);
    }

    fn lose_power_until(&mut self, day: &str) -> u64 {
        (self.boots, self.counter) = (self.boots + 1, 0);
        self.kill_and_restart();
        self.set_clock(day)
    }
}

#[test]
fn a_short_month_resets_on_its_last_day() {
    for (day, reset_day, first, next) in [
        ("2027-01-30", 31, "2026-12-31", "2027-01-31"),
        ("2027-02-27", 31, "2027-01-31", "2027-02-28"),
        ("2027-02-28", 31, "2027-02-28", "2027-03-31"),
        ("2028-02-28", 30, "2028-01-30", "2028-02-29"),
        ("2027-03-29", 30, "2027-02-28", "2027-03-30"),
        ("2027-12-15", 15, "2027-12-15", "2028-01-15"),
    ] {
        let month = Month::of(date(day), reset_day);
        assert_eq!([month.0, month.next(reset_day).0], [first, next].map(date));
    }
}

#[test]
fn the_count_starts_afresh_at_midnight_of_the_reset_day() {
    let mut router = Router::on("2027-03-31", 5000);
    assert_eq!(router.pass(23 * HOUR - SECOND, 1), 5001);
    assert_eq!(router.pass(SECOND, 0), 0);
    assert_eq!(router.lose_power_until("2027-04-01"), 0);
    for _ in 0..14 {
        router.pass(DAY, 9000);
        let resets_on = router.quotas.account("lte").unwrap().resets_on().unwrap();
        let rest = NaiveDateTime::from(resets_on) - router.clock;
        assert_eq!(router.pass(rest.to_std().unwrap(), 0), 0);
    }
}

#[test]
fn what_passes_without_the_agent_is_counted_once() {
    let mut router = Router::on("2027-03-10", 50_000);
    router.pass(SECOND, 30);
    router.kill_and_restart();
    assert_eq!(router.pass(HOUR, 400), 50_430);
    router.kill_and_restart();
    assert_eq!(router.pass(SECOND, 0), 50_430);
}

#[test]
fn a_power_cut_loses_under_a_hundredth_of_the_quota_or_an_hour() {
    let mut router = Router::on("2027-03-10", 0);
    for seconds in 1..30 {
        let counts = (0..seconds).map(|_| router.pass(SECOND, 1700));
        let used = counts.max().unwrap();
        assert!(used - router.lose_power_until("2027-03-11") < 10_000);
    }
    let used = router.pass(HOUR, 1);
    assert_eq!(router.lose_power_until("2027-03-12"), used);
}

#[test]
fn flash_is_spared_however_much_passes() {
    let mut router = Router::on("2027-03-01", 0);
    router.pass(DAY, 0);
    assert_eq!(router.writes, 1);
    for _ in 0..86_400 {
        router.pass(SECOND, 1000);
    }
    assert!(router.writes <= 1 + 100 + 24, "{}", router.writes);
}

#[test]
fn booting_in_1970_keeps_the_count() {
    let mut router = Router::on("2027-03-10", 50_000);
    assert_eq!(router.lose_power_until("1970-01-01"), 50_000);
    assert_eq!(router.pass(DAY, 100), 50_100);
    router.set_clock("2027-03-12");
    assert_eq!(router.pass(DAY, 0), 50_100);

    router.lose_power_until("1970-01-01");
    assert_eq!(router.set_clock("2027-04-02"), 50_100);
    assert_eq!(router.pass(SETTLING, 70), 70);
}

#[test]
fn a_count_begun_without_a_clock_is_kept_when_the_clock_is_set() {
    let mut router = Router::on("1970-01-01", 50_000);
    router.set_clock("2027-03-12");
    assert_eq!(router.pass(DAY, 0), 50_000);
}

#[test]
fn a_router_that_never_learns_the_date_still_gets_new_months() {
    let mut router = Router::on("2027-03-10", 2_000_000);
    for _ in 0..31 {
        router.lose_power_until("1970-01-01");
        assert!(router.pass(DAY, 1) > 2_000_000);
    }
    assert_eq!(router.pass(DAY, 1), 1);
    router.set_clock("2027-04-12");
    assert_eq!(router.pass(DAY, 0), 1);
}

#[test]
fn a_brief_jump_either_way_changes_nothing() {
    for wrong in ["2036-02-07", "2027-04-01", "2027-02-27", "2001-01-01"] {
        let mut router = Router::on("2027-03-10", 50_000);
        assert_eq!(router.set_clock(wrong), 50_000);
        assert_eq!(router.pass(SETTLING / 2, 5), 50_005);
        router.set_clock("2027-03-10");
        assert_eq!(router.pass(HOUR, 0), 50_005);
    }
}

#[test]
fn a_clock_that_comes_back_from_the_future_finds_the_whole_count() {
    let mut router = Router::on("2027-03-10", 50_000);
    assert_eq!(router.lose_power_until("2036-02-07"), 50_000);
    assert_eq!(router.pass(DAY, 20_000), 20_000);
    router.lose_power_until("2027-03-11");
    assert_eq!(router.pass(HOUR, 3), 70_003);
    assert_eq!(router.pass(21 * DAY, 0), 0);
}

#[test]
fn a_clock_that_stays_in_the_past_loses_nothing() {
    for wrong in ["2027-02-20", "2026-06-30"] {
        let mut router = Router::on("2027-02-28", 8000);
        router.pass(DAY, 0);
        router.pass(DAY, 50_000);
        router.set_clock(wrong);
        assert!(router.pass(HOUR, 5) >= 50_005);
        router.set_clock("2027-03-03");
        assert_eq!(router.pass(HOUR, 0), 50_005);
    }
}

#[test]
fn a_router_that_was_off_on_the_reset_day_starts_afresh() {
    let mut router = Router::on("2027-03-10", 50_000);
    assert_eq!(router.lose_power_until("2027-04-03"), 0);
}

#[test]
fn a_new_reset_day_keeps_the_count_until_it_comes() {
    let mut router = Router::on("2027-03-20", 50_000);
    router.quota.reset_day = 15;
    assert_eq!(router.pass(SECOND, 0), 50_000);
    assert_eq!(router.pass(25 * DAY, 0), 50_000);
    assert_eq!(router.pass(DAY, 0), 0);
}

#[test]
fn what_passes_while_a_link_has_no_quota_is_not_charged_later() {
    let mut router = Router::on("2027-01-10", 5000);
    let paused = router.quotas.count(router.now, router.clock, []);
    router.disk = serde_json::to_string(&paused.unwrap()).unwrap();
    router.kill_and_restart();
    assert_eq!(router.pass(DAY, 9_000_000), 5000);
    assert_eq!(router.pass(SECOND, 100), 5100);
}
