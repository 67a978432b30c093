//! The load generator: a pipelined connection for each partition, on a few threads.
//!
//! Invariant: it cannot tell the servers apart, and a byte counts only once the reply that covers
//! it has been checked.

mod fetch;
mod link;
mod produce;

use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use larch_protocol::batch::Header;
use larch_tests::{Broker, Transport, raw};

pub use self::link::Link;
use self::produce::Lane;
pub use self::produce::check as check_acknowledgement;
use crate::stats::percentile;

/// The partitions of a topic, unless the work is about having many.
pub const PARTITIONS: i32 = 4;
pub const RECORD_BYTES: usize = 1024;
pub const FULL_BATCH_RECORDS: usize = 64;
/// Producing takes a thread for each core, up to this.
const PRODUCER_THREADS_MAX: usize = 4;

/// The batch that every request of a load carries. It is built once.
#[derive(Clone, Debug)]
pub struct Batch {
    bytes: Bytes,
    header: Header,
}

impl Batch {
    /// Random values, so that no file system or disk gains by compressing them.
    pub fn random(records: usize, record_bytes: usize) -> Batch {
        let value = |_| (0..record_bytes).map(|_| fastrand::u8(..)).collect::<Vec<u8>>();
        let bytes = raw::batch((0..records).map(value));
        Batch { header: Header::parse(&bytes).expect("our own batch is well formed"), bytes }
    }

    pub fn bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    /// The bytes of a partition that is made of this batch and ends at `end`.
    pub fn bytes_below(&self, end: i64) -> u64 {
        self.count_below(end) * self.bytes.len() as u64
    }

    fn count_below(&self, end: i64) -> u64 {
        end as u64 / u64::from(self.header.record_count)
    }

    /// The first offset of a partition's batch with this number.
    fn offset_of(&self, number: u64) -> i64 {
        (number * u64::from(self.header.record_count)) as i64
    }
}

/// What the connections got done.
#[derive(Debug, Default)]
pub struct Tally {
    /// Bytes of whole batches, acknowledged or received.
    pub bytes: u64,
    /// For each request, from when it was due to its reply's last byte.
    pub latencies: Vec<Duration>,
}

impl Tally {
    pub fn percentile_ms(&mut self, percent: usize) -> f64 {
        self.latencies.sort_unstable();
        percentile(&self.latencies, percent).as_secs_f64() * 1e3
    }
}

/// The shape and amount of one turn's requests.
#[derive(Clone, Debug)]
pub struct Load {
    pub batch: Batch,
    /// The most that is produced to each partition.
    pub batches_max: u64,
    /// No request is due after this long.
    pub time: Duration,
    /// Produce requests a second over all partitions. `None` sends as fast as replies return.
    pub rate: Option<u32>,
    pub batches_per_fetch: u64,
    /// Whether a fetch starts over at a partition's end.
    pub rereads: bool,
    /// Whether fetched records are compared with what was sent, and not only their headers.
    pub compare_records: bool,
}

impl Load {
    /// As much as can be done in `time`.
    pub fn lasting(batch: &Batch, time: Duration) -> Load {
        Load {
            batch: batch.clone(),
            batches_max: u64::MAX,
            time,
            rate: None,
            batches_per_fetch: 16,
            rereads: true,
            compare_records: false,
        }
    }

    /// `bytes` over [`PARTITIONS`], however long that takes.
    pub fn filling(batch: &Batch, bytes: u64) -> Load {
        let batches_max = bytes.div_ceil(batch.bytes.len() as u64 * PARTITIONS as u64);
        Load { batches_max, ..Load::lasting(batch, Duration::MAX) }
    }

    /// Opens a connection to each partition's leader, handshake included, so that it is not timed.
    pub fn connect(leaders: &[&dyn Broker], transport: Transport) -> Result<Vec<Link>> {
        let open = |broker: &&dyn Broker| {
            let address = broker.address(transport);
            let ca = (transport == Transport::Tls).then(|| broker.ca());
            Link::open(&address, ca).with_context(|| format!("cannot connect to {address}"))
        };
        leaders.iter().map(open).collect()
    }

    /// Appends to every partition at once, and moves `ends` past what was acknowledged.
    pub fn produce(&self, topic: &str, ends: &mut [i64], links: &mut [Link]) -> Result<Tally> {
        let (partitions, cores) = (ends.len(), thread::available_parallelism()?.get());
        let lane = |(partition, (end, link))| Lane::new(self, topic, partition, end, link);
        let mut lanes = Vec::from_iter((0..).zip(ends.iter_mut().zip(links)).map(lane));
        let shares = lanes.chunks_mut(partitions.div_ceil(cores.min(PRODUCER_THREADS_MAX)));
        let began = Instant::now();
        together(shares.map(|lanes| move || produce::run(self, lanes, partitions, began)))
    }

    /// Reads every partition at once. They must hold only this load's batch.
    pub fn fetch(&self, topic: &str, ends: &[i64], links: &mut [Link]) -> Result<Tally> {
        let partitions = (0..).zip(ends.iter().zip(links));
        together(partitions.map(|(partition, (&end, link))| {
            move || self.fetch_partition(topic, partition, end, link)
        }))
    }

    pub fn fetch_partition(
        &self,
        topic: &str,
        partition: i32,
        end: i64,
        link: &mut Link,
    ) -> Result<Tally> {
        fetch::run(self, link, topic, partition, end)
            .with_context(|| format!("partition {partition}"))
    }
}

/// Gives each job a thread, and adds up what they did.
fn together(jobs: impl Iterator<Item = impl FnOnce() -> Result<Tally> + Send>) -> Result<Tally> {
    thread::scope(|scope| {
        let mut total = Tally::default();
        for thread in Vec::from_iter(jobs.map(|job| scope.spawn(job))) {
            let tally = thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
            total.bytes += tally.bytes;
            total.latencies.extend(tally.latencies);
        }
        Ok(total)
    })
}

/// The entry of a reply to a request for one topic or partition.
pub fn only<T>(entries: &[T]) -> Result<&T> {
    match entries {
        [entry] => Ok(entry),
        _ => bail!("there are {} entries where one is expected", entries.len()),
    }
}
