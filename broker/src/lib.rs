//! The Larch broker.
//!
//! A record travels one way: `net`, `api`, `replica`, then storage; and back as a file region.
//! No task here waits for a disk: that is left to each directory's own threads, in `dirs`.

mod api;
mod broker;
pub mod config;
mod dirs;
mod groups;
mod heal;
mod http;
mod login;
mod metrics;
mod moves;
mod net;
pub mod node;
mod pace;
mod quotas;
mod rebuild;
mod replica;
mod replication;
mod shards;
mod supervisor;
pub mod tools;
mod transactions;
mod waiting;
mod watching;

pub use net::abort_on_shared_panics;
pub use replica::machine;
#[doc(hidden)]
pub use replication::wire as replication_wire;
