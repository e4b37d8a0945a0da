//! The BPF object: loading it, attaching its programs, and reaching its maps.

mod clsact;
pub mod hooks;
pub mod maps;
mod object;
mod program;
mod syscall;

pub use object::{Datapath, unpin_maps};
pub use program::Program;
pub use syscall::Cursor;
