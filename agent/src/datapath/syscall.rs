//! The few `bpf()` commands that aya does not offer.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::LazyLock;

const BPF_MAP_UPDATE_ELEM: libc::c_long = 2;
const BPF_OBJ_GET: libc::c_long = 7;
const BPF_PROG_TEST_RUN: libc::c_long = 10;
const BPF_OBJ_GET_INFO_BY_FD: libc::c_long = 15;
const BPF_PROG_QUERY: libc::c_long = 16;
const BPF_MAP_LOOKUP_BATCH: libc::c_long = 24;
const BPF_LINK_DETACH: libc::c_long = 34;

/// # Safety
/// `attributes` must be laid out as `command` expects, and the addresses in it must be valid.
unsafe fn bpf<T>(command: libc::c_long, attributes: &mut T) -> io::Result<i32> {
    let pointer = ptr::from_mut(attributes);
    // SAFETY: the pointer and size describe `attributes`; the caller vouches for its contents.
    let outcome = unsafe { libc::syscall(libc::SYS_bpf, command, pointer, size_of::<T>()) };
    Ok(nix::Error::result(outcome)? as i32)
}

/// Runs a program on `packet`, and returns its verdict. Unlike aya's, this needs only a descriptor.
pub fn test_run(
    program: BorrowedFd,
    packet: &[u8],
    context: &[u32],
    answer: &mut [u8],
) -> io::Result<u32> {
    #[repr(C)]
    #[derive(Default)]
    struct Run {
        program: i32,
        verdict: u32,
        packet_sizes: [u32; 2],
        packets: [u64; 2],
        repeat_and_duration: [u32; 2],
        context_sizes: [u32; 2],
        context: u64,
    }
    // The kernel takes an address of 0 for a buffer that is not given.
    let unless_empty = |length: usize, address: u64| if length == 0 { 0 } else { address };
    let mut run = Run {
        program: program.as_raw_fd(),
        packet_sizes: [packet.len() as u32, answer.len() as u32],
        packets: [
            packet.as_ptr() as u64,
            unless_empty(answer.len(), answer.as_mut_ptr() as u64),
        ],
        context_sizes: [size_of_val(context) as u32, 0],
        context: unless_empty(context.len(), context.as_ptr() as u64),
        ..Run::default()
    };
    // SAFETY: each buffer outlives the call and has the size given, and only `answer` is written to.
    unsafe { bpf(BPF_PROG_TEST_RUN, &mut run) }.map(|_| run.verdict)
}

/// Where a walk through a map has got to.
#[derive(Default)]
pub enum Cursor {
    #[default]
    Start,
    /// The number of a hash map's bucket, or any other map's key.
    At(Vec<u8>),
    End,
}

/// Reads up to `most` entries of a map, and moves the cursor past them. It returns the keys end to
/// end, and the values.
///
/// # Safety
/// `sizes` must be those of the map's keys and values, and the map must not be one for each CPU. The cursor must
/// be at the start, or come from this same map.
pub unsafe fn lookup_batch(
    map: BorrowedFd<'_>,
    sizes: [usize; 2],
    cursor: &mut Cursor,
    most: usize,
) -> io::Result<[Vec<u8>; 2]> {
    #[repr(C)]
    struct Batch {
        in_batch: u64,
        out_batch: u64,
        keys: u64,
        values: u64,
        count: u32,
        map_fd: i32,
    }
    let in_batch = match &*cursor {
        Cursor::Start => 0,
        Cursor::At(place) => place.as_ptr() as u64,
        Cursor::End => return Ok(Default::default()),
    };
    let [mut keys, mut values] = sizes.map(|size| vec![0_u8; most * size]);
    let mut next = vec![0_u8; sizes[0].max(size_of::<u32>())];
    let mut batch = Batch {
        in_batch,
        out_batch: next.as_mut_ptr() as u64,
        keys: keys.as_mut_ptr() as u64,
        values: values.as_mut_ptr() as u64,
        count: most as u32,
        map_fd: map.as_raw_fd(),
    };
    // SAFETY: both buffers hold `most` entries, whose sizes the caller vouches for, and the
    // cursor has room for a key or a u32.
    *cursor = match unsafe { bpf(BPF_MAP_LOOKUP_BATCH, &mut batch) } {
        Ok(_) => Cursor::At(next),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Cursor::End,
        Err(error) => return Err(error),
    };
    keys.truncate(batch.count as usize * sizes[0]);
    values.truncate(batch.count as usize * sizes[1]);
    Ok([keys, values])
}

/// # Safety
/// As for `lookup_batch`, with the lengths of `key` and `value` as the sizes.
pub unsafe fn update(map: BorrowedFd<'_>, key: &[u8], value: &[u8], flags: u64) -> io::Result<()> {
    #[repr(C)]
    struct Element {
        map_fd: i32,
        padding: u32,
        key: u64,
        value: u64,
        flags: u64,
    }
    let mut element = Element {
        map_fd: map.as_raw_fd(),
        padding: 0,
        key: key.as_ptr() as u64,
        value: value.as_ptr() as u64,
        flags,
    };
    // SAFETY: the kernel only reads the two buffers, whose sizes the caller vouches for.
    unsafe { bpf(BPF_MAP_UPDATE_ELEM, &mut element) }.map(drop)
}

/// How many TCX programs one side of an interface has. Unlike aya's query, this needs no
/// CAP_SYS_ADMIN.
pub fn tcx_programs(ifindex: u32, is_egress: bool) -> io::Result<usize> {
    const BPF_TCX_INGRESS: u32 = 46;
    const COUNT: usize = 6;
    let mut query = [0_u32; 16];
    query[..2].copy_from_slice(&[ifindex, BPF_TCX_INGRESS + u32::from(is_egress)]);
    // SAFETY: the query gives no buffers, and is as long as the part that the kernel writes to.
    unsafe { bpf(BPF_PROG_QUERY, &mut query) }.map(|_| query[COUNT] as usize)
}

/// A kernel without TCX finds the question invalid, where another looks for the interface.
pub fn has_tcx() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let no_interface = i32::MAX as u32;
        tcx_programs(no_interface, false).is_err_and(|e| e.raw_os_error() == Some(libc::ENODEV))
    });
    *ANSWER
}

/// A pinned TCX or XDP link.
pub struct PinnedHook(OwnedFd);

impl PinnedHook {
    pub fn open(pin: &Path) -> io::Result<Self> {
        let pin = CString::new(pin.as_os_str().as_bytes())?;
        // SAFETY: the command's first field is the address of a C string, which outlives the call.
        let fd = unsafe { bpf(BPF_OBJ_GET, &mut (pin.as_ptr() as u64)) }?;
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// False once the interface is gone, or another program has detached the link.
    pub fn is_attached(&self) -> bool {
        #[repr(C)]
        struct Query {
            fd: i32,
            length: u32,
            info: u64,
        }
        // `struct bpf_link_info` as far as the ifindex, which both kinds of link put here.
        let mut info = [0_u32; 5];
        let mut query = Query {
            fd: self.0.as_raw_fd(),
            length: size_of_val(&info) as u32,
            info: info.as_mut_ptr() as u64,
        };
        // SAFETY: the kernel writes at most `length` bytes to `info`.
        unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut query) }.is_ok() && info[4] != 0
    }

    /// Removing the pin would detach it too, but only some time later.
    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: the command's only field is the link's descriptor.
        unsafe { bpf(BPF_LINK_DETACH, &mut self.0.as_raw_fd()) }.map(drop)
    }
}
