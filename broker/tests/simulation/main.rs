//! Replication under faults, on a simulated network, clock and disk.
//!
//! The replica state machine, the controller's commands and the logs are the real ones. What a
//! broker does around them is mirrored here in one thread, so a seed gives the same run every time.

mod chaos;
mod check;
mod clients;
mod dirs;
mod harm;
mod mover;
mod process;
mod quorum;
mod reconcile;
mod replication;
mod scenarios;
mod schedule;
mod script;
mod search;
mod seat;
mod stored;
mod world;
