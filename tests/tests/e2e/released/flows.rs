//! The flows that an upgrade must not lose. Busy ones meet its every moment. On idle ones the
//! server speaks first afterwards, so that no packet from the LAN can rebuild what was forgotten.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread::sleep;

use synrace_lab::{Call, Connection, Family, Lab, Repeating, addresses, ms, wait_until};

use crate::pinned::{connections, servers};
use crate::traffic::sockets::{self, deliver, udp};

/// A busy and an idle connection in each family.
pub struct TcpFlows {
    pub sources: Vec<SocketAddr>,
    busy: [Repeating; 2],
    idle: [Connection; 2],
}

impl TcpFlows {
    pub fn start(lab: &Lab, server: u8) -> TcpFlows {
        let (busy, idle) = (connections(lab, server), connections(lab, server));
        let sources = busy.iter().chain(&idle).map(Connection::source).collect();
        let transfer = |connection: Connection| {
            Repeating::start(move |_| {
                connection.exchange(30_000);
                sleep(ms(10));
            })
        };
        let busy = busy.map(transfer);
        let flows = TcpFlows {
            sources,
            busy,
            idle,
        };
        flows.await_progress();
        flows
    }

    /// Every byte is checked as it arrives.
    #[track_caller]
    pub fn await_progress(&self) {
        let goals = self.busy.each_ref().map(|transfer| transfer.rounds() + 10);
        wait_until("the transfers to go on", || {
            (self.busy.iter().zip(goals)).all(|(transfer, goal)| transfer.rounds() >= goal)
        });
    }

    #[track_caller]
    pub fn finish(self) {
        self.await_progress();
        for connection in self.idle {
            (&connection.server).write_all(b"!").unwrap();
            (&connection.client).read_exact(&mut [0]).unwrap();
            connection.exchange(30_000);
            connection.close();
        }
    }
}

/// A busy and an idle UDP flow in each family.
pub struct UdpFlows {
    pub sources: Vec<SocketAddr>,
    busy: [Call; 2],
    idle: [sockets::Call; 2],
}

impl UdpFlows {
    pub fn start(lab: &Lab, server: u8) -> UdpFlows {
        let busy = servers(server).map(|address| lab.call(address));
        wait_until("the calls to be answered", || {
            busy.iter().all(|call| !call.route().is_empty())
        });
        let idle = servers(server).map(|address| {
            let client = addresses::client(Family::of(address), 1);
            sockets::Call::to(
                udp(lab.client(), (client, 0)),
                udp(&lab.server, (address, 0)),
            )
        });
        let of_idle = idle.iter().map(|call| call.client.local_addr().unwrap());
        UdpFlows {
            sources: busy.iter().map(|call| call.source).chain(of_idle).collect(),
            busy,
            idle,
        }
    }

    /// Checks that each flow goes on from the public address that it began with, and the idle ones
    /// from the same port. Returns the busy ones.
    #[track_caller]
    pub fn finish(self) -> [Call; 2] {
        for call in &self.busy {
            call.await_echo_as(call.route()[0]);
            assert_eq!(call.route().len(), 1, "{} has moved", call.source);
        }
        for call in self.idle {
            deliver(&call.server, call.seen_as, &call.client, 100);
            call.exchange(100);
        }
        self.busy
    }
}
