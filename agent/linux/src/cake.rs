//! Reads the options of a CAKE qdisc.

use netlink_packet_core::{Nla, NlasIterator};
use netlink_packet_route::tc::TcAttribute;

use crate::attributes::attribute;

const TCA_CAKE_NAT: u16 = 11;

pub fn has_nat(kind: &str, qdisc: &[TcAttribute]) -> bool {
    // The crate keeps the options of a kind that it does not know as one lump.
    let options = attribute!(qdisc, TcAttribute::Options).and_then(|options| options.first());
    let Some(options) = options.filter(|_| ["cake", "cake_mq"].contains(&kind)) else {
        return false;
    };
    let mut bytes = vec![0; options.value_len()];
    options.emit_value(&mut bytes);
    (NlasIterator::new(&bytes).map_while(Result::ok))
        .any(|option| option.kind() == TCA_CAKE_NAT && option.value().iter().any(|byte| *byte != 0))
}
