//! Each way in which `admit` refuses a batch, and each way in which it changes one.

use bytes::Bytes;
use larch_protocol::ErrorCode;
use larch_protocol::batch::{
    Batch, BatchBuilder, BatchError, HEADER_BYTES, NO_TIMESTAMP, Rules, admit,
};
use larch_protocol::compression::{Codec, DecompressError};

use crate::reseal;

const NOW: i64 = 1000;

/// A record for each timestamp, with a value of 40 bytes and a header called `h`.
fn sample(timestamps: &[i64], codec: Codec) -> Bytes {
    let mut builder = BatchBuilder::new();
    for &timestamp in timestamps {
        builder.push(timestamp, None, Some(&[b'v'; 40]), &[(b"h", None)]);
    }
    builder.build(codec, None)
}

fn good() -> Bytes {
    sample(&[NOW, NOW], Codec::None)
}

/// A good batch with these bytes at this position.
fn overwritten(at: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = good().to_vec();
    bytes[at..][..new.len()].copy_from_slice(new);
    bytes
}

fn refusal(bytes: impl Into<Bytes>, rules: Rules) -> BatchError {
    admit(bytes.into(), &rules, NOW).unwrap_err()
}

fn times_in(bytes: &[u8]) -> Vec<i64> {
    let batch = Batch::parse(bytes).unwrap();
    batch.verify_crc().unwrap();
    let body = batch.body(usize::MAX).unwrap();
    batch.header.records(&body).map(|record| record.unwrap().timestamp).collect()
}

#[test]
fn a_good_batch_is_admitted_without_a_copy() {
    for codec in Codec::ALL {
        let sent = sample(&[NOW], codec);
        let admitted =
            admit(sent.clone(), &Rules { codec: Some(codec), ..Rules::ANY }, NOW).unwrap();
        assert_eq!(admitted.bytes().as_ptr(), sent.as_ptr());
    }
}

#[test]
fn a_batch_cut_anywhere_is_truncated() {
    for length in 0..good().len() {
        assert_eq!(refusal(good().slice(..length), Rules::ANY), BatchError::Truncated);
    }
}

#[test]
fn any_flipped_bit_under_the_crc_is_refused() {
    for bit in 17 * 8..good().len() * 8 {
        let flipped = overwritten(bit / 8, &[good()[bit / 8] ^ 1 << (bit % 8)]);
        // A sign bit in the header is noticed before the CRC is.
        let error = refusal(flipped, Rules::ANY);
        let in_header = bit < HEADER_BYTES * 8 && matches!(error, BatchError::Invalid(_));
        assert!(in_header || error.code() == ErrorCode::CORRUPT_MESSAGE, "bit {bit}: {error}");
    }
}

#[test]
fn an_impossible_length_another_format_and_an_unknown_codec_are_named() {
    for length in [-1, 0, 48] {
        let bytes = overwritten(8, &i32::to_be_bytes(length));
        assert_eq!(refusal(bytes, Rules::ANY), BatchError::Length(length));
    }
    for magic in [0, 1, 3] {
        assert_eq!(refusal(overwritten(16, &[magic]), Rules::ANY), BatchError::Magic(magic as i8));
    }
    assert_eq!(refusal(reseal(overwritten(22, &[5])), Rules::ANY), BatchError::UnknownCodec(5));
}

#[test]
fn each_broken_rule_has_its_own_reason() {
    let edited = |at, new: &[u8]| reseal(overwritten(at, new));
    let claiming = |count: i32| {
        let mut bytes = overwritten(57, &count.to_be_bytes());
        bytes[23..27].copy_from_slice(&(count - 1).to_be_bytes());
        reseal(bytes)
    };
    let last = good().len() - 1;
    for (bytes, reason) in [
        ([good(), good()].concat().into(), "exactly one batch"),
        (edited(0, &[0xff; 8]), "negative base offset"),
        (edited(7, &[1]), "starts at offset 0"),
        (edited(22, &[1 << 3]), "log append time"),
        (edited(22, &[1 << 5]), "control batch"),
        (edited(23, &[0xff; 4]), "negative last offset delta"),
        (edited(26, &[2]), "count does not match"),
        (edited(43, &[0; 8]), "without an epoch"),
        (edited(43, &[0; 10]), "needs a sequence number"),
        (edited(57, &[0xff; 4]), "negative record count"),
        (BatchBuilder::new().build(Codec::None, None), "count does not match"),
        (claiming(1), "more records"),
        (claiming(3), "fewer records"),
        (edited(HEADER_BYTES, &[2]), "malformed"),
        (edited(HEADER_BYTES + 3, &[2]), "do not count up"),
        (edited(last - 1, &[0xff]), "not UTF-8"),
        (edited(last, &[2]), "malformed"),
    ] {
        let error = refusal(bytes, Rules::ANY);
        assert!(error.to_string().contains(reason), "expected {reason:?}, got {error}");
        assert_eq!(error.code(), ErrorCode::INVALID_RECORD);
    }
}

