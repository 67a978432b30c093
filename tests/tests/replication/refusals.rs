//! Followers that do not belong, each refused with a line that names the cause.

use std::io::Write;

use larch_protocol::{ClusterId, DirId, TopicId};
use larch_tests::raw::{Connection, numbered, request};
use larch_tests::tools::wait_logged;
use larch_tests::{Broker, Cluster, UNHURRIED};
use serde::Serialize;

use crate::support::*;

/// What a follower sends first.
const GREETING: &[u8] = b"LRCP\x01\x01";
/// Later than any broker epoch here, as from a follower whose metadata is ahead of the leader's.
const FRESH: u64 = 1000;

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

fn message(fields: &impl Serialize) -> Vec<u8> {
    framed(&postcard::to_extend(fields, Vec::new()).unwrap())
}

/// The greeting and first message of node C, in a broker epoch, to a leader.
fn hello(cluster: ClusterId, epoch: u64, leader: i32) -> Vec<u8> {
    let fields = (cluster, (C as u32, epoch), leader as u32, DirId::random(), 1u32 << 20);
    [GREETING, &message(&fields)].concat()
}

fn send_to_a(cluster: &Cluster, bytes: &[u8]) -> Connection {
    let mut connection = Connection::open(&cluster[A].peer_address(), None).unwrap();
    connection.write_all(bytes).unwrap();
    connection
}

#[test]
fn a_stranger_a_stale_broker_and_a_malformed_message_are_refused_on_the_cluster_listener() {
    let mut cluster = apart(3).start();
    cluster.create_on(T, &[A, B, C], &[]);
    // Four registrations came before this one.
    cluster[C].restart();
    cluster.wait_all_in_sync(T);
    let (ours, theirs) = (cluster.wait_whole().id.parse().unwrap(), ClusterId::random());
    let welcome = hello(ours, FRESH, A);
    let padded = framed(&[&welcome[GREETING.len() + 4..], &[0]].concat());

    for (bytes, cause, is_told) in [
        (hello(theirs, FRESH, A), &*format!("another cluster, {theirs}"), true),
        (hello(ours, 4, A), "stale broker epoch 4", true),
        (hello(ours, FRESH, B), "wants broker 3", true),
        (b"LRCP\x01\x63".into(), "version 99", false),
        ([GREETING, &framed(b"\xff")].concat(), "malformed peer message", false),
        ([GREETING, &padded].concat(), "bytes follow its end", false),
        ([GREETING, &[0x7f; 4]].concat(), "over the limit", false),
        // A list of positions that claims to have 2^56 of them.
        (
            [welcome.clone(), framed(b"\x80\x80\x80\x80\x80\x80\x80\x80\x01")].concat(),
            "malformed",
            false,
        ),
    ] {
        let mut connection = send_to_a(&cluster, &bytes);
        let reply = connection.wait_closed();
        assert_eq!(String::from_utf8_lossy(&reply).contains(cause), is_told, "{cause}");
        let peer = connection.socket().local_addr().unwrap().to_string();
        wait_logged(&cluster[A], &["closing the connection", cause, &peer]);
    }
    cluster.append(T, 0..10);
    cluster.assert_replicas_hold(T, 0..10);
}

#[test]
fn a_position_from_an_earlier_leader_epoch_is_refused_and_commits_nothing() {
    let cluster = apart(3).toml(UNHURRIED).toml(NO_LAG_LIMIT).start();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    let stale = cluster.wait_all_in_sync(T).leader_epoch as u32;
    cluster.elect(T, B);
    cluster.elect(T, A);
    cluster.append(T, 10..20);
    let current = cluster.wait_all_in_sync(T).leader_epoch as u32;
    cluster.cut(A, C);
    write_uncommitted(&cluster, A, numbered::batch(20..30), 20);
    wait_copied(&cluster, A, B);

    let topic = cluster[A].connect().call(&request::metadata(&[T], false), 12).topics[0].topic_id;
    let (serial, start, end, has_room, joining) = (1000u64, 0u64, 30u64, true, None::<u32>);
    let position = (stale, serial, start, end, end, Some(current), start, has_room, joining);
    let positions = vec![((TopicId::from_wire(topic).unwrap(), 0u32), Some(position))];
    let greeting = hello(cluster.wait_whole().id.parse().unwrap(), FRESH, A);
    let mut connection = send_to_a(&cluster, &[greeting, message(&positions)].concat());
    wait_logged(
        &cluster[A],
        &[&format!("follower {C}"), &format!("leader epoch {stale} is stale")],
    );
    connection.finish_sending();
    connection.wait_closed();
    assert_eq!(cluster.read(T), 0..20);
}

#[test]
fn a_follower_is_refused_on_a_listener_for_clients() {
    let cluster = Cluster::start(1);
    let mut connection = cluster[1].connect();
    connection.write_all(&hello(cluster.wait_whole().id.parse().unwrap(), FRESH, 1)).unwrap();
    assert_eq!(connection.wait_closed(), b"");
    wait_logged(&cluster[1], &["it is a peer", "for clients"]);
}
