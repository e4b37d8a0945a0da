//! What the datapath tells an agent that learns from the flows.

use synrace_common::EventKind;

use crate::rig::*;

const SACK: [u8; 20] = [1, 1, 5, 18, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 4];

#[test]
fn every_path_reports_the_end_and_when_asked_progress_and_one_loss_a_step() {
    for measuring in [false, true] {
        for hook in [None, Some(Hook::Tc), Some(Hook::Xdp)] {
            with_router(2, |router, plan| {
                router.configure(|site| site.measuring = measuring.into());
                let tcp = router.offload(
                    1,
                    Connection {
                        isn: 1,
                        ..plan.connection()
                    },
                );
                let start = router.flow(tcp.key()).unwrap().client_ack;
                router.take_records();
                for (acked, options) in [
                    (70_000, &[][..]),
                    (70_100, &[]),
                    (70_100, &SACK),
                    (70_100, &SACK),
                ] {
                    let ack = tcp.up(ACK).shifted(0, acked).with_options(options);
                    let fate = hook.map_or_else(
                        || router.egress(&ack),
                        |hook| router.arrive(hook, Side::Lan, &ack),
                    );
                    assert_eq!(fate.links(), [1]);
                }
                router.egress(&tcp.up(FIN | ACK).shifted(0, 70_200));
                router.answer(&tcp, &tcp.down(FIN | ACK).shifted(70_200, 1));
                let records = router.take_records().into_iter();
                let news: Vec<_> = records
                    .map(|(event, _)| (event.kind, event.client_ack.wrapping_sub(start)))
                    .collect();
                let wanted = [
                    (EventKind::PROGRESSED, 70_000),
                    (EventKind::SAW_LOSS, 70_100),
                    // With the server's FIN, which came last.
                    (EventKind::FINISHED, 70_201),
                ];
                assert_eq!(news, wanted[if measuring { 0 } else { 2 }..]);
            });
        }
    }
}
