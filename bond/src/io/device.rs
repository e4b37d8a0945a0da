//! A TUN device with GSO and GRO, so that one system call moves many packets.

use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use smart_default::SmartDefault;
use tun_rs::{DeviceBuilder, GROTable, SyncDevice, VIRTIO_NET_HDR_LEN};

use crate::drops::{Drops, Reason};
use crate::packet::Header;
use crate::settings::DEVICE_MTU;

const MAX_GSO_BYTES: usize = VIRTIO_NET_HDR_LEN + u16::MAX as usize;
/// Enough for a GSO packet with segments as small as 256 bytes.
const SEGMENTS: usize = 256;
/// Enough for a few milliseconds in which the thread does not run.
const QUEUE_PACKETS: u32 = 4096;
const WRITE_BATCH: usize = 48;
/// The most packets to read before serving the subtunnels.
const READ_BATCH: usize = 256;

/// Its clones let other threads write to it.
#[derive(Clone)]
pub struct Device {
    tun: Arc<SyncDevice>,
    /// mio is edge-triggered, so this stays set until a read would block.
    pub(super) is_readable: bool,
}

/// Shared by a thread's devices. Pages that are never touched cost nothing.
#[derive(SmartDefault)]
pub(super) struct Buffers {
    #[default(vec![0; MAX_GSO_BYTES])]
    gso_packet: Vec<u8>,
    #[default((0..SEGMENTS).map(|_| vec![0; DEVICE_MTU as usize]).collect())]
    segments: Vec<Vec<u8>>,
    #[default(vec![0; SEGMENTS])]
    sizes: Vec<usize>,
    #[default((0..WRITE_BATCH).map(|_| Vec::with_capacity(MAX_GSO_BYTES)).collect())]
    merged: Vec<Vec<u8>>,
    #[default(GROTable::new())]
    table: GROTable,
}

impl Device {
    /// Makes the device, or attaches to it. It is left up or down as it was, and outlives the process.
    pub fn open_persistent(name: &str) -> io::Result<Self> {
        let builder = DeviceBuilder::new().name(name).offload(true);
        let tun = (builder.tx_queue_len(QUEUE_PACKETS).inherit_enable_state()).build_sync()?;
        tun.persist()?;
        Self::new(tun)
    }

    /// Wraps a device from another network namespace. It has no offloads.
    pub(super) fn adopt(descriptor: OwnedFd) -> io::Result<Self> {
        // SAFETY: the descriptor is open, and its ownership passes to the device.
        Self::new(unsafe { SyncDevice::from_fd(descriptor.into_raw_fd()) }?)
    }

    fn new(tun: SyncDevice) -> io::Result<Self> {
        tun.set_nonblocking(true)?;
        Ok(Self {
            tun: tun.into(),
            is_readable: true,
        })
    }

    pub(super) fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        let descriptor = self.tun.as_raw_fd();
        registry.register(&mut SourceFd(&descriptor), token, Interest::READABLE)
    }

    /// Fails only if the device is gone.
    pub(super) fn read(
        &mut self,
        buffers: &mut Buffers,
        drops: &mut Drops,
    ) -> io::Result<Vec<(Header, Vec<u8>)>> {
        let (mut packets, mut attempts) = (Vec::new(), 0..READ_BATCH);
        while self.is_readable && packets.len() < READ_BATCH && attempts.next().is_some() {
            let (segments, sizes) = (&mut buffers.segments, &mut buffers.sizes);
            match (self.tun).recv_multiple(&mut buffers.gso_packet, segments, sizes, 0) {
                Ok(count) => {
                    for (segment, size) in segments.iter().zip(&sizes[..count]) {
                        match Header::of(&segment[..*size]) {
                            Some(header) => packets.push((header, segment[..*size].to_vec())),
                            None => drops.count(Reason::MalformedPacket),
                        }
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
                Err(error) if is_gone(&error) => return Err(error),
                Err(_) => drops.count(Reason::DeviceError),
            }
        }
        Ok(packets)
    }

    pub(super) fn write(
        &self,
        packets: &mut Vec<Vec<u8>>,
        buffers: &mut Buffers,
        drops: &mut Drops,
    ) {
        for batch in packets.chunks(WRITE_BATCH) {
            let merged = &mut buffers.merged[..batch.len()];
            for (buffer, packet) in merged.iter_mut().zip(batch) {
                buffer.clear();
                buffer.resize(VIRTIO_NET_HDR_LEN, 0);
                buffer.extend_from_slice(packet);
            }
            let written = (self.tun).send_multiple(&mut buffers.table, merged, VIRTIO_NET_HDR_LEN);
            drops.add(Reason::DeviceError, written.is_err().into());
        }
        packets.clear();
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EBADFD | libc::EFAULT))
}
