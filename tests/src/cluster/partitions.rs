//! Topics of one partition, wherever it is led: who holds it, and what it holds.
//!
//! Each step is repeated for as long as a client would, so leaders may change meanwhile.

use std::fs;
use std::ops::Range;

use larch_protocol::wire::DescribeLogDirsRequest;
use larch_protocol::{ErrorCode, message};

use super::Cluster;
use crate::raw::request::{self, EARLIEST, LATEST};
use crate::raw::{Connection, numbered, records_in};
use crate::tools::{admin, admin_until};
use crate::{Broker, Transport, wait_for_ok, wait_until};

/// What Metadata says of a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Partition {
    pub leader: Option<i32>,
    pub leader_epoch: i32,
    pub replicas: Vec<i32>,
    /// In the order of their ids.
    pub in_sync: Vec<i32>,
}

impl Cluster {
    /// Creates a topic of one partition on `replicas`, and waits until the metadata has recorded
    /// them all and the first serves as the leader. Each config is a `key=value`.
    #[track_caller]
    pub fn create_on(&self, topic: &str, replicas: &[i32], configs: &[&str]) {
        let assignment = Vec::from_iter(replicas.iter().map(i32::to_string)).join(",");
        let configs = String::from_iter(configs.iter().map(|config| format!(" -c {config}")));
        let create = format!("topic create {topic} --assign {assignment}{configs}");
        wait_for_ok(&format!("`{create}`"), || {
            let output = admin(&self[replicas[0]], &create);
            let done = output.status.success() || output.stderr.contains("TOPIC_ALREADY_EXISTS");
            done.then_some(()).ok_or(output.stderr)
        });
        // Metadata names a new partition's leader and in-sync set before any of them has a log.
        replicas.iter().for_each(|&id| self.wait_recorded(id, topic));
        if self.wait_all_in_sync(topic).leader != Some(replicas[0]) {
            self.elect(topic, replicas[0]);
        }
        self.wait_served(topic);
    }

    #[track_caller]
    fn wait_recorded(&self, id: i32, topic: &str) {
        let request = message!(DescribeLogDirsRequest { topics: None });
        wait_until(&format!("node {id} to have its replica of {topic}"), || {
            let dirs = self[id].connect().call(&request, 4).results;
            dirs.iter().flat_map(|dir| &dir.topics).any(|it| it.name.as_str() == topic)
        });
    }

    /// Waits until the leader has taken up its role, which is a moment after it is named.
    #[track_caller]
    fn wait_served(&self, topic: &str) {
        wait_for_ok(&format!("{topic} to be served"), || {
            self.reach_leader(topic)?.list_offset(topic, 0, EARLIEST).map_err(retriable)
        });
    }

    /// What one node says of a topic's first partition.
    pub fn partition(&self, via: i32, topic: &str) -> Result<Partition, String> {
        let reply = self.reach(via)?.try_call(&request::metadata(&[topic], false), 12);
        let mut topic = reply.map_err(|cause| cause.to_string())?.topics.remove(0);
        topic.partitions.retain(|it| it.partition_index == 0);
        let mut it = topic.partitions.pop().ok_or(ErrorCode(topic.error_code).to_string())?;
        it.isr_nodes.sort();
        Ok(Partition {
            leader: Some(it.leader_id).filter(|&id| id >= 0),
            leader_epoch: it.leader_epoch,
            replicas: it.replica_nodes,
            in_sync: it.isr_nodes,
        })
    }

    /// Waits until the nodes that run, and are neither paused nor isolated, all say the same of a
    /// partition, and that satisfies `condition`.
    #[track_caller]
    pub fn wait_partition(
        &self,
        topic: &str,
        what: &str,
        condition: impl Fn(&Partition) -> bool,
    ) -> Partition {
        wait_for_ok(&format!("{topic} to have {what}"), || match self.agreed(topic)? {
            partition if condition(&partition) => Ok(partition),
            partition => Err(format!("{partition:?}")),
        })
    }

    /// Waits until a partition has a leader other than `former`, and returns it.
    #[track_caller]
    pub fn wait_successor(&self, topic: &str, former: i32) -> i32 {
        let moved = |it: &Partition| it.leader.is_some_and(|leader| leader != former);
        self.wait_partition(topic, "another leader", moved).leader.unwrap()
    }

    /// Waits until a partition has a leader, and just these replicas in sync.
    #[track_caller]
    pub fn wait_in_sync(&self, topic: &str, ids: &[i32]) -> Partition {
        self.wait_partition(topic, &format!("{ids:?} in sync"), |it| {
            it.leader.is_some() && it.in_sync == ids
        })
    }

