//! Records whose values name their offsets, so that any reader can check what it gets.

use std::ops::Range;

use bytes::Bytes;
use larch_protocol::wire::{DeleteTopicsRequest, FetchRequest, ProduceRequest};
use larch_protocol::{ErrorCode, message};
pub use larch_tests::raw::numbered::{BATCH, value};
use larch_tests::raw::{Connection, batch, records_in, request};
use larch_tests::{Broker, Larch, Transport, wait_for, wait_until};
use nix::sys::socket::{setsockopt, sockopt};

/// How many records a filled topic holds.
pub const RECORDS: i64 = 20_000;
/// The segment size at which a filled topic has five segments, of 4,000 records each.
pub const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "2097152");

pub fn batch_for(offsets: Range<i64>) -> Bytes {
    batch(offsets.map(value))
}

/// Appends `offsets` to a topic that ends where they begin.
#[track_caller]
pub fn append(larch: &Larch, topic: &str, offsets: Range<i64>) {
    append_in_batches(larch, topic, offsets, BATCH);
}

#[track_caller]
pub fn append_in_batches(larch: &Larch, topic: &str, offsets: Range<i64>, records: i64) {
    let (mut connection, firsts) = (larch.connect(), offsets.clone().step_by(records as usize));
    for first in firsts.clone() {
        send_batch(&mut connection, topic, batch_for(first..offsets.end.min(first + records)));
    }
    for first in firsts {
        assert_eq!(acknowledgement(&mut connection), Ok(first));
    }
}

/// Appends one batch, trying again for as long as a producer would.
#[track_caller]
pub fn append_when_possible(larch: &Larch, topic: &str, offsets: Range<i64>) {
    let (mut connection, batch) = (larch.connect(), batch_for(offsets.clone()));
    let first = wait_for("a write to be taken", || {
        let outcome = connection.produce(topic, 0, batch.clone());
        outcome.inspect_err(|code| assert!(code.is_retriable(), "{code:?}")).ok()
    });
    assert_eq!(first, offsets.start);
}

/// Sends a Produce, whose reply [`acknowledgement`] reads.
pub fn send_batch(connection: &mut Connection, topic: &str, batch: Bytes) {
    connection.send(&request::produce(topic, [(0, batch)]), 11);
}

#[track_caller]
pub fn acknowledgement(connection: &mut Connection) -> Result<i64, ErrorCode> {
    let reply = connection.receive::<ProduceRequest>();
    let reply = &reply.responses[0].partition_responses[0];
    if reply.error_code == 0 { Ok(reply.base_offset) } else { Err(ErrorCode(reply.error_code)) }
}

/// Why a fetch gave no records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// The broker closed the connection.
    CutShort,
    Code(ErrorCode),
}

/// A fetch that has been sent, by a client that is not reading yet.
pub struct Fetching(pub Connection);

impl Fetching {
    pub fn start(larch: &Larch, transport: Transport, topic: &str, offset: i64) -> Fetching {
        let mut connection = larch.connect_over(transport);
        // Fixed and small, so that a reply of megabytes waits for its reader.
        setsockopt(connection.socket(), sockopt::RcvBuf, &(256 << 10)).unwrap();
        connection.send(&request::fetch(topic, [(0, offset)]), 12);
        Fetching(connection)
    }

    /// Waits until records are arriving: more bytes than a handshake and a reply's head.
    pub fn wait_begun(&self) {
        let mut bytes = [0; 16 << 10];
        wait_until("records to arrive", || {
            self.0.socket().peek(&mut bytes).unwrap() == bytes.len()
        });
    }

    /// Reads the reply, checks every record in it, and returns their offsets.
    #[track_caller]
    pub fn finish(mut self) -> Result<Range<i64>, Refused> {
        let reply = self.0.try_receive::<FetchRequest>().map_err(|cause| {
            assert_ne!(cause.kind(), std::io::ErrorKind::WouldBlock, "the fetch never ended");
            Refused::CutShort
        })?;
        let reply = &reply.responses[0].partitions[0];
        if reply.error_code != 0 {
            return Err(Refused::Code(ErrorCode(reply.error_code)));
        }
        let records = records_in(reply.records.as_ref().unwrap());
        let first = records.first().expect("there is a record to fetch").0;
        for (expected, (offset, record)) in (first..).zip(&records) {
            assert_eq!(*offset, expected);
            assert!(record.value.as_deref() == Some(value(expected).as_bytes()), "at {offset}");
        }
        Ok(first..first + records.len() as i64)
    }
}

/// One fetch of up to 8 MiB, on a connection of its own.
#[track_caller]
pub fn fetch(
    larch: &Larch,
    transport: Transport,
    topic: &str,
    offset: i64,
) -> Result<Range<i64>, Refused> {
    Fetching::start(larch, transport, topic, offset).finish()
}

/// Reads a topic from start to end as a consumer would, trying again after a retriable failure.
/// Returns the offsets that got CORRUPT_MESSAGE; all others were served, each with its value.
#[track_caller]
pub fn holes(
    larch: &Larch,
    transport: Transport,
    topic: &str,
    offsets: Range<i64>,
) -> Vec<Range<i64>> {
    let mut connection = larch.connect();
    connection.wait_served(topic, 0..1);
    assert_eq!(connection.offsets(topic, 0), offsets);
    let (mut next, mut holes) = (offsets.start, Vec::<Range<i64>>::new());
    while next < offsets.end {
        let outcome =
            wait_for("a fetch to be answered", || match fetch(larch, transport, topic, next) {
                Ok(served) => Some(Some(served)),
                Err(Refused::Code(ErrorCode::CORRUPT_MESSAGE)) => Some(None),
                Err(Refused::Code(code)) if !code.is_retriable() => panic!("{code:?} at {next}"),
                Err(_) => None,
            });
        if let Some(served) = outcome {
            assert!(served.contains(&next), "{served:?} came for {next}");
            next = served.end;
            continue;
        }
        let corrupt = |&offset: &i64| {
            connection.fetch(topic, 0, offset).error_code == ErrorCode::CORRUPT_MESSAGE.0
        };
        let end = next + 1 + (next + 1..offsets.end).take_while(corrupt).count() as i64;
        holes.push(next..end);
        next = end;
    }
    holes
}

/// Asserts that a topic holds exactly `offsets`, and serves them all.
#[track_caller]
pub fn assert_serves(larch: &Larch, topic: &str, offsets: Range<i64>) {
    assert_eq!(holes(larch, Transport::Plain, topic, offsets), []);
}

pub fn deletion_of(topic: &str) -> DeleteTopicsRequest {
    message!(DeleteTopicsRequest {
        topic_names: vec![topic.into()],
        timeout_ms: request::TIMEOUT_MS
    })
}

#[track_caller]
pub fn delete_topic(larch: &Larch, topic: &str) {
    let reply = larch.connect().call(&deletion_of(topic), 5);
    assert_eq!(reply.responses[0].error_code, 0, "{reply:?}");
}
