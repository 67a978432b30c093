//! Callers that do not belong, each refused with a line that names the cause.

use std::io::Write;

use larch_tests::raw::{Connection, request};
use larch_tests::{Cluster, Larch};

use crate::support::*;

/// What a peer sends first.
const GREETING: &[u8] = b"LRCP\x00\x01";

#[test]
fn a_node_of_another_cluster_is_refused() {
    let mut cluster = Cluster::start(3);
    let id = cluster.wait_whole().id;
    create_on(&cluster[1], "ours", &[1, 2]);
    let mut other = Cluster::start(3);
    create_on(&other[3], "theirs", &[3]);
    let other_id = other.wait_whole().id;
    (1..=3).for_each(|id| other[id].kill());

    // Node 3 comes back with the disks of the other cluster's node 3.
    cluster[3].kill();
    let (metadata_dir, log_dirs) = (other[3].metadata_dir(), other[3].log_dirs());
    cluster[3].reconfigure(|node| node.metadata_dir(metadata_dir).log_dirs(log_dirs));
    cluster[3].launch();
    cluster[3].wait().exited(1).complains(&[&id, &other_id]);
    wait_any_logged(&cluster, &["refused node 3", "another cluster", &other_id]);
    wait_listed(&cluster, 1, &[1, 2]);
    assert!(!cluster[3].was_ready());
    let topics = json(&admin(&cluster[1], "topic list -J").success());
    assert_eq!(Vec::from_iter(topics.as_array().unwrap().iter().map(|it| &it["name"])), ["ours"]);
}

#[test]
fn a_second_node_with_a_live_nodes_id_is_refused() {
    // An empty node may take the id of one that is fenced, even by a slow moment.
    let cluster = Cluster::builder(3).each(|node| node.toml(UNHURRIED)).start();
    fill(&cluster);
    let mut twin = cluster.newcomer().node_id(2).prepare();
    twin.launch();
    twin.wait().exited(1).complains(&["id 2", &cluster[2].peer_address()]);
    assert!(!twin.was_ready());

    assert_eq!(cluster.wait_whole().nodes[1].address, cluster[2].peer_address());
    wait_listed(&cluster, 1, &[1, 2, 3]);
    assert_serves(&cluster[1], 2);
}

#[test]
fn what_is_no_peer_message_is_refused_on_the_cluster_listener() {
    let cluster = Cluster::start(1);
    let node = &cluster[1];
    let framed = |length: u32, body: &[u8]| [GREETING, &length.to_be_bytes(), body].concat();
    let kafka = larch_tests::raw::encode(1, &request::metadata(&[], false), 12);
    for (bytes, cause) in [
        (kafka, "this is the cluster listener"),
        (b"\x16\x03\x01\x02\x00\x01".to_vec(), "speaks TLS"),
        (b"LRCP\x00\x63".to_vec(), "version 99"),
        (framed(u32::MAX, b""), "over the limit"),
        (framed(100, b"short"), "in the middle of a peer message"),
        (framed(4, b"\x00\x01\xff\xff"), "malformed"),
        (framed(2, b"\x00\x62"), "version 98"),
    ] {
        let mut connection = Connection::open(&node.peer_address(), None).unwrap();
        connection.write_all(&bytes).unwrap();
        connection.finish_sending();
        assert_eq!(connection.wait_closed(), b"", "{cause}");
        wait_logged(node, &["closing the connection", cause]);
    }
    create_on(node, "unharmed", &[1]);
}

#[test]
fn a_peer_is_refused_on_a_listener_for_clients() {
    let larch = Larch::start();
    let mut misled =
        Larch::builder().node_id(2).voters(&[format!("1@{}", plain(&larch))]).prepare();
    misled.launch();
    wait_logged(&larch, &["it is a peer", "for clients"]);
    assert!(!misled.was_ready());
}
