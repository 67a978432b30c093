//! What a control batch says about transactions.

use super::header::CONTROL;
use super::{Batch, BatchBuilder, Header, Marker, NO_TIMESTAMP, Outcome};
use crate::compression::Codec;
use crate::{LeaderEpoch, Offset, ProducerId};

/// Version 0 of a control type that Kafka does not have. Its clients pass over such a record.
const SETTLEMENT: [u8; 4] = [0, 0, b'L', b'S'];
/// A producer id and an outcome.
const ENDING_BYTES: usize = 9;

/// A batch that ends transactions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    /// One producer's, as its coordinator has decided.
    Marker(Marker),
    /// It stands for the markers that a discarded range held, or may have held.
    Settlement(Vec<(ProducerId, Outcome)>),
}

impl Control {
    /// What the batch at the start of `bytes`, which has this header, says.
    pub fn of(header: &Header, bytes: &[u8]) -> Option<Control> {
        if !header.is_control() {
            return None;
        }
        let batch = Batch::parse(bytes).ok()?;
        if header.producer.is_some() {
            return Marker::of(&batch).map(Control::Marker);
        }
        let body = batch.body(header.batch_bytes).ok()?;
        let record = header.records(&body).next()?.ok()?;
        let value = record.value.filter(|_| record.key == Some(&SETTLEMENT))?;
        let ending = |&[id @ .., outcome]: &[u8; ENDING_BYTES]| {
            let committed = outcome == Outcome::Commit as u8;
            let outcome = if committed { Outcome::Commit } else { Outcome::Abort };
            (ProducerId(u64::from_be_bytes(id)), outcome)
        };
        Some(Control::Settlement(value.as_chunks().0.iter().map(ending).collect()))
    }

    /// Whose transactions it ends, and how.
    pub fn endings(&self) -> impl Iterator<Item = (ProducerId, Outcome)> {
        let (one, many) = match self {
            Control::Marker(marker) => (Some((marker.producer, marker.outcome)), &[][..]),
            Control::Settlement(endings) => (None, &endings[..]),
        };
        one.into_iter().chain(many.iter().copied())
    }

    /// The batch of a settlement, stamped for its place.
    pub fn settlement(
        endings: &[(ProducerId, Outcome)],
        base_offset: Offset,
        leader_epoch: Option<LeaderEpoch>,
    ) -> (Header, Vec<u8>) {
        let ending = |&(id, outcome): &(ProducerId, Outcome)| {
            id.0.to_be_bytes().into_iter().chain([outcome as u8])
        };
        let (mut builder, value) =
            (BatchBuilder::new(), Vec::from_iter(endings.iter().flat_map(ending)));
        builder.push(NO_TIMESTAMP, Some(&SETTLEMENT), Some(&value), &[]);
        let (header, bytes) = builder.seal(CONTROL, Codec::None, None);
        let (mut header, mut bytes) =
            (Header { base_offset, leader_epoch, ..header }, bytes.to_vec());
        header.seal(&mut bytes);
        (header, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_settlement_reads_back_and_is_no_marker() {
        let endings = vec![(ProducerId(7), Outcome::Abort), (ProducerId(1 << 40), Outcome::Commit)];
        let (header, bytes) = Control::settlement(&endings, Offset(9), Some(LeaderEpoch(2)));
        let batch = Batch::parse(&bytes).unwrap();
        assert_eq!((batch.header, batch.verify_crc(), Marker::of(&batch)), (header, Ok(()), None));
        assert_eq!(Control::of(&header, &bytes), Some(Control::Settlement(endings)));
    }
}
