//! The far end of routers' bonds. `synrace-bond` carries the packets; this gives it a device, and
//! has the kernel forward and translate for it.

mod config;
mod device;
mod firewall;
mod forwarding;
mod installation;
pub mod other_firewalls;
mod policy;

pub use config::{Config, File, Peer};
pub use device::{DEVICE, nat_pool};
pub use firewall::TABLE;
pub use installation::{Installation, remove_all};
pub use policy::families;
