//! Topics placed alike on both sides, and what the brokers say about them afterwards.
//!
//! Invariant: work starts on a topic only once each partition is led by its first replica, with all
//! of its replicas in sync.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use larch_protocol::wire::DeleteTopicsRequest;
use larch_protocol::wire::create_topics_request::CreatableReplicaAssignment;
use larch_protocol::wire::list_offsets_request::ListOffsetsPartition;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::Connection;
use larch_tests::raw::request::{self, LATEST};
use larch_tests::{Broker, Transport, wait_for_ok, wait_within};

use crate::contender::{Contender, Durability};
use crate::load::{Batch, Load, RECORD_BYTES, Tally, check_acknowledgement, only};
use crate::process::has_ended;

/// How many partitions a request names, where many are asked about or written to.
const PARTITIONS_PER_REQUEST: usize = 100;
/// How long a broker may take to create or recover partitions.
const SERVED_WITHIN: Duration = Duration::from_secs(300);

pub struct Topic {
    pub name: String,
    /// Where each partition ends, going by what was acknowledged.
    pub ends: Vec<i64>,
    /// The node that each partition starts on.
    leaders: Vec<i32>,
}

impl Topic {
    /// Creates partitions whose leaders go round the nodes.
    pub fn spread(
        contender: &Contender,
        name: &str,
        partitions: i32,
        durability: Durability,
    ) -> Result<Topic> {
        let leaders = (0..partitions).map(|index| index % contender.nodes() + 1).collect();
        Topic::create(contender, name.into(), leaders, durability)
    }

    /// Creates a partition for each of `leaders`, with a replica on every node.
    pub fn create(
        contender: &Contender,
        name: String,
        leaders: Vec<i32>,
        durability: Durability,
    ) -> Result<Topic> {
        let nodes = contender.nodes();
        let mut configs = contender.side().topic_configs(durability);
        if nodes > 1 {
            configs.push(("min.insync.replicas", "2"));
        }
        let place = |(partition_index, &leader): (i32, &i32)| {
            let broker_ids = (leader..=nodes).chain(1..leader).collect();
            message!(CreatableReplicaAssignment { partition_index, broker_ids })
        };
        let mut request = request::create_topic(&name, -1, &configs);
        request.topics[0].assignments = (0..).zip(&leaders).map(place).collect();
        let reply = contender.node(1).connect().try_call(&request, 7)?;
        let reply = only(&reply.topics)?;
        let (error, message) = (ErrorCode(reply.error_code), reply.error_message.as_deref());
        ensure!(!error.is_error(), "cannot create {name}: {error} {}", message.unwrap_or_default());

        let topic = Topic { name, ends: vec![0; leaders.len()], leaders };
        topic.wait_served(contender)?;
        wait_for_ok("a new topic to be in sync", || {
            topic.check(contender).map_err(|cause| format!("{cause:#}"))
        });
        Ok(topic)
    }

