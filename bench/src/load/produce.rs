//! Fills one partition by sending the same prebuilt request again and again.
//!
//! Invariant: each batch is acknowledged at the offset where the one before it ended.

use anyhow::{Result, ensure};
use larch_protocol::ErrorCode;
use larch_protocol::wire::ProduceRequest;
use larch_protocol::wire::produce_response::PartitionProduceResponse;
use larch_tests::raw::{self, request};

use super::{Link, Load, Tally, only};

const VERSION: i16 = 11;
/// The default of Java's producer.
const IN_FLIGHT: usize = 5;

pub fn run(load: &Load, link: &mut Link, topic: &str, partition: i32) -> Result<Tally> {
    let request = request::produce(topic, [(partition, load.batch.clone())]);
    let mut frame = raw::encode(0, &request, VERSION);
    let mut tally = Tally::default();
    let mut unsent = load.batches_per_partition;
    for batch in 0..load.batches_per_partition {
        while unsent > 0 && link.in_flight() < IN_FLIGHT {
            link.send(&mut frame)?;
            unsent -= 1;
        }
        let (reply, latency) = link.receive::<ProduceRequest>(VERSION)?;
        check(only(&only(&reply.responses)?.partition_responses)?, load.offset_of(batch))?;
        tally.bytes += load.batch.len() as u64;
        tally.latencies.push(latency);
    }
    Ok(tally)
}

fn check(reply: &PartitionProduceResponse, due: i64) -> Result<()> {
    let (error, offset) = (ErrorCode(reply.error_code), reply.base_offset);
    ensure!(!error.is_error(), "the batch for offset {due} was refused: {error}");
    ensure!(offset == due, "the batch for offset {due} was acknowledged at {offset}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use larch_protocol::message;

    use super::*;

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
