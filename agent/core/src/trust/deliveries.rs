//! Follows a sample of each link's connections, until it is clear what they have received.

use std::time::{Duration, Instant};

use synrace_common::{Address, Answer, Connection, Flow, FlowKey, FlowState, NEXT_TO_NOTHING};

use crate::health::delays::Sighting;

/// On each link, at one time.
const MOST_WATCHED: usize = 32;
/// Beyond two round trips. A server may take longer, which its connection's end then shows.
const FIRST_LOOK: Duration = Duration::from_secs(1);
const LOOKS: u8 = 5;
/// A client that sends more is uploading, and may expect no answer.
const LONGEST_REQUEST: u32 = 16_384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Received {
    Nothing,
    /// In all, as the connection has ended or fallen idle.
    Bytes(u32),
    /// So far.
    Something,
    Plenty,
}

/// What a connection received after its client had spoken.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub host: Address,
    pub port: u16,
    pub slot: usize,
    pub handshake: Sighting,
    pub received: Received,
    /// It has been reported before, and this corrects that.
    pub is_update: bool,
}

struct Watched {
    /// At its SYN-ACK.
    connection: Connection,
    handshake: Sighting,
    due: Instant,
    looks: u8,
    /// At the latest look.
    client_ack: Option<u32>,
    reported: Option<Received>,
}

#[derive(Default)]
pub struct Deliveries(Vec<Watched>);

impl Watched {
    fn report(&mut self, client_seq: u32, client_ack: u32, has_ended: bool) -> Option<Delivery> {
        // Less the SYN, and a FIN.
        let since = |start: u32, now: u32| now.wrapping_sub(start).saturating_sub(2);
        let sent = since(self.connection.id.client_isn, client_seq);
        let received = match since(self.connection.acks[0], client_ack) {
            0 if (1..LONGEST_REQUEST).contains(&sent) => Received::Nothing,
            0 => return None,
            bytes if has_ended => Received::Bytes(bytes),
            1..NEXT_TO_NOTHING => Received::Something,
            _ => Received::Plenty,
        };
        let earlier = self.reported.replace(received);
        (earlier != Some(received)).then_some(Delivery {
            host: self.connection.remote(),
            port: self.connection.id.key.remote().port(),
            slot: self.connection.link,
            handshake: self.handshake,
            received,
            is_update: earlier == Some(Received::Nothing),
        })
    }
}

impl Deliveries {
    pub fn watch(&mut self, now: Instant, won: &Answer) {
        let connection = won.connection;
        let on_link = (self.0.iter()).filter(|other| other.connection.link == connection.link);
        // A socket that is bound to a link may be talking to its modem.
        if connection.choices.is_empty() || on_link.count() >= MOST_WATCHED {
            return;
        }
        self.0.push(Watched {
            connection,
            handshake: Sighting::new(won.rtt, won.ttl),
            due: now + FIRST_LOOK + won.rtt.unwrap_or(FIRST_LOOK) * 2,
            looks: 0,
            client_ack: None,
            reported: None,
        });
    }

    pub fn on_finish(&mut self, ended: &Connection) -> Option<Delivery> {
        let place = (self.0.iter()).position(|watched| watched.connection.id == ended.id)?;
        (self.0.swap_remove(place)).report(ended.client_seq, ended.acks[0], true)
    }

    pub fn look(
        &mut self,
        now: Instant,
        flow_at: impl Fn(&FlowKey) -> Option<Flow>,
    ) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        self.0.retain_mut(|watched| {
            if now < watched.due {
                return true;
            }
            let id = watched.connection.id;
            let Some(flow) = flow_at(&id.key).filter(|flow| flow.client_isn == id.client_isn)
            else {
                return false;
            };
            // A client may keep the connection open after a portal's page. In a longer reply, the fast path
            // lets the number lag until the FIN.
            let is_exact = flow.state == FlowState::CLOSING
                || flow.client_ack.wrapping_sub(watched.connection.acks[0]) <= NEXT_TO_NOTHING;
            let is_idle =
                watched.client_ack.replace(flow.client_ack) == Some(flow.client_ack) && is_exact;
            deliveries.extend(watched.report(flow.client_seq, flow.client_ack, is_idle));
            (watched.due, watched.looks) = (now + FIRST_LOOK, watched.looks + 1);
            watched.looks < LOOKS && !matches!(watched.reported, Some(Received::Bytes(_)))
        });
        deliveries
    }

    /// Whether a first look is still to come.
    pub fn is_watching(&self) -> bool {
        self.0.iter().any(|watched| watched.looks == 0)
    }
}
