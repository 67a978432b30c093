//! Larch's cluster metadata, as a state machine on Raft.
//!
//! An [`Image`] is the metadata at one moment. A [`Proposal`] changes it, through a [`Controller`].
//!
//! Invariant: the image is a function of the Raft log alone. Applying a command reads no disk,
//! clock or random source, and consults no catalogue or policy that a later release may change.
#![warn(missing_docs)]

mod balance;
mod cluster;
mod command;
mod controller;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod image;
mod peer;
mod raft;
mod store;
pub mod topic_config;

pub use balance::{Findings, PlannedMove, REBUILDS_AT_ONCE, RebuildPlan};
pub use cluster::{Member, QuorumStatus, recover_quorum};
pub use command::*;
pub use controller::{Controller, Options};
pub use error::{ControllerError, Rejection};
pub use image::*;
pub use peer::{PEER_MESSAGE_BYTES_MAX, PeerService, Peers, Transport};
pub use store::dump;

/// The newest cluster format version that this release knows. A new cluster is formed with it.
pub const FORMAT_VERSION: u16 = 1;
