//! Holds background work to a number of bytes a second.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub struct Pace {
    pub bytes_per_second: u64,
    /// When the bytes that have been booked so far are paid for.
    paid_until: Mutex<Instant>,
}

impl Pace {
    pub fn new(bytes_per_second: u64) -> Pace {
        Pace { bytes_per_second, paid_until: Instant::now().into() }
    }

    /// Books `bytes`, and returns when the next may go.
    pub fn book(&self, bytes: usize) -> Instant {
        let mut paid_until = self.paid_until.lock();
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.max(1) as f64);
        // A little credit keeps the time spent on the disks from slowing the work as well.
        let earliest = Instant::now().checked_sub(Duration::from_millis(50));
        *paid_until = (*paid_until).max(earliest.unwrap_or(*paid_until)) + cost;
        *paid_until
    }
}
