//! The one budget that request and reply bytes come out of.
//!
//! Invariant: waiters cannot block each other. Of its sixteenths, one is kept for small requests,
//! frames that are paid for in part and fetch sessions hold at most three, and no frame costs more
//! than the rest. Only [`Budget::take_more`] waits with more in hand, and it gives up.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use crate::waiting::within;

/// How long a client may hold memory to no purpose while others wait for it.
pub const STALL_LIMIT: Duration = Duration::from_secs(5);
/// How long a client may leave a reply unread in any case.
const UNREAD_LIMIT: Duration = Duration::from_secs(600);
/// A frame up to this cost is paid for at once while memory is plentiful, which saves copying it.
const AT_ONCE_BYTES: usize = 2 << 20;
/// A request up to this cost may use the last sixteenth, so that heartbeats pass in a shortage.
pub const SMALL_BYTES: usize = 64 << 10;
/// How many replies of unknown size may be in the making, and so not yet owed.
const BUILDERS: usize = 4;

#[derive(Debug)]
pub struct Budget {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    /// The part of that which frames hold that are not yet paid for in full.
    partial_bytes: AtomicUsize,
    waiters: AtomicUsize,
    freed: Notify,
    builders: Semaphore,
}

/// Bytes taken from a [`Budget`], until it is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

/// What a frame has paid while it arrives, so that a length costs nothing until bytes back it.
///
/// It pays all at once if that is little and memory is plentiful, or if the share for frames
/// that are paid in part is used up.
pub struct Instalments {
    charge: Charge,
    cost_bytes: usize,
    /// Its share of [`Budget::partial_bytes`].
    partial_bytes: usize,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Arc<Budget> {
        let (used_bytes, partial_bytes, waiters) = Default::default();
        let (freed, builders) = (Notify::new(), Semaphore::new(BUILDERS));
        Arc::new(Budget { limit_bytes, used_bytes, partial_bytes, waiters, freed, builders })
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(SeqCst)
    }

    /// Whether anybody waits for room.
    pub fn is_short(&self) -> bool {
        self.waiters.load(SeqCst) > 0
    }

    /// Opens the account of a frame that will cost `bytes` once it is whole.
    pub fn instalments(self: &Arc<Self>, bytes: usize) -> Instalments {
        let cost_bytes = bytes.min(self.sixteenths(12));
        Instalments { charge: self.owe(0), cost_bytes, partial_bytes: 0 }
    }

    /// Takes more for a request that holds its frame already. Such waiters could block each other,
    /// so it gives up after a while.
    pub async fn take_more(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let bytes = bytes.min(self.sixteenths(12));
        let room = self.wait_until(|| add_within(&self.used_bytes, bytes, self.sixteenths(15)));
        tokio::time::timeout(3 * STALL_LIMIT, room).await.ok()?;
        Some(Charge { budget: self.clone(), bytes })
    }

    /// Takes bytes that may be kept for as long as a connection lasts, if there is room for such.
    pub fn lodge(self: &Arc<Self>, bytes: usize) -> Option<Instalments> {
        let fits = add_within(&self.partial_bytes, bytes, self.sixteenths(2));
        let mut lodged = self.instalments(bytes);
        lodged.partial_bytes = fits.then_some(bytes)?;
        add_within(&self.used_bytes, bytes, self.sixteenths(15)).then(|| {
            lodged.charge.bytes = bytes;
            lodged
        })
    }

