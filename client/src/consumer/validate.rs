//! Puts each doubted partition's question to its leader, with OffsetForLeaderEpoch.

use std::collections::HashMap;
use std::time::Instant;

use larch_protocol::wire::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use larch_protocol::wire::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};
use larch_protocol::{LeaderEpoch, NodeId, Offset, message};

use super::exchange::Answered;
use super::{Consumer, Event, Key};
use crate::Error;
use crate::error::{check, left_out};

impl Consumer {
    /// `keys` are sorted by topic.
    pub(super) fn validate(&mut self, node: NodeId, keys: Vec<Key>) {
        let ask = |key: &Key| {
            let cursor = &self.cursors[key];
            message!(OffsetForLeaderPartition {
                partition: key.1.to_wire(),
                current_leader_epoch: LeaderEpoch::option_to_wire(cursor.leader_epoch),
                leader_epoch: LeaderEpoch::option_to_wire(cursor.lineage.question()),
            })
        };
        let topics = keys.chunk_by(|a, b| a.0 == b.0).map(|same| {
            let (topic, partitions) = ((*same[0].0).into(), same.iter().map(ask).collect());
            message!(OffsetForLeaderTopic { topic, partitions })
        });
        let topics = topics.collect();
        let request = message!(OffsetForLeaderEpochRequest { replica_id: -1, topics });
        self.ask(node, keys, request, Event::Validated);
    }

    pub(super) fn on_validated(
        &mut self,
        now: Instant,
        answered: Answered<OffsetForLeaderEpochResponse>,
    ) {
        let (keys, reply) = self.accept(answered);
        let mut listed = HashMap::new();
        for topic in reply.iter().flat_map(|(_, reply)| &reply.topics) {
            let name = topic.topic.as_str();
            listed.extend(topic.partitions.iter().map(|it| ((name, it.partition), it)));
        }
        let answer = |(topic, index): &Key| {
            let from = match &reply {
                Ok((from, _)) => from,
                Err(Error::Unsupported { .. }) => return Ok(None),
                Err(error) => return Err(error.clone()),
            };
            let subject = format_args!("{topic}:{index}");
            let found = listed.get(&(&**topic, index.to_wire()));
            let found = found.ok_or_else(|| left_out(from, subject))?;
            check(from, subject, found.error_code, None)?;
            Ok(LeaderEpoch::from_wire(found.leader_epoch).zip(Offset::from_wire(found.end_offset)))
        };
        for key in keys {
            let cursor = self.cursors.get_mut(&key).expect("it waited for this reply");
            let position = cursor.wanted.start;
            let truncated = |at| {
                let (topic, partition) = (key.0.to_string(), key.1);
                Error::Truncated { topic, partition, position, at }
            };
            let verdict = answer(&key).and_then(|found| {
                cursor.lineage.on_answer(found, &mut cursor.wanted).map_err(truncated)
            });
            match verdict {
                Ok(()) if cursor.wanted.is_empty() => drop(self.cursors.remove(&key)),
                Ok(()) => {}
                Err(error) if error.is_retriable() => cursor.on_trouble(now, error),
                Err(error) => self.fail(key, error),
            }
        }
    }
}
