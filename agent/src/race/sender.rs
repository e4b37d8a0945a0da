//! Puts the race thread's packets on the links.

use std::net::IpAddr;

use anyhow::{Context, Result};
use synrace_common::{Learned, MAX_LINKS, Probe, Site};
use synrace_core::packets;
use synrace_core::race::ResetQueue;
use synrace_linux::cure::{OrCure, UNSUPPORTED};
use synrace_linux::packet_socket::{NextHop, PacketSocket};

use crate::datapath::{Datapath, Program};

/// Its programs use no flow table, so they outlast a resize.
pub struct Sender {
    socket: PacketSocket,
    replay: Program,
    send_to_wan: Program,
    pub probes_sent: [u64; MAX_LINKS],
}

impl Sender {
    pub fn open(datapath: &Datapath) -> Result<Self> {
        Ok(Self {
            socket: PacketSocket::open().or_cure(
                "cannot open a packet socket",
                &[(UNSUPPORTED, "enable CONFIG_PACKET in the kernel")],
            )?,
            replay: datapath.callable("replay")?.try_clone()?,
            send_to_wan: datapath.callable("send_to_wan")?.try_clone()?,
            probes_sent: Default::default(),
        })
    }

    /// The datapath judges it anew, and turns it away if another link has won meanwhile.
    pub fn replay(&self, site: &Site, slot: usize, mut frame: Vec<u8>) -> Result<()> {
        packets::finish_checksum(&mut frame);
        (self.replay.inject(&frame, site.links[slot].port.ifindex))
            .context("cannot deliver a held packet")
    }

    /// A probe that cannot leave is one more that goes unanswered.
    pub fn probe(&mut self, site: &Site, from: IpAddr, probe: Probe) {
        let link = &site.links[probe.slot];
        let frame = packets::probe(&link.port, from, probe);
        if frame.is_some_and(|frame| self.send_to_wan.inject(&frame, link.port.ifindex).is_ok()) {
            self.probes_sent[probe.slot] += 1;
        }
    }

    /// Adds each link's count to `sent`.
    pub fn resets(
        &self,
        site: &Site,
        learned: &Learned,
        queue: &mut ResetQueue,
        sent: &mut [u64; MAX_LINKS],
    ) {
        queue.flush(|family, slot, packets| {
            let (port, gateway) = (site.links[slot].port, learned.hops[family as usize][slot]);
            if gateway.known == 0 && port.has_ethernet != 0 {
                return 0;
            }
            let next_hop = NextHop {
                ifindex: port.ifindex,
                mac: gateway.mac,
                family,
            };
            let count = self.socket.send_all(&next_hop, packets);
            sent[slot] += count as u64;
            count
        });
    }
}
