//! The control batch that ends a producer's transaction in one partition.

use serde::{Deserialize, Serialize};

use super::header::{CONTROL, TRANSACTIONAL};
use super::{Admitted, Batch, BatchBuilder, ProducerStamp};
use crate::compression::Codec;
use crate::{ProducerEpoch, ProducerId, TxnSerial};

const VERSION: [u8; 2] = [0, 0];

/// How a transaction ended. The numbers are Kafka's control record types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Outcome {
    Abort = 0,
    Commit = 1,
}

/// What a marker says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    /// Whose transaction it ends.
    pub producer: ProducerId,
    /// The producer's epoch from here on. It fences batches of an older one.
    pub epoch: ProducerEpoch,
    /// Whether the transaction's records count.
    pub outcome: Outcome,
    /// It stands where Kafka keeps its coordinator's epoch, which no consumer reads. Unlike that,
    /// it tells a late copy of a marker from the marker of the producer's next transaction.
    pub serial: TxnSerial,
}

impl Marker {
    /// The marker in a batch. `None` for any other batch, and for one that compaction has emptied.
    pub fn of(batch: &Batch) -> Option<Marker> {
        let stamp = batch.header.producer.filter(|_| batch.header.is_control())?;
        let body = batch.body(batch.header.batch_bytes).ok()?;
        let record = batch.header.records(&body).next()?.ok()?;
        let outcome = match record.key?.get(2..4)? {
            [0, 0] => Outcome::Abort,
            [0, 1] => Outcome::Commit,
            _ => return None,
        };
        let serial = i32::from_be_bytes(*record.value?.get(2..)?.first_chunk()?);
        let serial = TxnSerial::from_wire(serial).unwrap_or_default();
        Some(Marker { producer: stamp.id, epoch: stamp.epoch, outcome, serial })
    }

    /// Its batch, ready to be appended.
    pub fn batch(&self, now_ms: i64) -> Admitted {
        let key = [VERSION, (self.outcome as u16).to_be_bytes()].concat();
        let value = [&VERSION[..], &self.serial.to_wire().to_be_bytes()].concat();
        let mut builder = BatchBuilder::new();
        builder.push(now_ms, Some(&key), Some(&value), &[]);
        let stamp = ProducerStamp { id: self.producer, epoch: self.epoch, base_sequence: -1 };
        let (header, bytes) = builder.seal(TRANSACTIONAL | CONTROL, Codec::None, Some(stamp));
        Admitted::new(header, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_has_kafkas_key_and_value_and_reads_back() {
        let (producer, epoch, serial) = (ProducerId(7), ProducerEpoch(3), TxnSerial(258));
        for (outcome, kind) in [(Outcome::Abort, 0), (Outcome::Commit, 1)] {
            let marker = Marker { producer, epoch, outcome, serial };
            let admitted = marker.batch(5);
            let batch = Batch::parse(admitted.bytes()).unwrap();
            assert_eq!((batch.verify_crc(), batch.header.attributes), (Ok(()), 0x30));
            let body = batch.body(100).unwrap();
            let record = batch.header.records(&body).next().unwrap().unwrap();
            assert_eq!(record.key, Some(&[0, 0, 0, kind][..]));
            assert_eq!(record.value, Some(&[0, 0, 0, 0, 1, 2][..]));
            assert_eq!(Marker::of(&batch), Some(marker));
        }
    }
}
