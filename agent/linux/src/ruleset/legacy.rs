//! The tables of legacy iptables, whose rules netlink does not show.

use std::os::fd::AsRawFd;
use std::{fs, io};

use itertools::Itertools;
use socket2::{Domain, Protocol, Socket, Type};

/// `IPT_SO_GET_INFO`, which IPv6 has under the same number.
const GET_INFO: i32 = 64;

/// `struct ipt_getinfo`.
#[derive(Default)]
#[repr(C)]
struct Info {
    name: [u8; 32],
    hooks: u32,
    offsets: [u32; 10],
    entries: u32,
    size: u32,
}

/// Leaves out those without a rule, which a mere `iptables-legacy -L` brings into being.
pub fn legacy_tables() -> Vec<String> {
    let in_family = |(name, domain, level)| {
        let list = fs::read_to_string(format!("/proc/thread-self/net/{name}_tables_names"));
        let tables = list
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect_vec();
        (tables.into_iter()).filter(move |table| has_rules(domain, level, table).unwrap_or(true))
    };
    let families = [
        ("ip", Domain::IPV4, libc::IPPROTO_IP),
        ("ip6", Domain::IPV6, libc::IPPROTO_IPV6),
    ];
    families
        .into_iter()
        .flat_map(in_family)
        .sorted()
        .dedup()
        .collect()
}

fn has_rules(domain: Domain, level: i32, table: &str) -> io::Result<bool> {
    let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
    let (mut info, mut length) = (Info::default(), size_of::<Info>() as libc::socklen_t);
    (info.name.iter_mut().zip(table.bytes())).for_each(|(place, byte)| *place = byte);
    let place = (&raw mut info).cast();
    // SAFETY: `info` has `length` bytes, for which any value is valid, and both outlive the call.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, GET_INFO, place, &mut length) };
    nix::errno::Errno::result(status)?;
    // Each hook's policy is an entry, and one more ends the table.
    Ok(info.entries > info.hooks.count_ones() + 1)
}
