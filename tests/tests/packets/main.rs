//! Packet-level tests: the datapath, loaded with libbpf, is handed one packet at a time.
//!
//! Each expected packet is built from scratch, so comparing bytes also checks every checksum.

mod rig;

mod admission;
mod adoption;
mod affinity;
mod algorithms;
mod awkward;
mod bond;
mod counts;
mod datagrams;
mod endings;
mod fast_path;
mod flow_cache;
mod fragments;
mod grades;
mod head_starts;
mod icmp_errors;
mod layout;
mod link_choice;
mod ownership;
mod ports;
mod progress;
mod properties;
mod queue;
mod race_finish;
mod race_start;
mod refusals;
mod rules;
mod sampling;
mod tiers;
mod two_cpus;
mod udp_races;
mod wired;
