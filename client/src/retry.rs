//! Trying again until a deadline.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::{Error, Result};

/// The pause after `failures` failures in a row. Jitter keeps clients from returning in step.
pub(crate) fn backoff(failures: u32) -> Duration {
    let ms = (20u64 << failures.min(6)).min(1000);
    Duration::from_millis(fastrand::u64(ms / 2..=ms))
}

/// The pause between look-ups while a leader has been missed for `waited`. It adds about a fiftieth
/// to a failover, and spares the brokers during a long outage.
pub(crate) fn look_up_pause(waited: Duration) -> Duration {
    (waited / 50).clamp(Duration::from_millis(100), Duration::from_secs(1))
}

/// A duration as the protocol's milliseconds.
pub(crate) fn wire_ms(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

/// Repeats `attempt` while its error is retriable, for at most `limit`. An attempt that is cut
/// off counts as silence from `address`, unless an earlier one said more.
pub(crate) async fn retry<T, F: Future<Output = Result<T>>>(
    limit: Duration,
    address: &str,
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let started = Instant::now();
    let left = || limit.saturating_sub(started.elapsed());
    let mut last = Error::NoAnswer { address: address.to_owned() };
    let mut failures = 0;
    loop {
        match timeout(left(), attempt()).await {
            Ok(Err(error)) if error.is_retriable() => {
                tracing::debug!("retrying: {error}");
                last = error;
                sleep(backoff(failures).min(left())).await;
                failures += 1;
            }
            Ok(result) => return result,
            Err(_) => {}
        }
        if left().is_zero() {
            return Err(last.timed_out(limit));
        }
    }
}
