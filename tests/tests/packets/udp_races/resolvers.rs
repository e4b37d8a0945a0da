//! Which links the SYN of DNS over TCP or TLS gets.

use super::messages::*;
use super::*;

const ALL: [usize; 3] = [0, 1, 2];

impl Router<'_> {
    /// One query, which these links answer in this order.
    fn resolve(&self, id: u16, answers: &[(usize, u16)]) {
        let message = Dns { id, ..WWW };
        self.egress(&message.query(self.plan));
        for &(link, flags) in answers {
            self.hear(link, &message.answer(self.plan, flags));
        }
    }

    fn stream_to(&self, port: u16) -> Connection {
        Connection {
            server: at_port(self.plan.server(1), port),
            ..self.new_connection()
        }
    }

    #[track_caller]
    fn assert_streams_take(&self, links: &[usize]) {
        for port in [53, 853] {
            assert_eq!(self.egress(&self.stream_to(port).syn()).links(), links);
        }
    }
}

#[test]
fn it_races_the_links_on_which_the_server_has_answered() {
    with_races(|router, _| {
        router.assert_streams_take(&ALL);
        router.resolve(1, &[(0, REFUSED), (1, ANSWER)]);
        router.assert_streams_take(&[1]);
        assert_eq!(router.egress(&router.stream_to(443).syn()).links(), ALL);
        router.resolve(2, &[(1, ANSWER), (2, NXDOMAIN)]);
        router.assert_streams_take(&[1, 2]);
        // A name that fails everywhere says nothing of the links.
        router.resolve(3, &ALL.map(|link| (link, SERVFAIL)));
        router.assert_streams_take(&[1, 2]);
        router.resolve(4, &[(2, ANSWER), (1, REFUSED)]);
        router.assert_streams_take(&[2]);
        let with_data = router.stream_to(53).syn().carrying(b"a query");
        assert_eq!(router.egress(&with_data).links(), [2]);
        router.let_pass(100_000);
        router.assert_streams_take(&[2]);
    });
}

#[test]
fn the_others_join_when_that_link_is_down_or_silent() {
    with_races(|router, _| {
        router.resolve(1, &[(1, ANSWER)]);
        let syn = router.stream_to(53).syn();
        assert_eq!(router.egress(&syn).links(), [1]);
        assert_eq!(router.egress(&syn).links(), ALL);
        router.configure(|site| site.healthy = [synrace_common::LinkSet(0b101); 2]);
        router.assert_streams_take(&ALL);
    });
}

#[test]
fn links_that_were_not_asked_are_left_out_only_for_a_while() {
    with_router(3, |router, _| {
        router.resolve(1, &[(0, ANSWER)]);
        router.assert_streams_take(&[0]);
        router.let_pass(100);
        router.assert_streams_take(&ALL);
    });
}

#[test]
fn links_on_which_the_server_hangs_up_are_avoided_until_none_is_left() {
    with_races(|router, plan| {
        let end_on = |link, ending: &dyn Fn(&Connection) -> Packet| {
            let tcp = router.stream_to(853);
            router.egress(&tcp.syn());
            router.hear(link, &tcp.syn_ack());
            router.egress(&tcp.up(ACK));
            router.ingress(
                link,
                &ending(&tcp).to(at_port(plan.wan(link), tcp.client.port())),
            );
        };
        end_on(0, &|tcp| tcp.down(FIN | ACK).shifted(100, 0));
        router.assert_streams_take(&ALL);
        end_on(0, &|tcp| tcp.down(FIN | ACK));
        router.assert_streams_take(&[1, 2]);
        end_on(2, &|tcp| tcp.down(RST));
        router.assert_streams_take(&[1]);
        end_on(1, &|tcp| tcp.down(RST));
        router.assert_streams_take(&[0, 2]);
    });
}
