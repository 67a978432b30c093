//! The one budget that request and reply bytes come out of.
//!
//! Invariant: only the reading of a request waits for it, and that request holds none of it yet,
//! so no two waiters can block each other.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::sync::Notify;

const STALL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Budget {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    waiters: AtomicUsize,
    freed: Notify,
}

/// Bytes taken from a [`Budget`], until it is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Arc<Budget> {
        let (used_bytes, waiters) = (0.into(), 0.into());
        Arc::new(Budget { limit_bytes, used_bytes, waiters, freed: Notify::new() })
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(SeqCst)
    }

    /// Waits for room. A small request may pass a large one, so that one client's huge frame
    /// holds up nobody else.
    pub async fn take(self: &Arc<Self>, bytes: usize) -> Charge {
        let bytes = bytes.min(self.limit_bytes / 4 * 3);
        if let Some(charge) = self.take_within(bytes, self.limit_bytes) {
            return charge;
        }
        let _waiting = Waiting::on(self);
        loop {
            let freed = self.freed.notified();
            if let Some(charge) = self.take_within(bytes, self.limit_bytes) {
                return charge;
            }
            freed.await;
        }
    }

    /// Takes bytes that only make something faster, while half of the budget is free.
    pub fn take_spare(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        self.take_within(bytes, self.limit_bytes / 2)
    }

    /// Awaits a step of a send. A client that takes nothing for a while, as others wait for the
    /// memory that its reply holds, is given up.
    pub async fn unless_stalled<T>(
        &self,
        step: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let mut step = pin!(step);
        loop {
            match tokio::time::timeout(STALL_LIMIT, &mut step).await {
                Ok(done) => return done,
                Err(_) if self.waiters.load(SeqCst) == 0 => {}
                Err(_) => {
                    tracing::warn!("dropping a client that has stopped reading: memory is short");
                    return Err(io::ErrorKind::TimedOut.into());
                }
            }
        }
    }

    /// Counts bytes that exist already. New requests wait until the budget holds again.
    pub fn owe(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used_bytes.fetch_add(bytes, SeqCst);
        Charge { budget: self.clone(), bytes }
    }

    fn take_within(self: &Arc<Self>, bytes: usize, limit: usize) -> Option<Charge> {
        let fits = |used: usize| Some(used + bytes).filter(|&after| after <= limit);
        self.used_bytes.fetch_update(SeqCst, SeqCst, fits).ok()?;
        Some(Charge { budget: self.clone(), bytes })
    }
}

impl Charge {
    /// Ties as much of this charge as `bytes` is long to them: it is freed with their last slice.
    pub fn attach(&mut self, bytes: BytesMut) -> Bytes {
        struct Paid(BytesMut, #[expect(dead_code, reason = "it is held to be dropped")] Charge);
        impl AsRef<[u8]> for Paid {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let share = Charge { budget: self.budget.clone(), bytes: self.bytes.min(bytes.len()) };
        self.bytes -= share.bytes;
        Bytes::from_owner(Paid(bytes, share))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used_bytes.fetch_sub(self.bytes, SeqCst);
        if self.budget.waiters.load(SeqCst) > 0 {
            self.budget.freed.notify_waiters();
        }
    }
}

struct Waiting<'a>(&'a Budget);

impl<'a> Waiting<'a> {
    fn on(budget: &'a Budget) -> Self {
        budget.waiters.fetch_add(1, SeqCst);
        Waiting(budget)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiters.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_request_waits_for_room_and_smaller_ones_pass_it() {
        let budget = Budget::new(100);
        let first = budget.take(60).now_or_never().unwrap();
        let mut large = Box::pin(budget.take(50));
        assert!(large.as_mut().now_or_never().is_none());
        assert!(budget.take(40).now_or_never().is_some());
        assert!(budget.take_spare(1).is_none());
        drop(first);
        let large = large.now_or_never().unwrap();
        assert_eq!(budget.used_bytes(), 50);
        drop(large);
        assert_eq!(budget.used_bytes(), 0);
    }
}
