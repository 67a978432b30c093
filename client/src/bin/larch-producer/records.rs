//! Turns a line into a record, as the flags say, and queues it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use larch_client::cli::json::JsonRecord;
use larch_client::{Delivery, Error, PartitionIndex, Producer, Record};
use memchr::memmem;

use crate::Args;

/// The years 2001 to 2286, in seconds since 1970.
const LIKELY_SECONDS: Range<i64> = 1_000_000_000..10_000_000_000;

type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// A record's topic and future result, or why it was never queued.
pub type Queued = Result<(Arc<str>, Delivery), Error>;

pub struct Sender<'a> {
    args: &'a Args,
    producer: &'a Producer,
    topic: Option<Arc<str>>,
    headers: Vec<Header<'a>>,
    /// The number of partitions of each topic that JSON has been sent to. A failed look-up is
    /// kept too, so that each line need not wait for it again.
    partitions: HashMap<Arc<str>, Result<u32, Error>>,
    told_of_folding: bool,
    told_of_seconds: bool,
}

impl<'a> Sender<'a> {
    pub fn new(args: &'a Args, producer: &'a Producer) -> Self {
        let header = |text: &'a String| match text.split_once('=') {
            Some((name, value)) => (name.as_bytes(), Some(value.as_bytes())),
            None => (text.as_bytes(), None),
        };
        Sender {
            args,
            producer,
            topic: args.topic.as_deref().map(Arc::from),
            headers: args.headers.iter().map(header).collect(),
            partitions: HashMap::new(),
            told_of_folding: false,
            told_of_seconds: false,
        }
    }

    /// Gives `None` for a line that stands for no record: a blank one between JSON objects.
    pub async fn send(&mut self, line: &[u8]) -> Option<Queued> {
        match self.args.common.json {
            true if line.trim_ascii().is_empty() => None,
            true => Some(self.send_json(line).await),
            false => Some(self.send_plain(line).await),
        }
    }

    async fn send_plain(&self, line: &[u8]) -> Queued {
        let topic = self.topic.clone().expect("the parser requires -t without -J");
        let split = self.args.key_delimiter.as_ref().and_then(|delimiter| {
            let at = memmem::find(line, &delimiter.0)?;
            Some((Some(&line[..at]), &line[at + delimiter.0.len()..]))
        });
        let (key, value) = split.unwrap_or((self.args.key.as_deref().map(str::as_bytes), line));
        let kept = |bytes: &&[u8]| !(self.args.empty_is_null && bytes.is_empty());
        let record = Record::to(&topic).headers(&self.headers);
        let record = fill(record, self.args.partition, key.filter(kept), Some(value).filter(kept));
        let delivery = self.producer.send(record).await?;
        Ok((topic, delivery))
    }

    async fn send_json(&mut self, line: &[u8]) -> Queued {
        let json = JsonRecord::parse(line).map_err(Error::Invalid)?;
        let topic = self.topic.clone().or(json.topic.as_deref().map(Arc::from));
        let topic =
            topic.ok_or_else(|| Error::Invalid("the record names no topic; give -t".into()))?;
        json.ts.into_iter().for_each(|ts| self.check_unit(ts));
        let count = self.partition_count(&topic).await?;
        let named = json.partition.filter(|_| !self.args.repartition);
        let partition = self.args.partition.or_else(|| Some(self.fold(&topic, named?, count)));

        let own = json.headers.iter().flatten();
        let own = own.map(|(name, value)| (&*name.0, value.as_ref().map(|value| &*value.0)));
        let headers: Vec<_> = own.chain(self.headers.iter().copied()).collect();
        let [key, value] =
            [&json.key, &json.payload].map(|blob| blob.as_ref().map(|blob| &*blob.0));
        let record = fill(Record::to(&topic).headers(&headers), partition, key, value);
        let delivery =
            self.producer.send(json.ts.map_or(record, |ts| record.timestamp(ts))).await?;
        Ok((topic, delivery))
    }

    async fn partition_count(&mut self, topic: &Arc<str>) -> Result<u32, Error> {
        if !self.partitions.contains_key(topic) {
            let found = self.producer.topic(topic).await;
            self.partitions.insert(topic.clone(), found.map(|found| found.partitions.len() as u32));
        }
        self.partitions[topic].clone()
    }

    /// Such a time is legal, so a copy must keep it, but retention would soon delete its record.
    fn check_unit(&mut self, ts: i64) {
        if LIKELY_SECONDS.contains(&ts) && !std::mem::replace(&mut self.told_of_seconds, true) {
            self.args.common.note(format_args!(
                "ts {ts} looks like seconds, but is sent as milliseconds: a time in 1970, which \
                 retention may delete at once; multiply it by 1000"
            ));
        }
    }

    /// A copy into a topic with fewer partitions keeps each source partition together, in order.
    fn fold(&mut self, topic: &str, named: u32, count: u32) -> PartitionIndex {
        if named >= count && !std::mem::replace(&mut self.told_of_folding, true) {
            self.args.common.note(format_args!(
                "topic {topic:?} has no partition {named}, so partition N goes to N modulo \
                 {count}; --repartition places records by key instead"
            ));
        }
        PartitionIndex(named % count)
    }
}

fn fill<'a>(
    record: Record<'a>,
    partition: Option<PartitionIndex>,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
) -> Record<'a> {
    let record = partition.map_or(record, |partition| record.partition(partition));
    let record = key.map_or(record, |key| record.key(key));
    value.map_or(record, |value| record.value(value))
}
