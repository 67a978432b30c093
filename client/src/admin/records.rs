//! Which offsets a topic holds, and trimming them.

use std::ops::Range;
use std::time::Duration;

use futures_util::future::join;
use larch_protocol::wire::DeleteRecordsRequest;
use larch_protocol::wire::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use larch_protocol::{ErrorCode, Offset, PartitionIndex, message};
use tokio::time::{Instant, sleep};

use super::Admin;
use crate::error::{check, left_out};
use crate::retry::backoff;
use crate::{Error, Isolation, OffsetQuery, Result, Topic};

/// How long a description waits for leaders that do not answer: past a usual failover.
const LEADERS_WAIT_MAX: Duration = Duration::from_secs(5);

/// A topic with the offsets that its partitions hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopicDescription {
    /// The topic and its replicas.
    pub topic: Topic,
    /// For each partition in order, its start and high watermark, or why its leader gave none.
    pub offsets: Vec<Result<Range<Offset>>>,
}

impl Admin {
    /// Describes a topic. A partition without a working leader fails only its own offsets.
    pub async fn describe_topic(&self, name: &str) -> Result<TopicDescription> {
        let (started, limit) = (Instant::now(), self.client.config().timeout.min(LEADERS_WAIT_MAX));
        let mut attempts = 0;
        loop {
            let topic = self.client.topic(name).await?;
            let offsets = self.spans(&topic, limit).await;
            let may_mend = |e: &Error| e.is_retriable() && !matches!(e, Error::NoLeader { .. });
            let settled = !offsets.iter().any(|span| span.as_ref().is_err_and(may_mend));
            if settled || started.elapsed() >= limit {
                return Ok(TopicDescription { topic, offsets });
            }
            sleep(backoff(attempts)).await;
            attempts += 1;
        }
    }

    /// Deletes a partition's records below `before`, and returns its new start.
    pub async fn trim(
        &self,
        topic: &str,
        partition: PartitionIndex,
        before: Offset,
    ) -> Result<Offset> {
        let partitions = vec![message!(DeleteRecordsPartition {
            partition_index: partition.to_wire(),
            offset: before.to_wire(),
        })];
        let request = message!(DeleteRecordsRequest {
            topics: vec![message!(DeleteRecordsTopic { name: topic.into(), partitions })],
            timeout_ms: self.timeout_ms(),
        });
        let trimming = || async {
            let connection = self.leader(topic, partition).await?;
            let reply = connection.send(&request).await?;
            let (from, subject) = (connection.address(), format!("{topic}:{partition}"));
            let result = reply.topics.first().and_then(|topic| topic.partitions.first());
            let result = result.ok_or_else(|| left_out(from, &subject))?;
            if ErrorCode(result.error_code) == ErrorCode::OFFSET_OUT_OF_RANGE {
                let topic = topic.to_owned();
                return Err(Error::OffsetOutOfRange {
                    topic,
                    partition,
                    offset: before,
                    log: None,
                });
            }
            check(from, &subject, result.error_code, None)?;
            Offset::from_wire(result.low_watermark).ok_or_else(|| left_out(from, &subject))
        };
        self.client.retry(trimming).await
    }

    async fn spans(&self, topic: &Topic, patience: Duration) -> Vec<Result<Range<Offset>>> {
        let all: Vec<_> = topic.partitions.iter().map(|partition| partition.index).collect();
        let ask = |query| self.client.offsets_once(topic, &all, query, patience);
        let (starts, ends) =
            join(ask(OffsetQuery::Start), ask(OffsetQuery::End(Isolation::ReadUncommitted))).await;
        let both = starts.into_values().zip(ends.into_values());
        both.map(|(start, end)| Ok(start?.unwrap_or_default()..end?.unwrap_or_default())).collect()
    }
}
