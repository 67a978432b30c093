//! Fetch requests, and what their replies mean for each partition.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use larch_protocol::wire::fetch_request::{FetchPartition, FetchTopic};
use larch_protocol::wire::fetch_response::PartitionData;
use larch_protocol::wire::{FetchRequest, FetchResponse};
use larch_protocol::{ErrorCode, LeaderEpoch, NodeId, Offset, ProducerId, message};

use super::chunk::Chunk;
use super::exchange::Answered;
use super::{Consumer, Event, Key};
use crate::error::{check, left_out};
use crate::retry::wire_ms;
use crate::{Error, Isolation, Result};

impl Consumer {
    pub(super) fn fetch(&mut self, node: NodeId, mut keys: Vec<Key>) {
        // A broker fills its reply from the front, so a fixed order would starve the rest.
        let first = fastrand::usize(..keys.len());
        keys.rotate_left(first);
        let request = self.request(&keys);
        self.ask(node, keys, request, Event::Fetched);
    }

    fn request(&self, keys: &[Key]) -> FetchRequest {
        let wire_bytes = |bytes: u32| i32::try_from(bytes).unwrap_or(i32::MAX);
        let mut topics: Vec<FetchTopic> = Vec::new();
        for key @ (name, index) in keys {
            let cursor = &self.cursors[key];
            let partition = message!(FetchPartition {
                partition: index.to_wire(),
                current_leader_epoch: LeaderEpoch::option_to_wire(cursor.leader_epoch),
                fetch_offset: cursor.wanted.start.to_wire(),
                partition_max_bytes: wire_bytes(self.config.partition_bytes),
            });
            match topics.iter_mut().rfind(|topic| topic.topic.as_str() == &**name) {
                Some(topic) => topic.partitions.push(partition),
                None => topics.push(message!(FetchTopic {
                    topic: (**name).into(),
                    partitions: vec![partition]
                })),
            }
        }
        // An idle partition must be heard from well before it would count as unreachable.
        let wait =
            self.config.outage_timeout.map(|limit| limit / 2).unwrap_or(self.config.wait_max);
        message!(FetchRequest {
            max_wait_ms: wire_ms(wait.min(self.config.wait_max)),
            min_bytes: 1,
            max_bytes: wire_bytes(self.config.fetch_bytes),
            isolation_level: self.config.isolation as i8,
            topics,
        })
    }

    pub(super) fn on_fetched(&mut self, now: Instant, answered: Answered<FetchResponse>) {
        if let Ok((connection, reply)) = &answered.reply {
            connection.throttle(reply.throttle_time_ms);
        }
        let (keys, reply) = self.accept(answered);
        let mut listed = HashMap::new();
        let from = reply.and_then(|(from, reply)| {
            check(&from, "a fetch", reply.error_code, None)?;
            for topic in reply.responses {
                let name: Arc<str> = topic.topic.as_str().into();
                let keyed = |data: PartitionData| ((name.clone(), data.partition_index), data);
                listed.extend(topic.partitions.into_iter().map(keyed));
            }
            Ok(from)
        });
        for key in keys {
            let cursor = self.cursors.get_mut(&key).expect("it waited for this reply");
            let data = listed.remove(&(key.0.clone(), key.1.to_wire()));
            let committed = self.config.isolation == Isolation::ReadCommitted;
            match from
                .clone()
                .and_then(|from| read(&key, from, cursor.wanted.clone(), data, committed))
            {
                Ok(chunk) => {
                    cursor.lineage.on_fetched(chunk.epochs());
                    match chunk.end().filter(|&end| end > cursor.wanted.start) {
                        Some(end) => {
                            cursor.on_answer();
                            cursor.wanted.start = end;
                        }
                        None if chunk.is_empty() => cursor.on_answer(),
                        // Legal behind another partition's records, but never for long.
                        None => {
                            let address = chunk.from.to_string();
                            let cause = "it holds no whole batch at the offset asked for".into();
                            cursor.on_trouble(now, Error::Protocol { address, cause });
                        }
                    }
                    if cursor.wanted.is_empty() {
                        self.cursors.remove(&key);
                    }
                    self.chunks.push_back(Ok(chunk));
                }
                // The log may have been cut or replaced, which a look-up and a validation tell.
                Err(error @ Error::OffsetOutOfRange { .. }) if cursor.lineage.doubt() => {
                    cursor.on_trouble(now, error);
                    cursor.leader = None;
                }
                Err(error) if error.is_retriable() => cursor.on_trouble(now, error),
                Err(error) => self.fail(key, error),
            }
        }
    }
}

fn read(
    key: &Key,
    from: Arc<str>,
    wanted: Range<Offset>,
    data: Option<PartitionData>,
    committed: bool,
) -> Result<Chunk> {
    let (topic, partition, offset) = (&key.0, key.1, wanted.start);
    let subject = format_args!("{topic}:{partition}");
    let data = data.ok_or_else(|| left_out(&from, subject))?;
    match ErrorCode(data.error_code) {
        ErrorCode::OFFSET_OUT_OF_RANGE => {
            let (start, end) = (data.log_start_offset, data.high_watermark);
            let log = Offset::from_wire(start).zip(Offset::from_wire(end)).map(|(a, b)| a..b);
            return Err(Error::OffsetOutOfRange {
                topic: topic.to_string(),
                partition,
                offset,
                log,
            });
        }
        // A producer can send a damaged batch again; a damaged log stays as it is.
        code @ ErrorCode::CORRUPT_MESSAGE => return Err(damaged(key, &from, offset, code)),
        code => check(&from, subject, code.0, None)?,
    }
    let bytes = data.records.unwrap_or_default();
    let aborted = data.aborted_transactions.into_iter().flatten().filter(|_| committed);
    let aborted = aborted.filter_map(|txn| {
        Offset::from_wire(txn.first_offset).zip(ProducerId::from_wire(txn.producer_id))
    });
    Ok(Chunk::new(key.clone(), from, wanted, bytes, aborted.collect()))
}

pub(super) fn damaged(key: &Key, from: &str, offset: Offset, cause: impl ToString) -> Error {
    let (address, topic, cause) = (from.to_owned(), key.0.to_string(), cause.to_string());
    Error::Damaged { address, topic, partition: key.1, offset, cause }
}