    /// Waits until a partition has a leader, and every replica in sync.
    #[track_caller]
    pub fn wait_all_in_sync(&self, topic: &str) -> Partition {
        self.wait_partition(topic, "every replica in sync", |it| {
            it.leader.is_some() && it.in_sync.len() == it.replicas.len()
        })
    }

    /// Makes a replica the leader, once it is in sync, and waits until it serves.
    #[track_caller]
    pub fn elect(&self, topic: &str, id: i32) {
        admin_until(0, &self[id], &format!("partition elect {topic}:0 --leader {id}"));
        self.wait_partition(topic, &format!("{id} as its leader"), |it| it.leader == Some(id));
        self.wait_served(topic);
    }

    /// Appends [`numbered`] records with `acks=all`, and asserts that each lands at its offset.
    #[track_caller]
    pub fn append(&self, topic: &str, offsets: Range<i64>) {
        for batch in numbered::batches(offsets) {
            let mut request = request::produce(topic, [(0, numbered::batch(batch.clone()))]);
            // A leader that has been replaced may not know it, and would wait in vain.
            request.timeout_ms = 3000;
            let first = wait_for_ok(&format!("{batch:?} of {topic} to be acknowledged"), || {
                let outcome = self.reach_leader(topic)?.try_produce(&request);
                outcome.map_err(|cause| cause.to_string())?.map_err(retriable)
            });
            assert_eq!(first, batch.start, "a batch of {topic} is misplaced");
        }
    }

    /// Reads a partition from its start to its end, asserts that each record is the [`numbered`]
    /// one for its offset, and returns the offsets.
    #[track_caller]
    pub fn read(&self, topic: &str) -> Range<i64> {
        wait_for_ok(&format!("{topic} to be read"), || {
            let mut leader = self.reach_leader(topic)?;
            let start = leader.list_offset(topic, 0, EARLIEST).map_err(retriable)?;
            let (mut next, end) = (start, leader.list_offset(topic, 0, LATEST).map_err(retriable)?);
            while next < end {
                let reply = leader.fetch(topic, 0, next);
                if reply.error_code != 0 {
                    return Err(retriable(ErrorCode(reply.error_code)));
                }
                let mut records = records_in(&reply.records.unwrap());
                records.retain(|&(offset, _)| offset >= next);
                assert!(!records.is_empty(), "{topic} has nothing at {next}, below {end}");
                for (offset, record) in records {
                    let right = record.value == Some(numbered::value(next).into());
                    assert!(offset == next && right, "{topic} has a wrong record at {next}");
                    next += 1;
                }
            }
            Ok(start..end)
        })
    }

    /// The bytes in one node's segments of a partition, end to end.
    pub fn stored(&self, id: i32, topic: &str) -> Vec<u8> {
        let segments = self[id].segments(topic, 0).into_iter();
        segments.filter_map(|path| fs::read(path).ok()).collect::<Vec<_>>().concat()
    }

    /// Waits until every replica is in sync and stores the same bytes, and asserts that the
    /// partition serves exactly the [`numbered`] records `offsets`.
    #[track_caller]
    pub fn assert_replicas_hold(&self, topic: &str, offsets: Range<i64>) {
        let replicas = self.wait_all_in_sync(topic).replicas;
        assert_eq!(self.read(topic), offsets, "in {topic}");
        wait_for_ok(&format!("the replicas of {topic} to be equal"), || {
            let copies = Vec::from_iter(replicas.iter().map(|&id| self.stored(id, topic)));
            let lengths = Vec::from_iter(copies.iter().map(Vec::len));
            let equal = copies.iter().all(|copy| *copy == copies[0]) && lengths[0] > 0;
            equal.then_some(()).ok_or(format!("{replicas:?} hold {lengths:?} bytes"))
        });
    }

    fn agreed(&self, topic: &str) -> Result<Partition, String> {
        let present = |&id: &i32| !self.away.contains(&id) && self[id].is_alive();
        let views = self.ids().into_iter().filter(present).map(|id| self.partition(id, topic));
        let mut views = views.collect::<Result<Vec<_>, _>>()?;
        views.dedup();
        <[_; 1]>::try_from(views).map(|[view]| view).map_err(|views| format!("{views:?}"))
    }

    fn reach(&self, id: i32) -> Result<Connection, String> {
        let address = self[id].address(Transport::Plain);
        Connection::open(&address, None).map_err(|cause| format!("node {id}: {cause}"))
    }

    fn reach_leader(&self, topic: &str) -> Result<Connection, String> {
        let partition = self.agreed(topic)?;
        let leader = partition.leader.filter(|id| !self.away.contains(id));
        self.reach(leader.ok_or(format!("{partition:?}"))?)
    }
}

fn retriable(code: ErrorCode) -> String {
    assert!(code.is_retriable(), "a client would give up on {code}");
    code.to_string()
}
