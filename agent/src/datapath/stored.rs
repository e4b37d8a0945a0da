//! A pinned map of any layout. Structs only grow at their end, so what an older one lacks reads as
//! zeroes.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya::maps::{MapData, MapType};
use bytemuck::Pod;

use super::syscall::{self, Cursor};

/// Entries read in one call: few enough that the allocator reuses its buffers.
const BATCH: u32 = 256;
const UNLESS_PRESENT: u64 = 1;

pub struct Stored {
    map: MapData,
    pub key_size: usize,
    pub value_size: usize,
    pub max_entries: u32,
}

impl Stored {
    pub fn open(pin: &Path) -> Result<Self> {
        let open = || {
            let map = MapData::from_pin(pin)?;
            let info = map.info()?;
            let kinds = [
                MapType::Array,
                MapType::Hash,
                MapType::LruHash,
                MapType::LpmTrie,
            ];
            ensure!(kinds.contains(&info.map_type()?), "it is of another type");
            Ok(Self {
                map,
                key_size: info.key_size() as usize,
                value_size: info.value_size() as usize,
                max_entries: info.max_entries(),
            })
        };
        open().with_context(|| format!("cannot open the map {}", pin.display()))
    }

    pub fn open_if_present(pin: &Path) -> Result<Option<Self>> {
        pin.exists().then(|| Self::open(pin)).transpose()
    }

    fn read(&self, cursor: &mut Cursor) -> Result<[Vec<u8>; 2]> {
        let (fd, sizes) = (self.map.fd().as_fd(), [self.key_size, self.value_size]);
        // SAFETY: the kernel has told us the sizes and the type.
        unsafe { syscall::lookup_batch(fd, sizes, cursor, BATCH.min(self.max_entries) as usize) }
            .context("cannot read a map")
    }

    pub fn next_batch<K: Pod, V: Pod>(&self, cursor: &mut Cursor) -> Result<Vec<(K, V)>> {
        let [keys, values] = self.read(cursor)?;
        let entries = (keys.chunks(self.key_size)).zip(values.chunks(self.value_size));
        Ok((entries.map(|(key, value)| (widened(key), widened(value)))).collect())
    }

    pub fn for_each_batch<K: Pod, V: Pod>(
        &self,
        mut visit: impl FnMut(Vec<(K, V)>) -> Result<()>,
    ) -> Result<()> {
        let mut cursor = Cursor::Start;
        while !matches!(cursor, Cursor::End) {
            visit(self.next_batch(&mut cursor)?)?;
        }
        Ok(())
    }

    /// Adds the entries of an earlier map that this one lacks. Values that have shrunk are left out.
    pub fn fill_from(&self, earlier: &Self) -> Result<()> {
        let fits = self.key_size == earlier.key_size && self.value_size >= earlier.value_size;
        let (mut cursor, mut value) = (Cursor::Start, vec![0; self.value_size]);
        while fits && !matches!(cursor, Cursor::End) {
            let [keys, values] = earlier.read(&mut cursor)?;
            for (key, old) in (keys.chunks(self.key_size)).zip(values.chunks(earlier.value_size)) {
                value[..old.len()].copy_from_slice(old);
                // SAFETY: the kernel has told us the sizes and the type.
                match unsafe { syscall::update(self.map.fd().as_fd(), key, &value, UNLESS_PRESENT) }
                {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    outcome => outcome.context("cannot write to a map")?,
                }
            }
        }
        Ok(())
    }
}

fn widened<T: Pod>(bytes: &[u8]) -> T {
    let (mut value, length) = (T::zeroed(), bytes.len().min(size_of::<T>()));
    bytemuck::bytes_of_mut(&mut value)[..length].copy_from_slice(&bytes[..length]);
    value
}
