//! Waiting for a condition, with a limit.

use std::time::{Duration, Instant};

/// The limit on a wait. It is long so that a busy machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds. `what` completes "gave up waiting for".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Waits until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match wait_within(PATIENCE, probe) {
        Some(value) => value,
        None => panic!("gave up waiting for {what} after {PATIENCE:?}"),
    }
}

/// Waits until `attempt` succeeds. If it never does, the failure names its last error.
#[track_caller]
pub fn wait_for_ok<T>(what: &str, attempt: impl FnMut() -> Result<T, String>) -> T {
    wait_for_ok_within(PATIENCE, what, attempt)
}

/// As [`wait_for_ok`], for what may take longer than [`PATIENCE`].
#[track_caller]
pub fn wait_for_ok_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T, String>,
) -> T {
    let mut last = String::new();
    match wait_within(limit, || attempt().map_err(|error| last = error).ok()) {
        Some(value) => value,
        None => panic!("gave up waiting for {what} after {limit:?}: {last}"),
    }
}

/// Waits up to `limit` for `probe` to give a value.
pub fn wait_within<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        let value = probe();
        if value.is_some() || waited > limit {
            return value;
        }
        // Short waits end promptly, and long ones leave the cores to what they wait for.
        std::thread::sleep(
            (waited / 20).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
}
