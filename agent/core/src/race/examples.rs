//! Events for the tests.

use std::time::Duration;

use synrace_common::{Answer, Event, LinkSet};

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// In an IPv4 race of three links. An `rtt_ms` of 0 is none.
pub fn answer(client_isn: u32, link: usize, rtt_ms: u64) -> Answer {
    let mut answer = Answer {
        rtt: (rtt_ms > 0).then(|| ms(rtt_ms)),
        entrants: LinkSet(0b111),
        ..Answer::default()
    };
    (answer.connection.link, answer.connection.id.client_isn) = (link, client_isn);
    answer.connection.id.key.remote_address = std::net::IpAddr::from([192, 0, 2, 1]).into();
    answer
}

pub fn won(answer: Answer) -> Event<'static> {
    Event::Won {
        answer,
        picked: LinkSet::NONE,
        placed: 0,
    }
}

pub fn held(answer: Answer) -> Event<'static> {
    let (remembered, frame) = (LinkSet::NONE, b"syn-ack");
    Event::Held {
        answer,
        remembered,
        frame,
    }
}

pub fn refused(answer: Answer) -> Event<'static> {
    Event::Refused {
        answer,
        frame: b"rst",
    }
}
