//! Topics placed alike on both sides, and what the brokers say about them afterwards.
//!
//! Invariant: work starts on a topic only once each partition is led by its first replica, with all
//! of its replicas in sync.

use anyhow::{Context, Result, anyhow, ensure};
use larch_protocol::wire::DeleteTopicsRequest;
use larch_protocol::wire::create_topics_request::CreatableReplicaAssignment;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::request::{self, LATEST};
use larch_tests::{Broker, wait_for_ok};

use crate::contender::{Contender, Durability};

pub struct Topic {
    pub name: String,
    /// The node that each partition starts on.
    leaders: Vec<i32>,
}

impl Topic {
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
        let reply = reply.topics.first().context("an empty reply")?;
        let (error, message) = (ErrorCode(reply.error_code), reply.error_message.as_deref());
        ensure!(!error.is_error(), "cannot create {name}: {error} {}", message.unwrap_or_default());

        let topic = Topic { name, leaders };
        wait_for_ok("a new topic to be served", || {
            topic.check(contender, 0).map_err(|cause| format!("{cause:#}"))
        });
        Ok(topic)
    }

    /// Each partition's leader.
    pub fn leaders<'a>(&self, contender: &'a Contender) -> Vec<&'a dyn Broker> {
        self.leaders.iter().map(|&id| contender.node(id)).collect()
    }

    /// Fails unless each partition ends at `end`, on its first leader and with every replica in sync.
    pub fn check(&self, contender: &Contender, end: i64) -> Result<()> {
        for (index, leader) in (0..).zip(self.leaders(contender)) {
            let mut connection = leader.connect();
            let found = connection.list_offset(&self.name, index, LATEST);
            let found = found.map_err(|code| anyhow!("partition {index}: {code}"))?;
            let reply = connection.try_call(&request::metadata(&[&self.name], false), 12)?;
            let mut listed = reply.topics.iter().flat_map(|topic| &topic.partitions);
            let listed = listed.find(|partition| partition.partition_index == index);
            let in_sync = listed.map_or(0, |partition| partition.isr_nodes.len() as i32);
            judge(found, end, in_sync, contender.nodes())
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
        let error = ErrorCode(reply.responses.first().context("an empty reply")?.error_code);
        ensure!(!error.is_error(), "{error}");
        Ok(())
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
