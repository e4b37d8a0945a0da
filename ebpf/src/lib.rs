//! The compiled datapath. Its source is in `bpf/`, starting at `synrace.bpf.c`.

/// ELF parsers read the headers in place, so the bytes must be aligned.
#[repr(C, align(8))]
struct Aligned<Bytes: ?Sized>(Bytes);

static ALIGNED: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/synrace.bpf.o")));

static ALIGNED_PROBES: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/probes.bpf.o")));

/// Small programs, each of which loads only if the kernel has some feature.
pub static PROBES: &[u8] = &ALIGNED_PROBES.0;

/// The BPF object, for aya or libbpf.
pub static OBJECT: &[u8] = &ALIGNED.0;
