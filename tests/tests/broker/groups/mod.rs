//! Consumer groups, over raw connections.

mod classic;
mod consumer;
mod internal_topic;
mod migration;
mod offsets;
mod operation;
pub mod support;
pub mod versions;
