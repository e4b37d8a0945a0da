//! Describes an interface's driver.

use std::fs;
use std::path::Path;

use synrace_net::{Driver, Interface};

use crate::xdp_features;

pub fn of(interface: &Interface) -> Driver {
    let folder = Path::new("/sys/class/net").join(&interface.name);
    let module = fs::read_link(folder.join("device/driver")).unwrap_or_default();
    let name = module.file_name().unwrap_or_default();
    let queues = fs::read_dir(folder.join("queues")).into_iter().flatten();
    let receiving = queues
        .flatten()
        .filter(|queue| queue.file_name().as_encoded_bytes().starts_with(b"rx-"));
    Driver {
        name: name.to_string_lossy().into(),
        features: xdp_features::of(interface.index),
        queues: receiving.count() as u32,
        cpus: highest_cpu().map_or(0, |number| number + 1),
    }
}

fn highest_cpu() -> Option<u32> {
    let online = fs::read_to_string("/sys/devices/system/cpu/online").ok()?;
    online.trim().rsplit([',', '-']).next()?.parse().ok()
}
