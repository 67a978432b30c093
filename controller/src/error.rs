//! Why a proposal is refused, and why a controller cannot run.

use std::path::PathBuf;

use larch_protocol::ErrorCode;
use larch_storage::StorageError;

/// Why a proposal, or one item of it, was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    /// Kafka's code for it.
    pub code: ErrorCode,
    /// The cause, for people.
    pub message: String,
}

impl Rejection {
    /// A rejection with this code.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Rejection { code, message: message.into() }
    }
}

/// A [`Rejection`] from the name of a code and a format string.
macro_rules! rejection {
    ($code:ident, $($message:tt)+) => {
        $crate::Rejection::new(larch_protocol::ErrorCode::$code, format!($($message)+))
    };
}

/// Returns a [`Rejection`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($rejection:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::rejection!($($rejection)+));
        }
    };
}

pub(crate) use {rejection, require};

/// Why a controller cannot start, or cannot go on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ControllerError {
    /// The metadata directory cannot be used, or a log directory is not this node's.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// The metadata directory is empty, though a log directory shows that a cluster was formed.
    #[error(
        "the metadata directory {} is empty, but {} belongs to an existing cluster; mount or \
         restore the metadata directory or correct metadata_dir, or empty the log directories \
         if their data is not wanted",
        metadata_dir.display(),
        log_dir.display()
    )]
    MetadataMissing {
        /// The empty directory.
        metadata_dir: PathBuf,
        /// A log directory that has an identity.
        log_dir: PathBuf,
    },
    /// Raft, or the thread that writes for it, stopped or did not start.
    #[error("the controller cannot run: {0}")]
    Stopped(String),
}
