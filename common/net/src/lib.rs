//! Plain descriptions of a machine's network. `synrace-linux` fills them in and `synrace-core`
//! decides by them, so neither of those needs the other.

mod driver;
pub mod example;
mod ip;
mod network;

pub use driver::Driver;
pub use ip::*;
pub use network::*;
