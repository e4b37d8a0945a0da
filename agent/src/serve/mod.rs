//! A daemon's listening sockets and its signals, and the commands' side of the control socket.

mod calls;
pub mod client;
mod clients;
mod http;
pub mod protocol;
mod server;
mod socket;
mod web;

pub use calls::Call;
pub use server::{Server, run};
pub use web::Page;
