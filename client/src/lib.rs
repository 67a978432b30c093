//! An async client for Larch and Apache Kafka.
#![warn(missing_docs)]

mod config;
mod connection;
mod error;

pub use config::{ClientConfig, Tls};
pub use connection::Connection;
pub use error::{Error, Result};
