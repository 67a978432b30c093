//! One quota's bytes: those taken so far, and those that time has paid for.
//!
//! Both only rise, so a debt is a mark on that scale, and keeps its meaning when the rate changes.

use std::time::{Duration, Instant};

/// How much of the rate a quiet client may save up.
pub const BURST: Duration = Duration::from_secs(1);

/// A bucket's count of taken bytes at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark(f64);

#[derive(Debug)]
pub struct Bucket {
    bytes_per_second: f64,
    taken_bytes: f64,
    paid_bytes: f64,
    paid_at: Instant,
}

impl Bucket {
    pub fn new(now: Instant, bytes_per_second: f64) -> Bucket {
        let mut bucket =
            Bucket { bytes_per_second, taken_bytes: 0.0, paid_bytes: 0.0, paid_at: now };
        bucket.paid_bytes = bucket.burst_bytes();
        bucket
    }

    pub fn burst_bytes(&self) -> f64 {
        self.bytes_per_second * BURST.as_secs_f64()
    }

    pub fn set_rate(&mut self, now: Instant, bytes_per_second: f64) {
        self.pay(now);
        self.bytes_per_second = bytes_per_second;
    }

    /// All that has been taken so far.
    pub fn mark(&self) -> Mark {
        Mark(self.taken_bytes)
    }

    pub fn take(&mut self, now: Instant, bytes: usize) -> Mark {
        self.pay(now);
        self.taken_bytes += bytes as f64;
        self.mark()
    }

    /// How long it will be until `mark` is paid for.
    pub fn time_to(&mut self, now: Instant, mark: Mark) -> Duration {
        self.pay(now);
        let owed_bytes = mark.0 - self.paid_bytes;
        if owed_bytes <= 0.0 {
            return Duration::ZERO;
        }
        Duration::try_from_secs_f64(owed_bytes / self.bytes_per_second).unwrap_or(Duration::MAX)
    }

    /// Whether a new bucket would be no different.
    pub fn is_rested(&mut self, now: Instant) -> bool {
        self.time_to(now, Mark(self.taken_bytes + self.burst_bytes())).is_zero()
    }

    fn pay(&mut self, now: Instant) {
        let earned = (now - self.paid_at).as_secs_f64() * self.bytes_per_second;
        self.paid_bytes = (self.paid_bytes + earned).min(self.taken_bytes + self.burst_bytes());
        self.paid_at = self.paid_at.max(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_quiet_client_saves_up_one_second_and_no_more() {
        let start = Instant::now();
        let (mut bucket, now) = (Bucket::new(start, 100.0), start + 60 * SECOND);
        let [first, second] = [100, 300].map(|bytes| bucket.take(now, bytes));
        assert_eq!(bucket.time_to(now, first), Duration::ZERO);
        assert_eq!(bucket.time_to(now, second), 3 * SECOND);
        assert!(!bucket.is_rested(now + 3 * SECOND));
        assert!(bucket.is_rested(now + 4 * SECOND));
    }

    #[test]
    fn what_is_left_of_a_debt_is_paid_at_the_new_rate() {
        let start = Instant::now();
        let (mut bucket, later) = (Bucket::new(start, 100.0), start + 2 * SECOND);
        let mark = bucket.take(start, 1100);
        bucket.set_rate(later, 400.0);
        assert_eq!(bucket.time_to(later, mark), 2 * SECOND);
        bucket.set_rate(later, 0.0);
        assert_eq!(bucket.time_to(later, mark), Duration::MAX);
    }
}
