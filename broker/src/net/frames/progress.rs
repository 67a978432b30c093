//! Gives up on a sender whose frame holds memory and comes too slowly to be worth it.

use std::io;
use std::pin::pin;

use tokio::time::{Instant, timeout_at};

use crate::net::Ending;
use crate::net::budget::{Budget, STALL_LIMIT};
use crate::waiting::at_once;

/// A frame must grow by this fraction of the memory that it holds: within [`STALL_LIMIT`] while
/// others wait for memory, and otherwise within [`PERIODS_MAX`] times that.
const FRACTION: usize = 16;
const PERIODS_MAX: u32 = 6;

pub struct Progress<'a> {
    budget: &'a Budget,
    /// `None` until it first has to wait.
    next_look: Option<Instant>,
    /// What has arrived, and how many looks have passed, since it last did well enough.
    arrived_bytes: usize,
    periods: u32,
}

impl<'a> Progress<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        Progress { budget, next_look: None, arrived_bytes: 0, periods: 0 }
    }

    pub fn advance(&mut self, bytes: usize) {
        self.arrived_bytes += bytes;
    }

    /// Awaits a read in the middle of a frame that holds `held_bytes`.
    pub async fn watch<T>(
        &mut self,
        held_bytes: usize,
        read: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Ending> {
        let mut read = pin!(read);
        if let Some(outcome) = at_once(&mut read).await {
            return outcome.map_err(cut_short);
        }
        loop {
            let next_look = *self.next_look.get_or_insert_with(|| Instant::now() + STALL_LIMIT);
            match timeout_at(next_look, &mut read).await {
                Ok(outcome) => return outcome.map_err(cut_short),
                Err(_) => self.look(held_bytes).map_err(|why| Ending::Refused(why.into()))?,
            }
        }
    }

    /// Awaits something that is not the sender's doing, with the clock stopped.
    pub async fn excuse(&mut self, wait: impl Future<Output = ()>) {
        let left = self.next_look.map(|then| then.saturating_duration_since(Instant::now()));
        wait.await;
        self.next_look = left.map(|left| Instant::now() + left);
    }

    fn look(&mut self, held_bytes: usize) -> Result<(), &'static str> {
        self.next_look = None;
        self.periods += 1;
        if self.arrived_bytes > held_bytes / FRACTION {
            (self.arrived_bytes, self.periods) = (0, 0);
        } else if held_bytes > 0 && self.budget.is_short() {
            return Err("its frame comes too slowly, and memory is short");
        } else if self.periods >= PERIODS_MAX {
            return Err("it stalled in the middle of a frame");
        }
        Ok(())
    }
}

fn cut_short(cause: io::Error) -> Ending {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Ending::Refused("it ended in the middle of a frame".into()),
        _ => Ending::Disconnected(cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_keeps_a_small_frame_going_and_not_a_large_one() {
        let budget = Budget::new(1 << 30);
        let looks_survived = |held_bytes| {
            let mut progress = Progress::new(&budget);
            let survives = |_: &u32| {
                progress.advance(5);
                progress.look(held_bytes).is_ok()
            };
            (0..100).take_while(survives).count()
        };
        assert_eq!(looks_survived(400), 100);
        assert_eq!(looks_survived(1 << 20), 5);
    }
}
