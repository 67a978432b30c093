//! Timeouts for the request path, where most of what is awaited is ready at once.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::error::Elapsed;

/// A future's output, if that takes no waiting.
pub async fn at_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    let poll = poll_fn(|context| Poll::Ready(Pin::new(&mut *future).poll(context)));
    if let Poll::Ready(output) = poll.await { Some(output) } else { None }
}

/// As tokio's `timeout`, but it reads the clock and makes a timer only if it has to wait.
pub async fn within<F: Future + Unpin>(
    limit: Duration,
    future: &mut F,
) -> Result<F::Output, Elapsed> {
    match at_once(future).await {
        Some(output) => Ok(output),
        None => tokio::time::timeout(limit, future).await,
    }
}
