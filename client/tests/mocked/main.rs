//! The library against small mocks, for the faults that a real broker cannot be told to make.

mod cluster;
mod connection;
mod consumer;
mod coordinator;
mod leaders;
mod log;
mod login;
mod pauses;
mod producer;
mod socket;
mod tls;
mod transactions;

use std::time::Duration;

/// Fails a test that would otherwise hang.
async fn bounded<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("gave up waiting")
}

async fn until(condition: impl Fn() -> bool) {
    bounded(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}
