//! What the cluster's tests share.

use larch_protocol::admin::Cluster as Status;
use larch_protocol::wire::create_topics_request::CreatableReplicaAssignment;
use larch_protocol::wire::{CreateTopicsRequest, RequestResponsePair};
use larch_protocol::{ErrorCode, message};
pub use larch_tests::UNHURRIED;
use larch_tests::raw::request;
pub use larch_tests::tools::*;
use larch_tests::{Broker, Cluster, Larch, Run, Transport, wait_for_ok, wait_until};

pub fn plain(node: &Larch) -> String {
    node.address(Transport::Plain)
}

/// Sends `request` until its error `code` is not retriable, and asserts success. A try that timed
/// out may have taken effect, after which `repeated` is a success too.
#[track_caller]
pub fn change<R: RequestResponsePair>(
    via: &Larch,
    (request, version): (&R, i16),
    repeated: ErrorCode,
    code: impl Fn(&R::Response) -> i16,
) -> R::Response {
    let mut tries = 0;
    let (code, reply) = wait_for_ok(R::NAME, || {
        tries += 1;
        let reply = via.connect().call(request, version);
        let code = ErrorCode(code(&reply));
        if code.is_retriable() && code != repeated {
            Err(code.to_string())
        } else {
            Ok((code, reply))
        }
    });
    assert!(code == ErrorCode::NONE || tries > 1 && code == repeated, "{}: {code}", R::NAME);
    reply
}

#[track_caller]
pub fn create(via: &Larch, request: &CreateTopicsRequest) {
    change(via, (request, 7), ErrorCode::TOPIC_ALREADY_EXISTS, |it| it.topics[0].error_code);
}

/// Creates a topic with a partition on each of the nodes `homes`, in that order.
#[track_caller]
pub fn create_on(via: &Larch, topic: &str, homes: &[i32]) {
    let place = |(partition_index, &home)| {
        message!(CreatableReplicaAssignment { partition_index, broker_ids: vec![home] })
    };
    let mut request = request::create_topic(topic, -1, &[]);
    request.topics[0].assignments = (0..).zip(homes).map(place).collect();
    create(via, &request);
    wait_leaders(via, topic, homes);
}

/// Writes the lines `text` to a partition.
#[track_caller]
pub fn write(via: &Larch, topic: &str, partition: i32, text: &str) {
    let args = format!("-t {topic} -p {partition}");
    client("larch-producer", &plain(via), &args).run_with(text).success();
}

#[track_caller]
pub fn read(via: &Larch, topic: &str, partition: i32) -> String {
    let args = format!("-t {topic} -p {partition} -e");
    client("larch-consumer", &plain(via), &args).run().success().text()
}

/// A topic whose partition `n - 1` is on node `n`, and holds one record.
pub const SPREAD: &str = "spread";

/// Three voters with the topic [`SPREAD`].
#[track_caller]
pub fn three_with_records() -> Cluster {
    let cluster = Cluster::start(3);
    fill(&cluster);
    cluster
}

/// Creates [`SPREAD`], and waits until every node knows of it.
#[track_caller]
pub fn fill(cluster: &Cluster) {
    create_on(&cluster[1], SPREAD, &cluster.ids());
    for id in cluster.ids() {
        wait_leaders(&cluster[id], SPREAD, &cluster.ids());
        write(&cluster[id], SPREAD, id - 1, &format!("on {id}\n"));
    }
}

/// Asserts that the partition of [`SPREAD`] on node `home` has its record, and takes another.
#[track_caller]
pub fn assert_serves(via: &Larch, home: i32) {
    write(via, SPREAD, home - 1, "again\n");
    assert_eq!(read(via, SPREAD, home - 1), format!("on {home}\nagain\n"));
}

/// Waits until Metadata names these leaders, with -1 for none.
#[track_caller]
pub fn wait_leaders(via: &Larch, topic: &str, expected: &[i32]) {
    wait_for_ok(&format!("{topic} to be led by {expected:?}"), || {
        let reply = via.connect().call(&request::metadata(&[topic], false), 12);
        let leaders = Vec::from_iter(reply.topics[0].partitions.iter().map(|it| it.leader_id));
        if leaders == expected { Ok(()) } else { Err(format!("{leaders:?}")) }
    });
}

/// Waits until Metadata lists just these nodes, each at its own port.
#[track_caller]
pub fn wait_listed(cluster: &Cluster, via: i32, ids: &[i32]) {
    let expected = Vec::from_iter(ids.iter().map(|&id| (id, plain(&cluster[id]))));
    wait_for_ok(&format!("node {via} to list {expected:?}"), || {
        let brokers = cluster[via].connect().call(&request::metadata(&[], false), 12).brokers;
        let listed = brokers.iter().map(|it| (it.node_id, format!("{}:{}", it.host, it.port)));
        let mut listed = Vec::from_iter(listed);
        listed.sort();
        if listed == expected { Ok(()) } else { Err(format!("{listed:?}")) }
    });
}

/// Waits until the other nodes have dropped node `gone` and its partition of [`SPREAD`].
#[track_caller]
pub fn wait_fenced(cluster: &Cluster, gone: i32) {
    let leaders = cluster.ids().into_iter().map(|id| if id == gone { -1 } else { id });
    for via in cluster.others(gone) {
        wait_listed(cluster, via, &cluster.others(gone));
        wait_leaders(&cluster[via], SPREAD, &Vec::from_iter(leaders.clone()));
    }
}

pub fn voters(status: &Status) -> Vec<i32> {
    status.nodes.iter().filter(|node| node.voter).map(|node| node.id.to_wire()).collect()
}

/// As [`wait_logged`], for whichever node of a cluster.
#[track_caller]
pub fn wait_any_logged(cluster: &Cluster, phrases: &[&str]) {
    wait_until(&format!("a node to log {phrases:?}"), || {
        cluster.ids().into_iter().any(|id| cluster[id].has_logged(phrases))
    });
}
