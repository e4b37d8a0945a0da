//! The BPF object: loading it, attaching its programs, and reaching its maps.

mod clsact;
mod context_tags;
pub mod features;
pub mod hooks;
pub mod maps;
mod migration;
pub mod names;
mod object;
pub mod pins;
mod program;
mod stored;
mod syscall;
mod typed;

pub use object::Datapath;
pub use program::Program;
pub use stored::Stored;
pub use syscall::Cursor;
