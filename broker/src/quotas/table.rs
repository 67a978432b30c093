//! The buckets in use.
//!
//! Invariant: no debt is forgotten, and however many ids clients make up, the table holds no more
//! than [`BUCKETS_MAX`] buckets and a shared one for each user and kind.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::bucket::Bucket;

const BUCKETS_MAX: usize = 16_384;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub type Shared = Arc<Mutex<Bucket>>;

/// Its keys are keyed hashes, since a client id may be 32 KiB long.
#[derive(Default)]
pub struct Table {
    buckets: HashMap<u64, Shared>,
    swept_at: Option<Instant>,
}

impl Table {
    /// The bucket called `name`, or the one called `overflow` if there is no room for it.
    pub fn bucket(
        &mut self,
        now: Instant,
        name: impl Hash,
        overflow: impl Hash,
        bytes_per_second: f64,
    ) -> Shared {
        let mut key = self.buckets.hasher().hash_one((false, name));
        if !self.buckets.contains_key(&key) && !self.has_room(now) {
            key = self.buckets.hasher().hash_one((true, overflow));
        }
        let new = || Arc::new(Mutex::new(Bucket::new(now, bytes_per_second)));
        self.buckets.entry(key).or_insert_with(new).clone()
    }

    fn has_room(&mut self, now: Instant) -> bool {
        let is_due = self.swept_at.is_none_or(|then| now - then >= SWEEP_EVERY);
        if self.buckets.len() >= BUCKETS_MAX && is_due {
            self.buckets.retain(|_, it| Arc::strong_count(it) > 1 || !it.lock().is_rested(now));
            self.swept_at = Some(now);
        }
        self.buckets.len() < BUCKETS_MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_past_the_bound_share_their_users_bucket_until_others_have_rested() {
        let (mut table, now) = (Table::default(), Instant::now());
        for id in 0..BUCKETS_MAX + 10 {
            table.bucket(now, id, "ann", 1.0).lock().take(now, 5);
        }
        assert_eq!(table.buckets.len(), BUCKETS_MAX + 1);
        let mut debt_seconds = |id: usize, user: &str| {
            let bucket = table.bucket(now, id, user, 1.0);
            let mark = bucket.lock().mark();
            bucket.lock().time_to(now, mark).as_secs()
        };
        assert_eq!(debt_seconds(0, "ann"), 4);
        assert_eq!(debt_seconds(usize::MAX, "ann"), 49);
        assert_eq!(debt_seconds(usize::MAX, "bob"), 0);

        let _in_use = table.bucket(now, 0usize, "ann", 1.0);
        table.bucket(now + Duration::from_secs(10), usize::MAX, "ann", 1.0);
        assert_eq!(table.buckets.len(), 3, "the one in use, the one in debt and the new one");
    }
}
