//! The internals of the `iserd` daemon. Nothing here is a stable interface.

pub mod attach;
pub mod blocking;
pub mod cli;
pub mod config;
pub mod control;
pub mod daemon;
pub mod descriptors;
pub mod engine;
pub mod handshakes;
pub mod initiator;
pub mod metrics;
pub mod nbd;
pub mod network;
pub mod pacing;
pub mod problem;
pub mod proto;
pub mod rdma;
pub mod socket;
pub mod state;
pub mod sysfs;
pub mod target;
pub mod text;
pub mod threads;
