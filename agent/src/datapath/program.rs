//! Calls the programs that are never attached, each on a packet of the agent's making.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Result, ensure};
use synrace_common::{FlowUpdate, LinkChoice, MAX_FLOW_UPDATES};

use super::syscall::test_run;

const ETHERNET_HEADER: usize = 14;

/// With an `OwnedFd` it can go to another thread.
pub struct Program<Fd = OwnedFd> {
    name: &'static str,
    fd: Fd,
}

impl<Fd: AsFd> Program<Fd> {
    pub(super) fn new(name: &'static str, fd: Fd) -> Self {
        Self { name, fd }
    }

    pub fn try_clone(&self) -> Result<Program> {
        let fd = self.fd.as_fd().try_clone_to_owned()?;
        Ok(Program::new(self.name, fd))
    }

    /// For `replay`, `send_to_lan` and `send_to_wan`.
    pub fn inject(&self, frame: &[u8], ifindex: u32) -> Result<()> {
        // `struct __sk_buff` as far as `mark`.
        self.call(frame, &[0, 0, ifindex], &mut [])
    }

    /// For `update_flows`.
    pub fn update(&self, updates: &[FlowUpdate]) -> Result<()> {
        updates.chunks(MAX_FLOW_UPDATES).try_for_each(|updates| {
            let packet = [&[0; ETHERNET_HEADER], bytemuck::cast_slice(updates)].concat();
            self.call(&packet, &[], &mut [])
        })
    }

    /// For `explain`. The frame has come in on `ifindex`, which is 0 for the router's own.
    pub fn explain(&self, frame: &[u8], mark: u32, ifindex: u32) -> Result<LinkChoice> {
        let mut answer = frame.to_vec();
        // `struct __sk_buff` as far as `ingress_ifindex`.
        self.call(frame, &[0, 0, mark, 0, 0, 0, 0, 0, 0, ifindex], &mut answer)?;
        answer.truncate(size_of::<LinkChoice>());
        Ok(bytemuck::pod_read_unaligned(&answer))
    }

    fn call(&self, packet: &[u8], context: &[u32], answer: &mut [u8]) -> Result<()> {
        let verdict = test_run(self.fd.as_fd(), packet, context, answer)?;
        ensure!(verdict == 0, "the BPF program {} failed", self.name);
        Ok(())
    }
}
