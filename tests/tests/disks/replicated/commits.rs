//! A group's coordinator dies, or loses its disk, while offsets are being committed.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use larch_protocol::wire::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use larch_protocol::wire::{FindCoordinatorRequest, OffsetCommitRequest, OffsetFetchRequest};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::Connection;
use larch_tests::tools::{admin, client, json};
use larch_tests::{Broker, Cluster, Process, Transport, wait_for_ok, wait_until};

use super::three;
use crate::faultfs::{Fault, FaultFs, Op};

const TOPIC: &str = "t";
/// Each commit is for the next of them, so that no later one can hide the loss of an earlier.
const PARTITIONS: i64 = 16;

/// The coordinator's id and address, as the broker at `via` knows them.
fn find(via: &str, group: &str) -> Result<(i32, String), String> {
    let request = message!(FindCoordinatorRequest { key: group.into() });
    let reply = Connection::open(via, None).and_then(|mut it| it.try_call(&request, 3));
    let reply = reply.map_err(|cause| cause.to_string())?;
    match ErrorCode(reply.error_code) {
        ErrorCode::NONE => Ok((reply.node_id, format!("{}:{}", reply.host.as_str(), reply.port))),
        code => Err(code.to_string()),
    }
}

fn commit(to: &mut Connection, group: &str, number: i64) -> bool {
    let partition = message!(OffsetCommitRequestPartition {
        partition_index: (number % PARTITIONS) as i32,
        committed_offset: number,
    });
    let topic =
        message!(OffsetCommitRequestTopic { name: TOPIC.into(), partitions: vec![partition] });
    let request = message!(OffsetCommitRequest { group_id: group.into(), topics: vec![topic] });
    to.try_call(&request, 8).is_ok_and(|reply| reply.topics[0].partitions[0].error_code == 0)
}

fn committed(via: &str, group: &str) -> Result<Vec<i64>, String> {
    let request = message!(OffsetFetchRequest { group_id: group.into(), topics: None });
    let reply =
        Connection::open(&find(via, group)?.1, None).and_then(|mut it| it.try_call(&request, 7));
    let reply = reply.map_err(|cause| cause.to_string())?;
    let partitions = reply.topics.iter().flat_map(|topic| &topic.partitions);
    match ErrorCode(reply.error_code) {
        ErrorCode::NONE => Ok(partitions.map(|it| it.committed_offset).collect()),
        code => Err(code.to_string()),
    }
}

/// Commits rising numbers until told to stop. After each failure it checks that the last round of
/// acknowledged ones is all there, before it goes on.
fn keep_committing(via: &str, group: &str, next: &AtomicI64, stop: &AtomicBool) {
    while !stop.load(SeqCst) {
        let mut coordinator = wait_for_ok("the coordinator to serve", || {
            let (offsets, next) = (committed(via, group)?, next.load(SeqCst));
            for number in (next - PARTITIONS).max(0)..next {
                // The one that failed may have been stored, in the place of the oldest.
                let is_kept = offsets.contains(&number) || offsets.contains(&(number + PARTITIONS));
                assert!(is_kept, "{number} was acknowledged, and the group has {offsets:?}");
            }
            Connection::open(&find(via, group)?.1, None).map_err(|cause| cause.to_string())
        });
        while !stop.load(SeqCst) && commit(&mut coordinator, group, next.load(SeqCst)) {
            next.fetch_add(1, SeqCst);
        }
    }
}

/// Ends the commits even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn strike_during_commits(strike: impl FnOnce(&mut Cluster, &FaultFs)) {
    let (disk, mut cluster) = (FaultFs::mount(), three().prepare());
    cluster[1].reconfigure(|node| node.log_dirs([disk.path()]));
    let mut cluster = cluster.started();
    let via = cluster[2].address(Transport::Plain);
    admin(&cluster[2], &format!("topic create {TOPIC} -p {PARTITIONS}")).success();
    let mut names = (0..200).map(|n| format!("group-{n}"));
    let mut on_node_1 = || {
        let is_there = |name: &String| wait_for_ok("a coordinator", || find(&via, name)).0 == 1;
        names.find(is_there).expect("node 1 coordinates some groups")
    };
    let (committing, consuming) = (on_node_1(), on_node_1());
    let wait_settled = |cluster: &Cluster, members: usize| {
        wait_until(&format!("the group to settle with {members}"), || {
            let output = admin(&cluster[2], &format!("group describe {consuming} --json"));
            let group = output.status.success().then(|| json(&output));
            group.is_some_and(|it| {
                it["state"] == "Stable" && it["members"].as_array().unwrap().len() == members
            })
        });
    };
    let member = || {
        Process::spawn(&mut client("larch-consumer", &via, &format!("-t {TOPIC} -G {consuming}")))
    };
    let mut members = vec![member(), member()];
    wait_settled(&cluster, 2);

    let (next, stop) = (AtomicI64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let (_stop, committer) =
            (Stop(&stop), scope.spawn(|| keep_committing(&via, &committing, &next, &stop)));
        let wait_commits = || {
            let enough = next.load(SeqCst) + 3 * PARTITIONS;
            wait_until("more commits", || next.load(SeqCst) > enough || committer.is_finished());
        };
        wait_commits();
        strike(&mut cluster, &disk);
        wait_until("another coordinator", || find(&via, &committing).is_ok_and(|(id, _)| id != 1));
        wait_commits();
    });
    members.push(member());
    wait_settled(&cluster, 3);
}

#[test]
fn no_acknowledged_commit_is_lost_when_the_coordinator_is_killed() {
    strike_during_commits(|cluster, _| cluster[1].kill());
}

#[test]
fn no_acknowledged_commit_is_lost_when_the_coordinators_disk_fails() {
    strike_during_commits(|_, disk| {
        disk.wait_hit(disk.inject(Fault::eio(&[Op::Sync], "__consumer_offsets-*/*.log|journal/*")));
    });
}
