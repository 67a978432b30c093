//! A byte that chooses a topic's rules, then a batch.

use bytes::Bytes;
use larch_protocol::batch::{
    self, Batch, BatchBuilder, CHECKED_FROM, HEADER_BYTES, ProducerStamp, Rules, STAMP_BYTES,
    Thinned, admit,
};
use larch_protocol::compression::Codec;
use larch_protocol::{ProducerEpoch, ProducerId};

use crate::tagged;

const BODY_BYTES_MAX: usize = 64 << 10;
const LENGTH_AT: usize = 8;
const LENGTH_END: usize = 12;

/// The choices above the three bits that give the topic's codec.
const UNSEALED: u8 = 1 << 3;
const APPEND_TIME: u8 = 1 << 4;
const STRICT: u8 = 1 << 5;
const PRODUCERS_CODEC: u8 = 7;

/// Two records, with keys and headers.
pub fn sample(codec: Codec, sequence: Option<i32>) -> Bytes {
    let mut builder = BatchBuilder::new();
    builder.push(5, Some(b"key"), None, &[(b"name", Some(b"value")), (b"null", None)]);
    builder.push(9, Some(b"other"), Some(&[b'v'; 30]), &[]);
    let (id, epoch) = (ProducerId(1), ProducerEpoch(0));
    builder.build(codec, sequence.map(|base_sequence| ProducerStamp { id, epoch, base_sequence }))
}

pub fn seeds() -> Vec<Vec<u8>> {
    // Without its magic, its versions and the length of its one block, it is raw Snappy.
    let framed = sample(Codec::Snappy, None);
    let raw = [&framed[..HEADER_BYTES], &framed[HEADER_BYTES + 20..]].concat();
    let mut seeds = vec![tagged(&[PRODUCERS_CODEC], raw)];
    for codec in Codec::ALL {
        seeds.push(tagged(&[PRODUCERS_CODEC], sample(codec, None)));
        seeds.push(tagged(&[codec as u8 | STRICT], sample(Codec::None, Some(0))));
        seeds.push(tagged(&[APPEND_TIME | UNSEALED], sample(codec, Some(7))));
    }
    seeds
}

pub fn run(input: &[u8]) -> Option<()> {
    let (&choice, bytes) = input.split_first()?;
    let mut bytes = bytes.to_vec();
    if choice & UNSEALED == 0 && bytes.len() >= HEADER_BYTES {
        let length = (bytes.len() - LENGTH_END) as u32;
        bytes[LENGTH_AT..LENGTH_END].copy_from_slice(&length.to_be_bytes());
        seal(&mut bytes);
    }
    batch::batches(&bytes).flatten().for_each(thin);

    let mut rules = Rules {
        decompressed_bytes_max: BODY_BYTES_MAX,
        codec: Codec::from_id(choice & PRODUCERS_CODEC),
        log_append_time: choice & APPEND_TIME != 0,
        ..Rules::ANY
    };
    if choice & STRICT != 0 {
        rules =
            Rules { batch_bytes_max: 300, before_max_ms: 9, after_max_ms: 9, keyed: true, ..rules };
    }
    let admitted = admit(bytes.into(), &rules, 10).ok()?;
    let stored = Batch::parse(admitted.bytes()).unwrap();
    assert_eq!((&stored.header, stored.bytes()), (admitted.header(), &admitted.bytes()[..]));
    assert!(stored.bytes().len() <= rules.batch_bytes_max);
    assert!(offsets(stored).into_iter().eq(0..stored.header.end_offset().0));
    Some(())
}

/// Gives the right CRC to each of the batches that lie end to end.
pub fn seal(mut bytes: &mut [u8]) {
    while let Ok(length) = Batch::parse(bytes).map(|batch| batch.bytes().len()) {
        let crc = crc32c::crc32c(&bytes[CHECKED_FROM..length]);
        bytes[STAMP_BYTES + 1..CHECKED_FROM].copy_from_slice(&crc.to_be_bytes());
        bytes = &mut bytes[length..];
    }
}

/// What compaction leaves of a batch reads back as the records that it kept.
fn thin(batch: Batch<'_>) {
    let mut kept = Vec::new();
    let thinned = batch.thin(BODY_BYTES_MAX, |record| {
        kept.extend(record.value.map(|_| record.offset.0));
        record.value.is_some()
    });
    if let Ok(Thinned::Part(_, bytes)) = thinned {
        assert_eq!(offsets(Batch::parse(&bytes).unwrap()), kept);
    }
}

fn offsets(sound: Batch<'_>) -> Vec<u64> {
    sound.verify_crc().unwrap();
    let body = sound.body(BODY_BYTES_MAX).unwrap();
    sound.header.records(&body).map(|record| record.unwrap().offset.0).collect()
}
