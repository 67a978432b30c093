//! What the fuzz targets do with an input, and the valid inputs that they start from.
//!
//! Invariant: seeds and runs are the same every time, so an input that fails once always fails.

mod batches;
mod directory;
mod frames;
mod groups;
mod log_files;
mod logins;
mod metadata_files;
mod peers;
mod transactions;

use std::path::PathBuf;

/// Parts an input that holds several messages, so that each can grow and shrink by itself.
const SEPARATOR: &[u8] = b"\xfe<>\xfe";

/// A fuzz target.
pub struct Target {
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Gives `None` if the input is refused, and panics if it shows a bug.
    pub run: fn(&[u8]) -> Option<()>,
}

/// Requests, and the messages of a login.
pub const FRAMES: Target = Target { seeds: frames::seeds, run: frames::run };
/// Record batches in every codec.
pub const BATCHES: Target = Target { seeds: batches::seeds, run: batches::run };
/// What controllers, leaders and followers send each other.
pub const PEERS: Target = Target { seeds: peers::seeds, run: peers::run };
/// The files of a log directory.
pub const LOG_FILES: Target = Target { seeds: log_files::seeds, run: log_files::run };
/// The files of the metadata directory, and the records of groups.
pub const METADATA_FILES: Target =
    Target { seeds: metadata_files::seeds, run: metadata_files::run };

impl Target {
    /// Writes the seeds into the corpus, which is the first folder among libFuzzer's arguments.
    pub fn sow(&self) {
        let mut arguments = std::env::args_os().skip(1).map(PathBuf::from);
        let Some(corpus) = arguments.find(|path| path.is_dir()) else { return };
        for (number, seed) in (self.seeds)().iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

/// An input whose first bytes choose what is done with the rest.
fn tagged(tag: &[u8], rest: impl AsRef<[u8]>) -> Vec<u8> {
    [tag, rest.as_ref()].concat()
}

fn split(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut unread = Some(input);
    std::iter::from_fn(move || {
        let bytes = unread?;
        let end = bytes.windows(SEPARATOR.len()).position(|it| it == SEPARATOR);
        unread = end.map(|end| &bytes[end + SEPARATOR.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    use tokio::runtime::{Builder, Runtime};
    thread_local! {
        static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().unwrap();
    }
    RUNTIME.with(|runtime| runtime.block_on(future))
}
