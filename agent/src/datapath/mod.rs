//! The BPF object: loading it, attaching its programs, and reaching its maps.

mod clsact;
mod context_tags;
pub mod features;
pub mod hooks;
pub mod maps;
mod migration;
mod object;
pub mod pins;
mod program;
mod stored;
mod syscall;

pub use object::Datapath;
pub use program::Program;
pub use stored::Stored;
pub use syscall::Cursor;
