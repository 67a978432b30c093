//! Waiting for a watched value.
//!
//! tokio's `wait_for` runs its condition under the channel's read lock. A condition that reads the
//! same channel again, as `Broker::image` does, then deadlocks with the next send. `clippy.toml`
//! bans it in this crate.

use tokio::sync::watch::Receiver;

/// Gives the first value for which `holds`, or `None` if the sender has gone. No lock is held while
/// it runs.
pub async fn until<T: Clone>(
    mut values: Receiver<T>,
    mut holds: impl FnMut(&T) -> bool,
) -> Option<T> {
    loop {
        let value = values.borrow_and_update().clone();
        if holds(&value) {
            return Some(value);
        }
        drop(value);
        values.changed().await.ok()?;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_value_can_be_sent_and_read_while_the_condition_runs() {
        let (sender, values) = tokio::sync::watch::channel(0);
        let reached = until(values, |&value| {
            sender.send_replace(value + 1);
            *sender.borrow() == 3
        });
        assert_eq!(reached.now_or_never(), Some(Some(2)));
    }
}
