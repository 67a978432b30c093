//! A consumer that names its rack reads from a follower there.

use larch_protocol::ErrorCode;
use larch_protocol::wire::FetchRequest;
use larch_tests::raw::{batch, records_in, request};
use larch_tests::tools::kcat;
use larch_tests::{Broker, Cluster, Run, Transport, UNHURRIED, wait_until};

use crate::support::*;

/// Each broker is in a rack of its own. A leads, and has ten records.
fn racked() -> Cluster {
    let mut cluster = apart(3).toml(NO_LAG_LIMIT).toml(UNHURRIED).prepare();
    for id in [A, B, C] {
        cluster[id].reconfigure(|node| node.env("LARCH_RACK", &format!("rack-{id}")));
    }
    let cluster = cluster.started();
    cluster.create_on(T, &[A, B, C], &[]);
    cluster.append(T, 0..10);
    cluster
}

fn from_rack(rack: i32, offset: i64) -> FetchRequest {
    let mut fetch = request::fetch(T, [(0, offset)]);
    fetch.rack_id = format!("rack-{rack}").into();
    fetch
}

/// The error, the replica to go to, and how many records came.
fn ask(cluster: &Cluster, node: i32, fetch: &FetchRequest) -> (ErrorCode, i32, usize) {
    let reply = cluster[node].connect().call(fetch, 12);
    let reply = &reply.responses[0].partitions[0];
    let count = records_in(reply.records.as_deref().unwrap()).len();
    (ErrorCode(reply.error_code), reply.preferred_read_replica, count)
}

#[test]
fn a_follower_in_the_consumers_rack_serves_what_is_committed_for_as_long_as_it_is_in_sync() {
    let (mut cluster, fine) = (racked(), ErrorCode::NONE);
    assert_eq!(ask(&cluster, A, &from_rack(B, 0)), (fine, B, 0));
    assert_eq!(ask(&cluster, A, &from_rack(A, 0)), (fine, -1, 10));
    assert_eq!(ask(&cluster, A, &from_rack(9, 0)), (fine, -1, 10));
    wait_until("the follower to serve them", || {
        ask(&cluster, B, &from_rack(B, 0)) == (fine, -1, 10)
    });
    let not_here = ErrorCode::NOT_LEADER_OR_FOLLOWER;
    assert_eq!(ask(&cluster, B, &request::fetch(T, [(0, 0)])).0, not_here);
    assert_eq!(ask(&cluster, B, &from_rack(B, 99)).0, not_here, "only the leader can judge it");

    cluster.cut(A, C);
    write_uncommitted(&cluster, A, batch(["later"]), 10);
    wait_copied(&cluster, A, B);
    assert_eq!(ask(&cluster, B, &from_rack(B, 10)), (fine, -1, 0));
    let (mut waiting, mut fetch) = (cluster[B].connect(), from_rack(B, 10));
    fetch.max_wait_ms = i32::MAX;
    waiting.send(&fetch, 12);
    cluster.mend(A, C);
    let reply = waiting.receive::<FetchRequest>();
    assert_eq!(records_in(reply.responses[0].partitions[0].records.as_deref().unwrap()).len(), 1);

    cluster[B].stop();
    wait_until("the leader to serve that rack itself", || {
        ask(&cluster, A, &from_rack(B, 0)) == (fine, -1, 11)
    });
}

#[test]
fn kcat_reads_from_its_own_rack() {
    let cluster = racked();
    let sent =
        |id: i32| cluster[id].metric("larch_fetch_bytes_total", &[("path", "sendfile")]).unwrap();
    let flags = format!(r"-C -t {T} -o beginning -c 10 -f %o\n -X client.rack=rack-{C}");
    let output = kcat(&cluster[A], Transport::Plain, &flags).run().success();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "0\n1\n2\n3\n4\n5\n6\n7\n8\n9\n");
    assert!(sent(C) > 0.0 && sent(B) == 0.0);
}
