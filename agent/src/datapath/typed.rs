//! Typed access to a pinned map.

use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData};
use bytemuck::Pod;

use super::stored::Stored;
use super::syscall::Cursor;

/// Tells aya what bytemuck has already proved.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises the same: no padding, and every bit pattern is valid.
unsafe impl<T: Pod> aya::Pod for Plain<T> {}

/// aya checks the sizes of keys and values here, so a map of another shape is never misread.
pub fn open<T: TryFrom<Map, Error = aya::maps::MapError>>(pin_dir: &Path, name: &str) -> Result<T> {
    let pin = pin_dir.join(name);
    MapData::from_pin(&pin)
        .and_then(Map::from_map_data)
        .and_then(T::try_from)
        .with_context(|| format!("cannot open the map {}", pin.display()))
}

/// An array with one entry.
pub struct Cell<T: Pod>(Array<MapData, Plain<T>>);

impl<T: Pod> Cell<T> {
    pub fn open(pin_dir: &Path, name: &str) -> Result<Self> {
        open(pin_dir, name).map(Self)
    }

    pub fn get(&self) -> Result<T> {
        Ok(self.0.get(&0, 0)?.0)
    }

    pub fn set(&mut self, value: T) -> Result<()> {
        Ok(self.0.set(0, Plain(value), 0)?)
    }
}

/// A hash map.
pub struct Table<K: Pod, V: Pod>(HashMap<MapData, Plain<K>, Plain<V>>, Stored);

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn open(pin_dir: &Path, name: &str) -> Result<Self> {
        Ok(Self(
            open(pin_dir, name)?,
            Stored::open(&pin_dir.join(name))?,
        ))
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.0.get(&Plain(*key), 0).ok().map(|value| value.0)
    }

    pub fn insert(&mut self, key: K, value: V) -> Result<()> {
        Ok(self.0.insert(Plain(key), Plain(value), 0)?)
    }

    /// The datapath may have removed it first.
    pub fn remove(&mut self, key: K) {
        let _ = self.0.remove(&Plain(key));
    }

    pub fn next_batch(&self, cursor: &mut Cursor) -> Result<Vec<(K, V)>> {
        self.1.next_batch(cursor)
    }

    pub fn clear(&mut self) -> Result<()> {
        self.1.for_each_batch(|batch: Vec<(K, V)>| {
            // The datapath may have removed one first.
            (batch.iter()).for_each(|(key, _)| drop(self.0.remove(&Plain(*key))));
            Ok(())
        })
    }

    pub fn for_each(&self, mut visit: impl FnMut(K, V) -> Result<()>) -> Result<()> {
        (self.1).for_each_batch(|batch| (batch.into_iter()).try_for_each(|(k, v)| visit(k, v)))
    }
}
