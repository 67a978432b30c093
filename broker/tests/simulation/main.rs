//! Replication and transactions under faults, on a simulated network, clock and disk.
//!
//! The state machines of replicas and transactions, the controller's commands and plans, and the
//! logs with their repair are the real ones. What a broker does around them is mirrored here in one
//! thread, so a seed gives the same run every time.

mod chaos;
mod check;
mod clients;
mod dirs;
mod exchange;
mod harm;
mod heal;
mod isolation;
mod mover;
mod process;
mod quorum;
mod rebuild;
mod reconcile;
mod replication;
mod rot;
mod scenarios;
mod schedule;
mod script;
mod search;
mod seat;
mod shard;
mod stored;
mod transact;
mod transaction_scenarios;
mod world;
