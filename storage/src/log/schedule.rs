//! When a log's next checkpoint is due.

/// These bound what a start after a crash reads again. Under `page-cache` they also bound how much
/// one sync has to write, and so how long it takes.
const SYNCED_BYTES: u64 = 64 << 20;
const UNSYNCED_BYTES: u64 = 256 << 20;
/// A log that keeps coming to `UNSYNCED_BYTES` has all of its bytes synced anyway. Smaller steps
/// leave a start less to sync and to read back.
const STREAMING_BYTES: u64 = 32 << 20;
const AGE_MS: i64 = 60_000;

/// Stands for a count of bytes where more than bytes have changed.
pub(super) const AT_ONCE: u64 = u64::MAX;

pub(super) struct Schedule {
    pub(super) saved_ms: i64,
    /// Whether its bytes, and not its age, have made the last checkpoints due.
    is_streaming: bool,
}

impl Schedule {
    pub(super) fn new(now_ms: i64) -> Schedule {
        Schedule { saved_ms: now_ms, is_streaming: false }
    }

    pub(super) fn is_due(&mut self, unsaved_bytes: u64, sync_appends: bool, now_ms: i64) -> bool {
        let is_old = now_ms.saturating_sub(self.saved_ms) >= AGE_MS;
        self.is_streaming &= !is_old;
        let limit = match sync_appends {
            true => SYNCED_BYTES,
            false if self.is_streaming => STREAMING_BYTES,
            false => UNSYNCED_BYTES,
        };
        self.is_streaming |= (limit..AT_ONCE).contains(&unsaved_bytes);
        unsaved_bytes >= limit || is_old
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsynced_stream_is_saved_in_small_steps_until_it_dries_up() {
        let mut schedule = Schedule::new(0);
        let mut is_due = |bytes, now_ms| schedule.is_due(bytes, false, now_ms);
        assert!(is_due(AT_ONCE, 1) && !is_due(UNSYNCED_BYTES - 1, 1), "a roll is no stream");
        assert!(is_due(UNSYNCED_BYTES, 2));
        assert!(!is_due(STREAMING_BYTES - 1, 3) && is_due(STREAMING_BYTES, 3));
        assert!(is_due(AT_ONCE, 4) && is_due(STREAMING_BYTES, 4), "nor does it end one");
        assert!(is_due(1, AGE_MS));
        schedule.saved_ms = AGE_MS;
        assert!(!schedule.is_due(UNSYNCED_BYTES - 1, false, AGE_MS + 1));
    }
}
