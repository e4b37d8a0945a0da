//! Starting on a real machine: its kernel, its drivers, its service manager and its limits.

mod clients;
mod drivers;
mod first_start;
mod forwarding;
mod sandbox;
