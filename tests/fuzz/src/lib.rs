//! libFuzzer's way into the Rust targets, of which `SYNRACE_FUZZ` names one.

mod messages;
mod nftables;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("SYNRACE_FUZZ").as_deref() {
        Ok("frames") => synrace_bond::check_datagram,
        _ => nftables::check,
    });

/// # Safety
///
/// `bytes` must point to `size` bytes.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
pub unsafe extern "C" fn test_one_input(bytes: *const u8, size: usize) -> i32 {
    if size > 0 {
        // SAFETY: the caller's promise.
        TARGET(unsafe { std::slice::from_raw_parts(bytes, size) });
    }
    0
}
