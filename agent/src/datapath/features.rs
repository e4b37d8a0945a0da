//! Asks the kernel whether it has what the datapath needs, by loading `ebpf/bpf/probes.bpf.c`.

use std::borrow::Cow;
use std::sync::OnceLock;

use anyhow::{Context, Error, Result};
use aya::programs::{ProgramError, SchedClassifier};
use aya::{Ebpf, EbpfLoader};
use synrace_ebpf::{OBJECT, PROBES};
use synrace_linux::cure::{OrCure, UNSUPPORTED};

use super::context_tags;

const UPGRADE: &str = "upgrade to Linux 6.1 or later, on a 64-bit processor";

/// Each probe, what it stands for, and how to get that. `contexts` must come last.
const FEATURES: [(&str, &str, &str); 5] = [
    (
        "programs",
        "programs for TC",
        "use a kernel with CONFIG_BPF_SYSCALL",
    ),
    ("helpers", "coarse clock and neighbour redirects", UPGRADE),
    ("atomics", "atomic operations", UPGRADE),
    ("pointers", "global functions that take pointers", UPGRADE),
    (
        "contexts",
        "global functions that take a packet",
        "upgrade to Linux 6.8 or later, or use a kernel with CONFIG_DEBUG_INFO_BTF",
    ),
];

pub fn require_all() -> Result<()> {
    takes_context_tags().map(drop)
}

/// The datapath, in the form that this kernel understands.
pub(super) fn object() -> Result<Cow<'static, [u8]>> {
    Ok(match takes_context_tags()? {
        true => context_tags::add(OBJECT)?.into(),
        false => OBJECT.into(),
    })
}

/// Fails if any feature is missing.
fn takes_context_tags() -> Result<bool> {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    if let Some(answer) = ANSWER.get() {
        return Ok(*answer);
    }
    let mut loader = EbpfLoader::new();
    let mut open = |bytes: &[u8]| (loader.btf(None).load(bytes)).context("cannot probe the kernel");
    let (mut plain, mut tagged) = (open(PROBES)?, open(&context_tags::add(PROBES)?)?);
    let takes_tags = load(&mut tagged, "contexts").is_ok();
    for (probe, feature, cure) in &FEATURES[..FEATURES.len() - usize::from(takes_tags)] {
        let forbidden = "allow the bpf() system call in the container or sandbox";
        load(&mut plain, probe).or_cure(
            format_args!("cannot use BPF's {feature}"),
            &[
                (UNSUPPORTED, cure),
                // The verifier's usual refusal.
                (&[libc::EACCES], cure),
                (&[libc::EPERM], forbidden),
            ],
        )?;
    }
    Ok(*ANSWER.get_or_init(|| takes_tags))
}

fn load(probes: &mut Ebpf, name: &str) -> Result<()> {
    let program = probes.program_mut(name).context("no such probe")?;
    let program: &mut SchedClassifier = program.try_into()?;
    program.load().map_err(|error| match error {
        ProgramError::LoadError { io_error, .. } => Error::from(io_error),
        other => other.into(),
    })
}
