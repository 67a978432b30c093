//! Larch's logs and log directories.
//!
//! This crate opens no socket and has no async runtime. It reaches a disk only through
//! [`disk::Disk`], and logs take the time as an argument.
#![warn(missing_docs)]

mod dir;
pub mod disk;
mod error;
pub mod files;
pub mod health;
pub mod inspect;
mod journal;
pub mod log;
pub mod workers;

pub use dir::{Arrival, Checkpoint, LogDir, Scrubber};
pub use error::*;
pub use journal::JournalLimits;
