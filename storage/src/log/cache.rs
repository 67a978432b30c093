//! What a directory's logs share: the bounds on their descriptors and indexes, and its attention.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use larch_protocol::PartitionId;
use parking_lot::Mutex;

use super::segment::Segment;
use crate::JournalLimits;

/// What one directory may hold at once.
#[derive(Clone, Copy, Debug)]
pub struct CacheLimits {
    /// Open segment files.
    pub descriptors: usize,
    /// Memory for the indexes of sealed segments.
    pub index_bytes: usize,
    /// Its journal.
    pub journal: JournalLimits,
}

impl Default for CacheLimits {
    fn default() -> Self {
        CacheLimits { descriptors: 256, index_bytes: 16 << 20, journal: JournalLimits::default() }
    }
}

#[derive(Debug)]
pub(crate) struct Caches {
    pub(crate) descriptors: Clock,
    pub(crate) indexes: Clock,
    pub(crate) journal: JournalLimits,
    pub(crate) alarm: Alarm,
    /// The logs that have changed since the directory last asked.
    pub(crate) stirred: Mutex<Vec<PartitionId>>,
}

/// Tells a directory's owner that one of its logs has damage.
#[derive(Default)]
pub(crate) struct Alarm(pub(crate) OnceLock<Box<dyn Fn() + Send + Sync>>);

impl Alarm {
    pub(crate) fn raise(&self) {
        self.0.get().inspect(|tell| tell());
    }
}

impl std::fmt::Debug for Alarm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Alarm")
    }
}

impl Caches {
    pub(crate) fn new(limits: CacheLimits) -> Arc<Caches> {
        Arc::new(Caches {
            descriptors: Clock::new(limits.descriptors, Segment::release_descriptor),
            indexes: Clock::new(limits.index_bytes, Segment::release_index),
            journal: limits.journal,
            alarm: Alarm::default(),
            stirred: Mutex::default(),
        })
    }
}

/// Second-chance eviction. A segment declines to release what it has used since it was last asked,
/// or is using now, so the limit can be passed by what is in use at one moment.
#[derive(Debug)]
pub(crate) struct Clock {
    limit: usize,
    release: fn(&Segment) -> bool,
    ring: Mutex<Ring>,
}

#[derive(Debug, Default)]
struct Ring {
    holders: VecDeque<(Weak<Segment>, usize)>,
    weight: usize,
}

impl Clock {
    fn new(limit: usize, release: fn(&Segment) -> bool) -> Clock {
        Clock { limit, release, ring: Mutex::default() }
    }

    /// Notes a new holder and evicts others. Releasing a descriptor may sync it, so this blocks.
    pub(crate) fn admit(&self, segment: &Arc<Segment>, weight: usize) {
        let mut ring = self.ring.lock();
        ring.weight += weight;
        for _ in 0..2 * ring.holders.len() {
            if ring.weight <= self.limit {
                break;
            }
            let Some((holder, held)) = ring.holders.pop_front() else { break };
            let release = || holder.upgrade().is_none_or(|holder| (self.release)(&holder));
            if parking_lot::MutexGuard::unlocked(&mut ring, release) {
                ring.weight -= held;
            } else {
                ring.holders.push_back((holder, held));
            }
        }
        ring.holders.push_back((Arc::downgrade(segment), weight));
    }
}
