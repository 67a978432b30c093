//! Reads of the tail of a leader's segment begin to fail, for a consumer or for a follower.

use larch_tests::Transport::{self, Plain, Tls};
use larch_tests::tools::kcat;
use larch_tests::{Run, wait_until};

use super::{Trio, three};
use crate::faultfs::{Fault, Op};
use crate::observe::Observe;
use crate::records::{RECORDS, value};
use crate::rig::{SEGMENTS, SICK};

const PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Error {
    Lasting,
    /// It is gone on the next read.
    Passing,
}

/// Fails reads of the last whole page of the leader's segment.
fn fail_the_tail(trio: &Trio, transport: Transport, error: Error) {
    let segment = trio.disk.backing(&trio.cluster[1].segments(SICK, 0)[0]);
    let end = segment.metadata().unwrap().len() / PAGE_BYTES * PAGE_BYTES;
    let fault = match (error, transport) {
        (Error::Lasting, _) => Fault::eio(Op::READS, SEGMENTS),
        (Error::Passing, Tls) => Fault::eio(&[Op::Read], SEGMENTS).times(1),
        // The `sendfile` that comes back short at the page takes two, and so does the one that fails.
        (Error::Passing, Plain) => Fault::eio(&[Op::Send], SEGMENTS).times(4),
    };
    trio.disk.inject(fault.range(end - PAGE_BYTES..end));
}

/// Asserts the verdict on a failure that a send over `transport` has met.
#[track_caller]
fn assert_judged(trio: &Trio, transport: Transport, error: Error, epoch: i32) {
    if (transport, error) == (Plain, Error::Passing) {
        wait_until("the re-read to succeed", || trio.metric("reread_bytes_total") > 0);
        let partition = trio.cluster.wait_all_in_sync(SICK);
        assert_eq!((partition.leader, partition.leader_epoch), (Some(1), epoch));
        assert_eq!((trio.metric("online"), trio.metric("failures_total")), (1, 0));
        trio.cluster[1].assert_no_errors();
    } else {
        trio.wait_given_up("read");
    }
    assert_eq!(trio.metric("rereads_total"), u64::from(transport == Plain));
}

fn a_consumer_meets(error: Error, transport: Transport) {
    let trio = Trio::start(three());
    trio.cluster.append(SICK, 1..RECORDS);
    let before = trio.cluster.wait_all_in_sync(SICK);
    assert_eq!(before.leader, Some(1));
    fail_the_tail(&trio, transport, error);

    let mut consumer = kcat(&trio.cluster, transport, &format!("-C -t {SICK} -c {RECORDS}"));
    let printed = consumer.args(["-f", "%o %s\n"]).run().success().text();
    let expected = (0..RECORDS).map(|offset| format!("{offset} {}", value(offset)));
    assert!(printed.lines().eq(expected), "{} lines, or a wrong one", printed.lines().count());
    assert_judged(&trio, transport, error, before.leader_epoch);
    trio.cluster.append(SICK, RECORDS..RECORDS + 1);
}

#[test]
fn a_lasting_error_on_plaintext_moves_the_leader_and_kcat_reads_each_record_once() {
    a_consumer_meets(Error::Lasting, Plain);
}

#[test]
fn a_lasting_error_on_tls_moves_the_leader_and_kcat_reads_each_record_once() {
    a_consumer_meets(Error::Lasting, Tls);
}

#[test]
fn a_passing_error_on_plaintext_moves_no_leader_and_kcat_reads_each_record_once() {
    a_consumer_meets(Error::Passing, Plain);
}

#[test]
fn a_passing_error_on_tls_moves_the_leader_and_kcat_reads_each_record_once() {
    a_consumer_meets(Error::Passing, Tls);
}

/// Node 3 comes back, and must fetch the tail over the cluster listener's `transport`.
fn a_follower_meets(error: Error, transport: Transport) {
    let mut trio = Trio::start(if transport == Tls { three().tls() } else { three() });
    trio.cluster[3].stop();
    trio.cluster.append(SICK, 1..2000);
    let before = trio.cluster.wait_in_sync(SICK, &[1, 2]);
    fail_the_tail(&trio, transport, error);

    trio.cluster[3].restart();
    assert_judged(&trio, transport, error, before.leader_epoch);
    trio.cluster.elect(SICK, 3);
    assert_eq!(trio.cluster.read(SICK), 0..2000);
}

#[test]
fn a_lasting_error_that_a_follower_meets_on_plaintext_is_offline_after_a_reread() {
    a_follower_meets(Error::Lasting, Plain);
}

#[test]
fn a_lasting_error_that_a_follower_meets_on_tls_is_offline_at_once() {
    a_follower_meets(Error::Lasting, Tls);
}

#[test]
fn a_passing_error_that_a_follower_meets_on_plaintext_is_only_reread() {
    a_follower_meets(Error::Passing, Plain);
}

#[test]
fn a_passing_error_that_a_follower_meets_on_tls_is_offline_at_once() {
    a_follower_meets(Error::Passing, Tls);
}
