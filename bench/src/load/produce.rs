//! Appends to several partitions from one thread, by sending prebuilt requests again and again.
//!
//! Invariant: each batch is acknowledged at the offset where the one before it ended. At a fixed
//! rate, the times at which requests are due do not depend on the replies, so a stall counts against
//! every request that it holds up.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use larch_protocol::ErrorCode;
use larch_protocol::wire::ProduceRequest;
use larch_protocol::wire::produce_response::PartitionProduceResponse;
use larch_tests::PATIENCE;
use larch_tests::raw::{self, request};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::{Link, Load, Tally, only};

const VERSION: i16 = 11;
/// The default of Java's producer.
const IN_FLIGHT: usize = 5;

/// One partition, with its connection.
pub struct Lane<'a> {
    partition: i32,
    end: &'a mut i64,
    link: &'a mut Link,
    frame: Vec<u8>,
    sent: u64,
}

/// Drives some of a topic's `partitions` until nothing is due or unanswered.
pub fn run(load: &Load, lanes: &mut [Lane], partitions: usize, began: Instant) -> Result<Tally> {
    let mut tally = Tally::default();
    loop {
        let mut next = None;
        for lane in &mut *lanes {
            next = lane.send_due(load, partitions, began)?.into_iter().chain(next).min();
        }
        if next.is_none() && lanes.iter().all(|lane| lane.link.in_flight() == 0) {
            return Ok(tally);
        }
        let wait = next.map_or(PATIENCE, |due| due.saturating_duration_since(Instant::now()));
        let watched = lanes.iter().map(|lane| PollFd::new(lane.link.as_fd(), PollFlags::POLLIN));
        let mut watched = Vec::from_iter(watched);
        let count = ppoll(&mut watched, Some(wait.into()), None)?;
        ensure!(count > 0 || next.is_some(), "no reply to Produce in {PATIENCE:?}");
        let ready = Vec::from_iter(watched.iter().map(|fd| fd.any() != Some(false)));
        for (lane, _) in lanes.iter_mut().zip(ready).filter(|(_, ready)| *ready) {
            lane.receive(load, &mut tally)
                .with_context(|| format!("partition {}", lane.partition))?;
        }
    }
}

impl<'a> Lane<'a> {
    pub fn new(
        load: &Load,
        topic: &str,
        partition: i32,
        end: &'a mut i64,
        link: &'a mut Link,
    ) -> Self {
        let request = request::produce(topic, [(partition, load.batch.bytes())]);
        Lane { partition, end, link, frame: raw::encode(0, &request, VERSION), sent: 0 }
    }

    /// Sends what is due. If the next request waits only for its time, gives that.
    fn send_due(
        &mut self,
        load: &Load,
        partitions: usize,
        began: Instant,
    ) -> Result<Option<Instant>> {
        while self.link.in_flight() < IN_FLIGHT {
            let now = began.elapsed();
            match due(load, self.partition, partitions, self.sent, now) {
                Some(due) if due <= now => self.link.send(&mut self.frame, began + due)?,
                later => return Ok(later.map(|due| began + due)),
            }
            self.sent += 1;
        }
        Ok(None)
    }

    /// Takes the replies that one read gives.
    fn receive(&mut self, load: &Load, tally: &mut Tally) -> Result<()> {
        loop {
            let (reply, latency) = self.link.receive::<ProduceRequest>(VERSION)?;
            check(only(&only(&reply.responses)?.partition_responses)?, *self.end)?;
            *self.end += load.batch.offset_of(1);
            tally.bytes += load.batch.bytes.len() as u64;
            tally.latencies.push(latency);
            if !self.link.has_read_ahead() {
                return Ok(());
            }
        }
    }
}

/// When a partition's request number `sent` is due, if ever. Every partition gets its first.
fn due(
    load: &Load,
    partition: i32,
    partitions: usize,
    sent: u64,
    now: Duration,
) -> Option<Duration> {
    let slot = sent * partitions as u64 + partition as u64;
    let due = load.rate.map_or(now, |rate| Duration::from_secs(slot) / rate);
    (sent == 0 || (sent < load.batches_max && due < load.time)).then_some(due)
}

/// Fails unless a batch was acknowledged at the offset that was due.
pub fn check(reply: &PartitionProduceResponse, due: i64) -> Result<()> {
    let (error, offset) = (ErrorCode(reply.error_code), reply.base_offset);
    ensure!(!error.is_error(), "the batch for offset {due} was refused: {error}");
    ensure!(offset == due, "the batch for offset {due} was acknowledged at {offset}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use larch_protocol::message;

    use super::*;
    use crate::load::Batch;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn at_a_fixed_rate_a_stall_neither_moves_nor_drops_a_request() {
        let load = Load { rate: Some(100), ..Load::lasting(&Batch::random(1, 1), ms(100)) };
        for now in [ms(0), ms(5000)] {
            let times = |partition| [0, 1, 2].map(|sent| due(&load, partition, 4, sent, now));
            assert_eq!(times(1), [Some(ms(10)), Some(ms(50)), Some(ms(90))]);
            assert_eq!(times(2), [Some(ms(20)), Some(ms(60)), None]);
        }
    }

    #[test]
    fn at_full_speed_a_turn_ends_with_its_time_or_its_size() {
        let load = Load { batches_max: 3, ..Load::lasting(&Batch::random(1, 1), ms(100)) };
        assert_eq!(due(&load, 0, 4, 2, ms(99)), Some(ms(99)));
        assert_eq!(due(&load, 0, 4, 2, ms(100)), None);
        assert_eq!(due(&load, 0, 4, 3, ms(1)), None);
    }

    #[test]
    fn only_an_acknowledgement_at_the_next_offset_counts() {
        let verdict = |error_code, base_offset| {
            let reply = message!(PartitionProduceResponse { error_code, base_offset });
            check(&reply, 64).map_err(|cause| cause.to_string())
        };
        assert_eq!(verdict(0, 64), Ok(()));
        assert!(verdict(0, 0).unwrap_err().contains("acknowledged at 0"));
        assert!(verdict(56, 64).unwrap_err().contains("KAFKA_STORAGE_ERROR"));
    }
}
