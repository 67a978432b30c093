//! Deadlines by key, at most one for each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub(crate) struct Timers<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K: Clone + Ord> Timers<K> {
    pub fn new() -> Self {
        Timers { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }

    pub fn set(&mut self, key: K, at: Instant) {
        self.cancel(key.clone());
        self.by_key.insert(key.clone(), at);
        self.by_time.insert((at, key));
    }

    pub fn cancel(&mut self, key: K) {
        if let Some(at) = self.by_key.remove(&key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn is_set(&self, key: &K) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(at, _)| at)
    }

    pub fn soonest_first(&self) -> impl Iterator<Item = &K> {
        self.by_time.iter().map(|(_, key)| key)
    }

    /// Takes the earliest that is due.
    pub fn take_due(&mut self, now: Instant) -> Option<K> {
        let (_, key) = self.by_time.first().filter(|&&(at, _)| at <= now)?.clone();
        self.cancel(key.clone());
        Some(key)
    }
}
