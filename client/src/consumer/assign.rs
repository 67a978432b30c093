//! Assigning partitions: turning a start position into an offset.

use std::ops::Range;
use std::sync::Arc;

use super::cursor::Cursor;
use super::{Consumer, Start};
use crate::{Client, Error, Isolation, Offset, OffsetQuery, PartitionIndex, Result};

impl Consumer {
    /// Reads every partition of a topic from `start`. Unless the consumer stops at the end, it
    /// also picks up partitions that are added later, from their first record.
    pub async fn assign_topic(&mut self, topic: &str, start: Start) -> Result<()> {
        let all = self.client.topic(topic).await?.partitions;
        self.assign(topic, &Vec::from_iter(all.iter().map(|p| p.index)), start).await?;
        if !self.config.stop_at_end {
            self.growing.insert(topic.into(), all.len());
        }
        Ok(())
    }

    /// Reads these partitions from `start`, besides those assigned before. Assigning a partition
    /// again moves it to `start`. After an error nothing has changed.
    pub async fn assign(
        &mut self,
        topic: &str,
        partitions: &[PartitionIndex],
        start: Start,
    ) -> Result<()> {
        let spans = self.client.spans_from(topic, partitions, start, self.config.isolation).await?;
        self.place(topic, partitions.iter().copied().zip(spans)).await
    }

    /// As [`Consumer::assign`], with an offset for each partition. A consumer that follows asks
    /// no leader first, so a partition without one holds up no other.
    pub(crate) async fn resume(
        &mut self,
        topic: &str,
        starts: &[(PartitionIndex, Offset)],
    ) -> Result<()> {
        let (partitions, isolation) =
            (Vec::from_iter(starts.iter().map(|it| it.0)), self.config.isolation);
        let mut spans = Vec::from_iter(starts.iter().map(|it| it.1..Offset(u64::MAX)));
        if self.config.stop_at_end {
            let ends = self.client.spans_from(topic, &partitions, Start::End, isolation).await?;
            for ((span, last), &index) in spans.iter_mut().zip(ends).zip(&partitions) {
                span.end = last.end;
                // No fetch would show that the offset lies past the log.
                if span.start > span.end {
                    let start = Start::Offset(span.start);
                    self.client.spans_from(topic, &[index], start, isolation).await?;
                }
            }
        }
        self.place(topic, partitions.into_iter().zip(spans)).await
    }

    async fn place(
        &mut self,
        topic: &str,
        spans: impl Iterator<Item = (PartitionIndex, Range<Offset>)>,
    ) -> Result<()> {
        let metadata = self.client.topic(topic).await?;
        let name: Arc<str> = topic.into();
        for (partition, Range { start: from, end }) in spans {
            let key = (name.clone(), partition);
            self.unassign(topic, partition);
            self.decoded.insert(key.clone(), from);
            let until = if self.config.stop_at_end { end } else { Offset(u64::MAX) };
            if from < until {
                self.cursors.insert(key, Cursor::new(from..until, metadata.id));
            }
        }
        self.learn(&metadata);
        Ok(())
    }

    /// Stops reading a partition, and drops what has been fetched from it.
    pub fn unassign(&mut self, topic: &str, partition: PartitionIndex) {
        let key = (Arc::from(topic), partition);
        self.cursors.remove(&key);
        self.chunks.retain(|chunk| chunk.as_ref().map_or_else(|(of, _)| of, |c| &c.key) != &key);
        self.records.retain(|record| (&*record.topic, record.partition) != (topic, partition));
    }
}

impl Client {
    /// For each of `partitions`, the offsets from `start` to its end as `isolation` sees it.
    pub async fn spans_from(
        &self,
        topic: &str,
        partitions: &[PartitionIndex],
        start: Start,
        isolation: Isolation,
    ) -> Result<Vec<Range<Offset>>> {
        let look_up = async |query| -> Result<Vec<Offset>> {
            let found = self.offsets(topic, partitions, query).await?;
            Ok(found.into_iter().map(|offset| offset.unwrap_or(Offset(u64::MAX))).collect())
        };
        // The end comes before the time, so that a record written in between is not passed over.
        let firsts = look_up(OffsetQuery::Start).await?;
        let ends = look_up(OffsetQuery::End(isolation)).await?;
        let starts = match start {
            Start::Beginning => firsts,
            Start::End => ends.clone(),
            Start::Last(count) => {
                let back = |(first, end): (&Offset, &Offset)| {
                    *first + (*end - *first).saturating_sub(count)
                };
                firsts.iter().zip(&ends).map(back).collect()
            }
            Start::Time(ms) => {
                let found = look_up(OffsetQuery::Time(ms)).await?;
                let or_end = |(at, &end): (Offset, _)| if at.0 == u64::MAX { end } else { at };
                found.into_iter().zip(&ends).map(or_end).collect()
            }
            Start::Offset(offset) => {
                let highs = look_up(OffsetQuery::End(Isolation::ReadUncommitted)).await?;
                for ((&partition, first), high) in partitions.iter().zip(firsts).zip(highs) {
                    if !(first..=high).contains(&offset) {
                        let (topic, log) = (topic.to_owned(), Some(first..high));
                        return Err(Error::OffsetOutOfRange { topic, partition, offset, log });
                    }
                }
                vec![offset; partitions.len()]
            }
        };
        Ok(starts.into_iter().zip(ends).map(|(start, end)| start..end).collect())
    }
}
