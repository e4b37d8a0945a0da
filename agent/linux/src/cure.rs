//! Adds a cure to an error, but only one that fits what the kernel has answered.

use std::fmt::Display;
use std::io;

use anyhow::{Error, Result, anyhow};

/// Error numbers, and what helps against them.
pub type Cure<'a> = (&'a [i32], &'a str);

/// The kernel's own, which it lets out although libc has no name for it.
const ENOTSUPP: i32 = 524;

/// How a kernel answers that lacks a feature or a module.
pub const UNSUPPORTED: &[i32] = &[
    libc::EAFNOSUPPORT,
    libc::EINVAL,
    libc::ENODEV,
    libc::ENOENT,
    libc::ENOSYS,
    libc::EOPNOTSUPP,
    libc::EPROTONOSUPPORT,
    ENOTSUPP,
];
pub const FORBIDDEN: &[i32] = &[libc::EACCES, libc::EPERM, libc::EROFS];
pub const BAD_PATH: &[i32] = &[
    libc::EISDIR,
    libc::ELOOP,
    libc::ENAMETOOLONG,
    libc::ENOENT,
    libc::ENOTDIR,
];
pub const BAD_ADDRESS: &[i32] = &[
    libc::EACCES,
    libc::EADDRINUSE,
    libc::EADDRNOTAVAIL,
    libc::EAFNOSUPPORT,
    libc::EINVAL,
];

pub const LOAD_CONNTRACK: Cure = (UNSUPPORTED, "load the module nf_conntrack_netlink");
pub const LOAD_TUN: Cure = (
    &[libc::ENODEV, libc::ENOENT, libc::ENXIO, libc::EPERM],
    "load the module tun, and see that /dev/net/tun is there and may be used",
);

/// Almost any call can fail with these.
const SHORTAGES: [Cure; 3] = [
    (
        &[libc::EMFILE],
        "synrace is out of file descriptors, so raise its limit with LimitNOFILE or `ulimit -n`",
    ),
    (
        &[libc::ENFILE],
        "the machine is out of file descriptors, so raise the sysctl fs.file-max",
    ),
    (
        &[libc::ENOMEM],
        "memory is short, so free some or raise the service's MemoryMax",
    ),
];

pub fn errno(error: &Error) -> Option<i32> {
    error.chain().find_map(|cause| match cause.downcast_ref() {
        Some(error) => io::Error::raw_os_error(error),
        None => cause.downcast_ref().map(|errno: &nix::Error| *errno as i32),
    })
}

fn fitting<'a>(errno: i32, cures: &[Cure<'a>]) -> Option<&'a str> {
    let mut all = cures.iter().chain(&SHORTAGES);
    all.find_map(|(errnos, cure)| errnos.contains(&errno).then_some(*cure))
}

/// The error's whole text, and the cure if it comes from a shortage.
pub fn describe(error: &Error) -> String {
    match errno(error).and_then(|errno| fitting(errno, &[])) {
        Some(cure) => format!("{error:#}; {cure}"),
        None => format!("{error:#}"),
    }
}

pub trait OrCure<T> {
    /// Fails with "`failure` (the error); the cure". An error without a number is not the
    /// kernel's, and gets the first cure.
    fn or_cure(self, failure: impl Display, cures: &[Cure]) -> Result<T>;
}

impl<T, E: Into<Error>> OrCure<T> for Result<T, E> {
    fn or_cure(self, failure: impl Display, cures: &[Cure]) -> Result<T> {
        self.map_err(Into::into).map_err(|error| {
            let cure = match errno(&error) {
                Some(errno) => fitting(errno, cures),
                None => cures.first().map(|(_, cure)| *cure),
            };
            match cure {
                Some(cure) => anyhow!("{failure} ({error:#}); {cure}"),
                None => anyhow!("{failure} ({error:#})"),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cure_is_given_only_for_its_cause() {
        let text = |errno| {
            let error = Error::from(io::Error::from_raw_os_error(errno)).context("deep down");
            let cured = Err::<(), _>(error).or_cure("cannot", &[(UNSUPPORTED, "load it")]);
            describe(&cured.unwrap_err())
        };
        assert!(text(libc::ENOENT).ends_with("; load it"));
        assert!(text(libc::EIO).ends_with("(os error 5))"));
        for (errno, cure) in [(libc::EMFILE, "LimitNOFILE"), (libc::ENOMEM, "MemoryMax")] {
            assert_eq!(text(errno).matches(cure).count(), 1);
            assert!(!text(errno).contains("load it"));
            assert!(describe(&nix::Error::from_raw(errno).into()).contains(cure));
        }
    }
}