    /// Each partition's leader.
    pub fn leaders<'a>(&self, contender: &'a Contender) -> Vec<&'a dyn Broker> {
        self.leaders.iter().map(|&id| contender.node(id)).collect()
    }

    /// The folder of each replica.
    pub fn folders(&self, contender: &Contender) -> Vec<PathBuf> {
        let names = || (0..self.ends.len()).map(|index| format!("{}-{index}", self.name));
        contender.log_dirs().iter().flat_map(|dir| names().map(|name| dir.join(name))).collect()
    }

    /// Produces a load over connections of its own, and checks the result.
    pub fn produce(&mut self, contender: &Contender, load: &Load) -> Result<Tally> {
        let mut links = Load::connect(&self.leaders(contender), Transport::Plain)?;
        let tally = load.produce(&self.name, &mut self.ends, &mut links)?;
        self.check(contender).map(|()| tally)
    }

    /// Writes one record to every partition, each of which must take it at its end.
    pub fn touch(&mut self, contender: &Contender) -> Result<()> {
        let batch = Batch::random(1, RECORD_BYTES);
        for (node, partitions) in self.portions(contender) {
            let batches = partitions.iter().map(|&index| (index, batch.bytes()));
            let request = request::produce(&self.name, batches);
            let reply = contender.node(node).connect().try_call(&request, 11)?;
            let replies = &only(&reply.responses)?.partition_responses;
            for index in partitions {
                let reply = replies.iter().find(|reply| reply.index == index);
                let end = &mut self.ends[index as usize];
                reply
                    .context("no answer")
                    .and_then(|reply| check_acknowledgement(reply, *end))
                    .with_context(|| format!("partition {index}"))?;
                *end += 1;
            }
        }
        Ok(())
    }

    /// Waits until each partition's leader says where it ends.
    pub fn wait_served(&self, contender: &Contender) -> Result<()> {
        for (node, partitions) in self.portions(contender) {
            let (leader, mut last) = (contender.node(node), Ok(()));
            wait_within(SERVED_WITHIN, || {
                last = self.ask_ends(leader, &partitions).map(drop);
                (last.is_ok() || has_ended(leader.pid())).then_some(())
            });
            last.with_context(|| format!("{} is not served", self.name))?;
        }
        Ok(())
    }

    /// Where the leaders say that the partitions end.
    pub fn stored_ends(&self, contender: &Contender) -> Result<Vec<i64>> {
        let mut ends = vec![0; self.ends.len()];
        for (node, partitions) in self.portions(contender) {
            let found = self.ask_ends(contender.node(node), &partitions)?;
            partitions.into_iter().zip(found).for_each(|(index, end)| ends[index as usize] = end);
        }
        Ok(ends)
    }

    /// Fails unless each partition ends where its acknowledgements did, on its first leader and
    /// with every replica in sync.
    pub fn check(&self, contender: &Contender) -> Result<()> {
        let mut in_sync = vec![0; self.ends.len()];
        for node in 1..=contender.nodes() {
            let request = request::metadata(&[&self.name], false);
            let reply = contender.node(node).connect().try_call(&request, 12)?;
            for partition in &only(&reply.topics)?.partitions {
                let index = partition.partition_index as usize;
                if self.leaders.get(index) == Some(&node) {
                    in_sync[index] = partition.isr_nodes.len() as i32;
                }
            }
        }
        for (index, found) in self.stored_ends(contender)?.into_iter().enumerate() {
            judge(found, self.ends[index], in_sync[index], contender.nodes())
                .with_context(|| format!("partition {index}"))?;
        }
        Ok(())
    }

    pub fn delete(&self, contender: &Contender) -> Result<()> {
        let request = message!(DeleteTopicsRequest {
            topic_names: vec![self.name.as_str().into()],
            timeout_ms: request::TIMEOUT_MS
        });
        let reply = contender.node(1).connect().try_call(&request, 5)?;
        let error = ErrorCode(only(&reply.responses)?.error_code);
        ensure!(!error.is_error(), "{error}");
        Ok(())
    }

    /// The partitions, a request's worth at a time, with the node that leads them.
    fn portions(&self, contender: &Contender) -> Vec<(i32, Vec<i32>)> {
        let mut portions = Vec::new();
        for node in 1..=contender.nodes() {
            let led = (0..).zip(&self.leaders).filter(|&(_, &leader)| leader == node);
            let led = Vec::from_iter(led.map(|(index, _)| index));
            portions.extend(led.chunks(PARTITIONS_PER_REQUEST).map(|some| (node, some.to_vec())));
        }
        portions
    }

    fn ask_ends(&self, leader: &dyn Broker, partitions: &[i32]) -> Result<Vec<i64>> {
        let mut request = request::list_offsets(&self.name, 0, LATEST);
        let latest = |&partition_index| {
            message!(ListOffsetsPartition { partition_index, timestamp: LATEST })
        };
        request.topics[0].partitions = partitions.iter().map(latest).collect();
        let mut connection = Connection::open(&leader.address(Transport::Plain), None)?;
        let reply = connection.try_call(&request, 7)?;
        let end = |&index: &i32| {
            let mut replies = reply.topics.iter().flat_map(|topic| &topic.partitions);
            let reply = replies.find(|reply| reply.partition_index == index);
            let reply = reply.with_context(|| format!("partition {index}: no answer"))?;
            let error = ErrorCode(reply.error_code);
            ensure!(!error.is_error(), "partition {index}: {error}");
            Ok(reply.offset)
        };
        partitions.iter().map(end).collect()
    }
}

fn judge(end: i64, acknowledged: i64, in_sync: i32, replicas: i32) -> Result<()> {
    ensure!(end == acknowledged, "{acknowledged} records were acknowledged, but it ends at {end}");
    ensure!(in_sync == replicas, "{in_sync} of its {replicas} replicas are in sync");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_or_repeated_record_or_a_dropped_replica_fails_the_run() {
        assert!(judge(64, 64, 3, 3).is_ok());
        for (end, in_sync, words) in [(63, 3, "at 63"), (65, 3, "at 65"), (64, 2, "2 of its 3")] {
            assert!(judge(end, 64, in_sync, 3).unwrap_err().to_string().contains(words));
        }
    }
}