    /// Waits for the turn to build a reply that may be far larger than its request.
    pub async fn turn_to_build(&self) -> SemaphorePermit<'_> {
        self.builders.acquire().await.expect("it is never closed")
    }

    /// Waits until no more is owed than the budget holds.
    pub async fn solvent(&self) {
        self.wait_until(|| self.used_bytes() <= self.limit_bytes).await
    }

    /// Takes bytes that only make something faster, while half of the budget is free.
    pub fn take_spare(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let fits = add_within(&self.used_bytes, bytes, self.sixteenths(8));
        fits.then(|| Charge { budget: self.clone(), bytes })
    }

    /// Awaits a step of a send. A client that takes nothing for a while, as others wait for the
    /// memory that its reply holds, is given up.
    pub async fn unless_stalled<T>(
        &self,
        step: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let (mut step, mut waited) = (pin!(step), Duration::ZERO);
        while waited < UNREAD_LIMIT {
            match within(STALL_LIMIT, &mut step).await {
                Ok(done) => return done,
                Err(_) if self.is_short() => {
                    tracing::warn!("dropping a client that has stopped reading: memory is short");
                    break;
                }
                Err(_) => waited += STALL_LIMIT,
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Counts bytes that exist already. New requests wait until the budget holds again.
    pub fn owe(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used_bytes.fetch_add(bytes, SeqCst);
        Charge { budget: self.clone(), bytes }
    }

    fn sixteenths(&self, count: usize) -> usize {
        self.limit_bytes / 16 * count
    }

    /// There is no queue: a small request may pass a large one, so that one client's huge frame
    /// holds up nobody else.
    async fn wait_until(&self, mut attempt: impl FnMut() -> bool) {
        if attempt() {
            return;
        }
        let _waiting = Waiting::on(self);
        loop {
            let freed = self.freed.notified();
            if attempt() {
                return;
            }
            freed.await;
        }
    }

    fn release(&self, count: &AtomicUsize, bytes: usize) {
        if bytes > 0 {
            count.fetch_sub(bytes, SeqCst);
            if self.is_short() {
                self.freed.notify_waiters();
            }
        }
    }
}

fn add_within(count: &AtomicUsize, bytes: usize, limit: usize) -> bool {
    let fits = |before: usize| Some(before + bytes).filter(|&after| after <= limit);
    count.fetch_update(SeqCst, SeqCst, fits).is_ok()
}

impl Instalments {
    pub fn is_complete(&self) -> bool {
        self.charge.bytes == self.cost_bytes
    }

    pub fn paid_bytes(&self) -> usize {
        self.charge.bytes
    }

    /// Pays the whole of a modest cost while half of the budget is free.
    pub fn pay_if_spare(&mut self) {
        if self.cost_bytes <= AT_ONCE_BYTES {
            self.try_complete(self.charge.budget.sixteenths(8));
        }
    }

    /// Waits until `bytes` in all are paid, or else the whole cost.
    pub async fn pay_up_to(&mut self, bytes: usize) {
        if !self.is_complete() && bytes > self.charge.bytes {
            self.charge.budget.clone().wait_until(|| self.try_pay(bytes)).await;
        }
    }

    /// What has been paid.
    pub fn into_charge(mut self) -> Charge {
        self.charge.split(self.charge.bytes)
    }

    fn try_pay(&mut self, bytes: usize) -> bool {
        let (budget, paid) = (&self.charge.budget, self.charge.bytes);
        let limit = budget.sixteenths(if self.cost_bytes <= SMALL_BYTES { 16 } else { 15 });
        let in_part = bytes < self.cost_bytes
            && (self.partial_bytes == bytes
                || add_within(&budget.partial_bytes, bytes - paid, budget.sixteenths(3)));
        if !in_part {
            return self.try_complete(limit);
        }
        self.partial_bytes = bytes;
        let fits = add_within(&budget.used_bytes, bytes - paid, limit);
        if fits {
            self.charge.bytes = bytes;
        }
        fits
    }

    fn try_complete(&mut self, limit: usize) -> bool {
        let budget = &self.charge.budget;
        let fits = add_within(&budget.used_bytes, self.cost_bytes - self.charge.bytes, limit);
        if fits {
            budget.release(&budget.partial_bytes, std::mem::take(&mut self.partial_bytes));
            self.charge.bytes = self.cost_bytes;
        }
        fits
    }
}

impl Drop for Instalments {
    fn drop(&mut self) {
        let budget = &self.charge.budget;
        budget.release(&budget.partial_bytes, self.partial_bytes);
    }
}

impl Charge {
    /// Ties as much of this charge as `bytes` is long to them: it is freed with their last slice.
    pub fn attach(&mut self, bytes: Vec<u8>) -> Bytes {
        struct Paid(Vec<u8>, #[expect(dead_code, reason = "it is held to be dropped")] Charge);
        impl AsRef<[u8]> for Paid {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let share = self.split(bytes.len());
        Bytes::from_owner(Paid(bytes, share))
    }

    fn split(&mut self, bytes_max: usize) -> Charge {
        let bytes = self.bytes.min(bytes_max);
        self.bytes -= bytes;
        Charge { budget: self.budget.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.release(&self.budget.used_bytes, self.bytes);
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

    fn pays(frame: &mut Instalments, bytes: usize) -> bool {
        frame.pay_up_to(bytes).now_or_never().is_some()
    }

    #[test]
    fn a_request_waits_for_room_and_smaller_ones_pass_it() {
        let budget = Budget::new(96);
        let (first, mut large) = (budget.owe(56), budget.instalments(50));
        let mut waiting = Box::pin(large.pay_up_to(50));
        assert!(waiting.as_mut().now_or_never().is_none() && budget.is_short());
        assert!(pays(&mut budget.instalments(40), 40));
        assert!(budget.take_spare(1).is_none());
        drop(first);
        waiting.now_or_never().unwrap();
        let large = large.into_charge();
        assert_eq!(budget.used_bytes(), 50);
        drop(large);
        assert_eq!(budget.used_bytes(), 0);
    }

    #[test]
    fn large_requests_leave_room_for_small_ones() {
        let budget = Budget::new(16 << 20);
        let _held = budget.owe(15 << 20);
        assert!(!pays(&mut budget.instalments(SMALL_BYTES + 1), usize::MAX));
        assert!(pays(&mut budget.instalments(SMALL_BYTES), usize::MAX));
    }

    #[test]
    fn frames_that_arrive_together_all_finish() {
        let budget = Budget::new(100);
        let mut frames: Vec<_> = (0..8).map(|_| (budget.instalments(100), 0)).collect();
        while !frames.is_empty() {
            let mut advanced = false;
            frames.retain_mut(|(frame, arrived)| {
                if pays(frame, *arrived + 5) {
                    (*arrived, advanced) = (*arrived + 5, true);
                }
                *arrived < 100
            });
            assert!(advanced && budget.used_bytes() <= 100, "{budget:?}");
        }
        assert_eq!((budget.used_bytes(), budget.partial_bytes.load(SeqCst)), (0, 0));
    }

    #[test]
    fn no_reply_is_built_while_others_overdraw_the_budget() {
        let budget = Budget::new(100);
        let reply = budget.owe(101);
        let mut next = Box::pin(budget.solvent());
        assert!(next.as_mut().now_or_never().is_none() && budget.is_short());
        drop(reply);
        next.now_or_never().unwrap();
    }
}