#[test]
fn compressed_records_that_are_garbled_or_cut_short_are_invalid() {
    for &codec in &Codec::ALL[1..] {
        let whole = sample(&[NOW; 5], codec);
        let cut = whole[..(HEADER_BYTES + whole.len()) / 2].to_vec();
        for bytes in [overwritten(22, &[codec as u8]), cut] {
            assert_eq!(
                refusal(reseal(bytes), Rules::ANY).code(),
                ErrorCode::INVALID_RECORD,
                "{codec}"
            );
        }
    }
}

#[test]
fn size_limits_hold_to_the_byte_as_sent_decompressed_and_recompressed() {
    let bytes = sample(&[NOW; 20], Codec::None).len();
    let (limit_bytes, packed) = (bytes - 1, sample(&[NOW; 20], Codec::Gzip));
    let stored_plain =
        |batch_bytes_max| Rules { batch_bytes_max, codec: Some(Codec::None), ..Rules::ANY };
    for sent in [sample(&[NOW; 20], Codec::None), packed.clone()] {
        admit(sent.clone(), &stored_plain(bytes), NOW).unwrap();
        let error = refusal(sent, stored_plain(limit_bytes));
        assert_eq!(error, BatchError::TooLarge { bytes, limit_bytes });
        assert_eq!(error.code(), ErrorCode::MESSAGE_TOO_LARGE);
    }

    let unpacking = |decompressed_bytes_max| Rules { decompressed_bytes_max, ..Rules::ANY };
    admit(packed.clone(), &unpacking(bytes - HEADER_BYTES), NOW).unwrap();
    let limit_bytes = limit_bytes - HEADER_BYTES;
    let error = refusal(packed, unpacking(limit_bytes));
    assert_eq!(error, DecompressError::TooLarge { limit_bytes }.into());
    assert_eq!(error.code(), ErrorCode::MESSAGE_TOO_LARGE);
}

#[test]
fn timestamp_bounds_hold_to_the_millisecond() {
    let rules = Rules { before_max_ms: 10, after_max_ms: 20, ..Rules::ANY };
    admit(sample(&[990, 1020, NO_TIMESTAMP], Codec::None), &rules, NOW).unwrap();
    for timestamp in [989, 1021, i64::MIN, i64::MAX] {
        let error = refusal(sample(&[NOW, timestamp], Codec::None), rules);
        assert_eq!(
            error,
            BatchError::Timestamp { index: 1, timestamp, earliest: 990, latest: 1020 }
        );
        assert_eq!(error.code(), ErrorCode::INVALID_TIMESTAMP);
    }
}

#[test]
fn a_wrong_max_timestamp_is_corrected() {
    for claimed in [NO_TIMESTAMP, i64::MAX] {
        let admitted =
            admit(reseal(overwritten(35, &claimed.to_be_bytes())), &Rules::ANY, NOW).unwrap();
        assert_eq!((admitted.header().max_timestamp, admitted.bytes()), (NOW, &good()));
    }
}

#[test]
fn log_append_time_and_the_topics_codec_are_applied() {
    for (sent, stored) in Codec::ALL.into_iter().flat_map(|sent| Codec::ALL.map(|to| (sent, to))) {
        for (log_append_time, expected) in [(false, [5, 7]), (true, [NOW, NOW])] {
            let rules = Rules { codec: Some(stored), log_append_time, ..Rules::ANY };
            let admitted = admit(sample(&[5, 7], sent), &rules, NOW).unwrap();
            assert_eq!(admitted.header(), &Batch::parse(admitted.bytes()).unwrap().header);
            assert_eq!(admitted.header().codec(), Ok(stored));
            assert_eq!(times_in(admitted.bytes()), expected);
        }
    }
}
