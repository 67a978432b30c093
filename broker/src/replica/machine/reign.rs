//! What becomes of the batches that one leader has appended.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use larch_protocol::Offset;

/// One unbroken stretch of leadership. Its high watermark stops when it ends, as the log may then
/// be cut and other records committed at the same offsets.
#[derive(Debug, Default)]
pub struct Reign {
    committed: AtomicU64,
    short: AtomicBool,
    over: AtomicBool,
}

/// What is known of a batch that was appended during a reign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It may be acknowledged.
    Committed,
    /// It waits for the in-sync set.
    Pending,
    /// It waits for more replicas to be in sync.
    TooFewReplicas,
    /// This leader will never know.
    Unknown,
}

impl Reign {
    /// The fate of the batch that ends here.
    pub fn fate(&self, end: Offset) -> Fate {
        // Read first, since the watermark may still move until then.
        let over = self.is_over();
        match end.0 <= self.committed.load(SeqCst) {
            true => Fate::Committed,
            false if over => Fate::Unknown,
            false if self.is_short() => Fate::TooFewReplicas,
            false => Fate::Pending,
        }
    }

    /// Whether it has ended.
    pub fn is_over(&self) -> bool {
        self.over.load(SeqCst)
    }

    /// Whether the in-sync set is below `min.insync.replicas`.
    pub fn is_short(&self) -> bool {
        self.short.load(SeqCst)
    }

    /// Returns whether anything has changed.
    pub(super) fn update(&self, committed: Offset, short: bool) -> bool {
        (self.committed.swap(committed.0, SeqCst) != committed.0)
            | (self.short.swap(short, SeqCst) != short)
    }

    pub(super) fn end(&self) {
        self.over.store(true, SeqCst);
    }
}
