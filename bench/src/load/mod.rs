//! The load generator: a thread and a pipelined connection for each partition.
//!
//! Invariant: it cannot tell the brokers apart, and a byte counts only once the reply that covers
//! it has been checked.

mod fetch;
mod link;
mod produce;

use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use larch_protocol::batch::Header;
use larch_tests::{Broker, Transport, raw};
use serde::Serialize;

use self::link::Link;

pub const PARTITIONS: i32 = 4;
const RECORD_BYTES: usize = 1024;
const FULL_BATCH_RECORDS: usize = 64;

/// What a broker is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    Produce,
    FetchPlaintext,
    FetchTls,
    ProduceReplicated,
}

impl Work {
    /// A turn on a single broker, in order.
    pub const SINGLE: [Work; 3] = [Work::Produce, Work::FetchPlaintext, Work::FetchTls];
    /// A turn on a cluster.
    pub const REPLICATED: [Work; 1] = [Work::ProduceReplicated];

    pub fn name(self) -> &'static str {
        match self {
            Work::Produce => "Produce",
            Work::FetchPlaintext => "Fetch, plaintext",
            Work::FetchTls => "Fetch, TLS",
            Work::ProduceReplicated => "Produce, 3 replicas",
        }
    }
}

/// What the connections got done.
#[derive(Debug, Default)]
pub struct Tally {
    /// Bytes of whole batches, acknowledged or received.
    pub bytes: u64,
    /// For each request, from its first byte out to its reply's last byte in.
    pub latencies: Vec<Duration>,
}

/// The shape and amount of one turn's requests.
#[derive(Clone, Debug)]
pub struct Load {
    /// Every Produce request carries this batch.
    batch: Bytes,
    header: Header,
    batches_per_partition: u64,
    batches_per_fetch: u64,
    /// How often the topic is read. A fetch is quick, and one pass too short to time well.
    plaintext_passes: u32,
    tls_passes: u32,
    /// Whether fetched records are compared with what was sent, and not only their headers.
    compare_records: bool,
}

impl Load {
    /// The load that is timed: `turn_bytes` of record values in full batches.
    pub fn measured(turn_bytes: u64) -> Load {
        let batches = turn_bytes.div_ceil((FULL_BATCH_RECORDS * RECORD_BYTES) as u64);
        let batch = random_batch(FULL_BATCH_RECORDS);
        Load {
            header: header_of(&batch),
            batch,
            batches_per_partition: batches.div_ceil(PARTITIONS as u64),
            batches_per_fetch: 16,
            plaintext_passes: 4,
            tls_passes: 2,
            compare_records: false,
        }
    }

    /// The same requests, with every fetched byte checked.
    pub fn rehearsal(&self) -> Load {
        Load { compare_records: true, ..self.clone() }
    }

    /// Many small requests. A JIT compiles a method after thousands of calls, and a turn of large
    /// requests makes too few.
    pub fn small_requests(&self) -> Load {
        let batch = random_batch(2);
        Load {
            header: header_of(&batch),
            batch,
            batches_per_partition: 4 * self.batches_per_partition,
            batches_per_fetch: 1,
            plaintext_passes: 1,
            tls_passes: 1,
            compare_records: true,
        }
    }

    /// Opens a connection to each partition's leader, handshake included, so that it is not timed.
    pub fn connect(leaders: &[&dyn Broker], work: Work) -> Result<Vec<Link>> {
        let transport = if work == Work::FetchTls { Transport::Tls } else { Transport::Plain };
        let open = |broker: &&dyn Broker| {
            let address = broker.address(transport);
            let ca = (transport == Transport::Tls).then(|| broker.ca());
            Link::open(&address, ca).with_context(|| format!("cannot connect to {address}"))
        };
        leaders.iter().map(open).collect()
    }

    /// Where a partition ends once this load has filled it.
    pub fn end_offset(&self) -> i64 {
        self.offset_of(self.batches_per_partition)
    }

    /// Does `work` on every partition of `topic` at once. Produce needs an empty topic, and a
    /// fetch needs one that this load has filled.
    pub fn drive(&self, work: Work, topic: &str, links: &mut [Link]) -> Result<Tally> {
        let one = |partition, link| match work {
            Work::Produce | Work::ProduceReplicated => produce::run(self, link, topic, partition),
            Work::FetchPlaintext => fetch::run(self, link, topic, partition, self.plaintext_passes),
            Work::FetchTls => fetch::run(self, link, topic, partition, self.tls_passes),
        };
        thread::scope(|scope| {
            let spawn = |(partition, link)| scope.spawn(move || one(partition, link));
            let threads: Vec<_> = (0..).zip(links).map(spawn).collect();
            let mut total = Tally::default();
            for (partition, thread) in threads.into_iter().enumerate() {
                let outcome = thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
                let tally = outcome.with_context(|| format!("partition {partition}"))?;
                total.bytes += tally.bytes;
                total.latencies.extend(tally.latencies);
            }
            Ok(total)
        })
    }

    /// The first offset of a partition's batch number `batch`.
    fn offset_of(&self, batch: u64) -> i64 {
        (batch * u64::from(self.header.record_count)) as i64
    }
}

/// Random values, so that no file system or disk gains by compressing them.
fn random_batch(records: usize) -> Bytes {
    let value = |_| (0..RECORD_BYTES).map(|_| fastrand::u8(..)).collect::<Vec<u8>>();
    raw::batch((0..records).map(value))
}

fn header_of(batch: &[u8]) -> Header {
    Header::parse(batch).expect("our own batch is well formed")
}

/// The entry of a reply to a request for one topic or partition.
fn only<T>(entries: &[T]) -> Result<&T> {
    match entries {
        [entry] => Ok(entry),
        _ => bail!("the reply has {} entries where the request had one", entries.len()),
    }
}
