//! What a fuzzer may expect of any bytes in a datagram.

use bytes::Bytes;

use super::Frame;
use crate::packet::{End, Header};

/// Panics unless each frame in it means the same when it is written out again, whole or in two parts.
pub fn check_datagram(datagram: &[u8]) {
    let mut rest = Bytes::copy_from_slice(datagram);
    while let Ok(mut frame) = Frame::decode(&mut rest) {
        if let Frame::Packet(fragment) = &frame {
            rewrite(&mut fragment.bytes.to_vec());
        }
        let half = frame.size() / 2;
        for part in frame
            .split_to(half)
            .into_iter()
            .chain([frame])
            .filter(|part| *part != Frame::Unknown)
        {
            let mut bytes = Vec::new();
            part.encode(&mut bytes);
            assert_eq!(
                (bytes.len(), Frame::decode(&mut bytes.into())),
                (part.size(), Ok(part))
            );
        }
    }
}

/// As both ends do to what a frame carries.
fn rewrite(packet: &mut [u8]) -> Option<()> {
    let header = Header::of(packet)?;
    header.clamp_mss(packet, 1300);
    header.translate(packet, End::Source, |_| Some(header.flow.destination));
    header.redirect(packet, End::Destination, header.subject(packet)?.source())
}
