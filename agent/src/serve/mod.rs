//! A daemon's two listening sockets and its signals, and the commands' side of the control socket.

mod calls;
pub mod client;
mod clients;
mod http;
pub mod protocol;
mod server;
mod socket;

pub use calls::Call;
pub use server::{Server, run};
