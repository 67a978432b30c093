//! A value that is made once for all who ask at about the same time.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;

/// The value, and when it was finished.
type Making<T> = Shared<BoxFuture<'static, (Arc<T>, Instant)>>;

pub struct Cached<T>(Mutex<Option<Making<T>>>);

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Cached(Mutex::new(None))
    }
}

impl<T: Send + Sync + 'static> Cached<T> {
    /// The making is a task of its own, so that asking and leaving cannot start it over and over.
    pub async fn get<F>(&self, fresh_for: Duration, make: impl FnOnce() -> F) -> Arc<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let making = {
            let mut latest = self.0.lock();
            let is_stale = |it: &mut Making<T>| {
                it.clone().now_or_never().is_some_and(|(_, made)| made.elapsed() >= fresh_for)
            };
            latest.take_if(is_stale);
            let start = || {
                let task = tokio::spawn(make().map(|value| (Arc::new(value), Instant::now())));
                outcome(task).boxed().shared()
            };
            latest.get_or_insert_with(start).clone()
        };
        making.await.0
    }
}

/// A task that panics ends the process, so one fails only when the runtime stops.
pub async fn outcome<T>(task: JoinHandle<T>) -> T {
    match task.await {
        Ok(value) => value,
        Err(_) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn a_value_is_made_once_even_if_its_first_asker_leaves_and_again_when_stale() {
        let (cached, (finish, finished)) = (Cached::default(), oneshot::channel());
        let first = cached.get(LONG, || async { finished.await.unwrap() });
        assert_eq!(first.now_or_never(), None);
        let during = cached.get(Duration::ZERO, || async { 2 });
        let (during, _) = tokio::join!(during, async { finish.send(1) });
        assert_eq!(*during, 1);
        assert_eq!(*cached.get(LONG, || async { 3 }).await, 1);
        assert_eq!(*cached.get(Duration::ZERO, || async { 4 }).await, 4);
    }
}
