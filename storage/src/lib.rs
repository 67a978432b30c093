//! Larch's logs and log directories.
#![warn(missing_docs)]

pub mod disk;
mod error;
pub mod files;

pub use error::*;
