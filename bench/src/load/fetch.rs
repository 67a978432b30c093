//! Reads one partition from its start, walking the replies by batch header.
//!
//! Invariant: a pass receives every batch once, with the offset, length and CRC that it was
//! produced with. All batches are one size, so a request can go out before the last reply is in,
//! and can ask for whole batches, so that Kafka sends no partial one that would go uncounted.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use larch_protocol::ErrorCode;
use larch_protocol::batch::{Header, STAMP_BYTES};
use larch_protocol::wire::FetchRequest;
use larch_protocol::wire::fetch_response::PartitionData;
use larch_tests::raw::{self, request};

use super::{Link, Load, Tally, only};

const VERSION: i16 = 12;
const IN_FLIGHT: usize = 2;

/// Batches by their number in the partition.
type Span = Range<u64>;

/// Reads a partition that ends at `end`, until the load's time is up.
pub fn run(load: &Load, link: &mut Link, topic: &str, partition: i32, end: i64) -> Result<Tally> {
    let began = Instant::now();
    let again = pass(load, end).cycle().take_while(|_| load.rereads);
    let spans = pass(load, end).chain(again).enumerate();
    let spans = spans.take_while(|&(number, _)| number == 0 || began.elapsed() < load.time);
    let mut unsent = spans.map(|(_, span)| span).fuse();
    let mut cut_short: VecDeque<Span> = VecDeque::new();
    let mut asked = VecDeque::new();
    let mut tally = Tally::default();
    loop {
        while link.in_flight() < IN_FLIGHT
            && let Some(span) = cut_short.pop_front().or_else(|| unsent.next())
        {
            let mut request =
                request::fetch(topic, [(partition, load.batch.offset_of(span.start))]);
            request.topics[0].partitions[0].partition_max_bytes =
                ((span.end - span.start) as usize * load.batch.bytes.len()) as i32;
            link.send(&mut raw::encode(0, &request, VERSION), Instant::now())?;
            asked.push_back(span);
        }
        let Some(span) = asked.pop_front() else { return Ok(tally) };
        let (reply, latency) = link.receive::<FetchRequest>(VERSION)?;
        let received = check(load, only(&only(&reply.responses)?.partitions)?, &span, end)?;
        // A reply may stop early, as at the end of a segment.
        if span.start + received < span.end {
            cut_short.push_back(span.start + received..span.end);
        }
        tally.bytes += received * load.batch.bytes.len() as u64;
        tally.latencies.push(latency);
    }
}

/// The requests that read the partition once.
fn pass(load: &Load, end: i64) -> impl Iterator<Item = Span> + Clone {
    let (end, step) = (load.batch.count_below(end), load.batches_per_fetch);
    (0..end).step_by(step as usize).map(move |start| start..end.min(start + step))
}

/// Gives how many batches from the start of `span` the reply holds.
fn check(load: &Load, reply: &PartitionData, span: &Span, acknowledged: i64) -> Result<u64> {
    let (error, first) = (ErrorCode(reply.error_code), load.batch.offset_of(span.start));
    ensure!(!error.is_error(), "the fetch at offset {first} failed: {error}");
    let end = reply.high_watermark;
    ensure!(end == acknowledged, "the log ends at {end}, but {acknowledged} were acknowledged");

    let batches = reply.records.as_deref().unwrap_or_default().chunks_exact(load.batch.bytes.len());
    let (received, asked) = (batches.len() as u64, span.end - span.start);
    ensure!(
        (1..=asked).contains(&received),
        "the fetch at offset {first} gave {received} batches, and {asked} were asked for"
    );
    for (number, batch) in span.clone().zip(batches) {
        let header = Header::parse(batch)?;
        let (offset, due) = (header.base_offset.to_wire(), load.batch.offset_of(number));
        ensure!(offset == due, "offset {offset} arrived in place of {due}");
        let Header { base_offset, leader_epoch, .. } = header;
        let same = header == Header { base_offset, leader_epoch, ..load.batch.header }
            && (!load.compare_records || batch[STAMP_BYTES..] == load.batch.bytes[STAMP_BYTES..]);
        ensure!(same, "the batch at offset {due} differs from the one that was produced");
    }
    Ok(received)
}

#[cfg(test)]
mod tests {
    use larch_protocol::{Offset, message};

    use super::*;
    use crate::load::Batch;

    /// Twenty batches of 64 records.
    const END: i64 = 1280;

    fn load() -> Load {
        Load::filling(&Batch::random(64, 1024), 0)
    }

    fn stored(load: &Load, numbers: &[u64]) -> Vec<u8> {
        let batch = |number: &u64| {
            let header = Header { base_offset: Offset(64 * number), ..load.batch.header };
            [&header.stamp(), &load.batch.bytes[STAMP_BYTES..]].concat()
        };
        numbers.iter().flat_map(batch).collect()
    }

    fn reply(records: Vec<u8>) -> PartitionData {
        message!(PartitionData { high_watermark: END, records: Some(records.into()) })
    }

    #[track_caller]
    fn refused(load: &Load, reply: PartitionData, phrase: &str) {
        let cause = check(load, &reply, &(2..4), END).unwrap_err().to_string();
        assert!(cause.contains(phrase), "{cause}");
    }

    #[test]
    fn a_pass_asks_for_every_batch_once() {
        assert_eq!(pass(&load(), END).collect::<Vec<_>>(), [0..16, 16..20]);
    }

    #[test]
    fn only_whole_batches_count() {
        let load = load();
        let mut records = stored(&load, &[2, 3]);
        assert_eq!(check(&load, &reply(records.clone()), &(2..4), END).unwrap(), 2);
        records.pop();
        assert_eq!(check(&load, &reply(records), &(2..4), END).unwrap(), 1);
    }

    #[test]
    fn missing_repeated_and_surplus_batches_fail_the_run() {
        let load = load();
        refused(&load, reply(stored(&load, &[])), "gave 0 batches");
        refused(&load, reply(stored(&load, &[3])), "192 arrived in place of 128");
        refused(&load, reply(stored(&load, &[2, 2])), "128 arrived in place of 192");
        refused(&load, reply(stored(&load, &[2, 3, 4])), "gave 3 batches");
    }

    #[test]
    fn an_error_or_a_short_log_fails_the_run() {
        let load = load();
        let mut short = reply(stored(&load, &[2, 3]));
        short.high_watermark = 1216;
        refused(&load, short, "ends at 1216");
        refused(&load, message!(PartitionData { error_code: 1 }), "OFFSET_OUT_OF_RANGE");
    }

    #[test]
    fn another_batch_fails_the_run_and_a_changed_record_fails_the_rehearsal() {
        let (load, other) = (load(), load());
        refused(&load, reply(stored(&other, &[2])), "differs");
        let mut records = stored(&load, &[2]);
        let rehearsal = Load { compare_records: true, ..load };
        assert_eq!(check(&rehearsal, &reply(records.clone()), &(2..4), END).unwrap(), 1);
        records[1000] ^= 1;
        refused(&rehearsal, reply(records), "differs");
    }
}
