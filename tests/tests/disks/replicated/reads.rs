//! Reads of the tail of a leader's segment begin to fail, for a consumer or for a follower, with
//! reads verified and without.

use larch_tests::Transport::{self, Plain, Tls};
use larch_tests::raw::headers_in;
use larch_tests::tools::kcat;
use larch_tests::{ClusterBuilder, Run, wait_until};

use super::{Trio, three};
use crate::faultfs::{Fault, Op, RuleId};
use crate::observe::Observe;
use crate::records::{fetch, value};
use crate::rig::{Reads, SEGMENTS, SICK};

const PAGE_BYTES: u64 = 4096;
/// They take kcat three fetches.
const RECORDS: i64 = 5000;

#[derive(Clone, Copy, PartialEq)]
enum Error {
    Lasting,
    /// It is gone on the next read.
    Passing,
}

fn unscrubbed(reads: Reads) -> ClusterBuilder {
    three().toml(&reads.toml()).each(|node| node.env("LARCH_HEALTH__SCRUB_INTERVAL", "never"))
}

/// Fails reads of the last whole page of the leader's segment.
fn fail_the_tail(trio: &Trio, reads: Reads, transport: Transport, error: Error) -> RuleId {
    let segment = trio.disk.backing(&trio.cluster[1].segments(SICK, 0)[0]);
    let end = segment.metadata().unwrap().len() / PAGE_BYTES * PAGE_BYTES;
    let fault = match (error, reads.first_call(transport)) {
        (Error::Lasting, _) => Fault::eio(Op::READS, SEGMENTS),
        // The `sendfile` that comes back short at the page takes two, and so does the one that fails.
        (Error::Passing, Op::Send) => Fault::eio(&[Op::Send], SEGMENTS).times(4),
        (Error::Passing, op) => Fault::eio(&[op], SEGMENTS).times(1),
    };
    trio.disk.inject(fault.range(end - PAGE_BYTES..end))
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
    Reads::each(|reads| {
        let trio = Trio::start(unscrubbed(reads));
        trio.cluster.append(SICK, 1..RECORDS);
        let before = trio.cluster.wait_all_in_sync(SICK);
        assert_eq!(before.leader, Some(1));
        fail_the_tail(&trio, reads, transport, error);

        let mut consumer = kcat(&trio.cluster, transport, &format!("-C -t {SICK} -c {RECORDS}"));
        let printed = consumer.args(["-f", "%o %s\n"]).run().success().text();
        let expected = (0..RECORDS).map(|offset| format!("{offset} {}", value(offset)));
        assert!(printed.lines().eq(expected), "{} lines, or a wrong one", printed.lines().count());
        assert_judged(&trio, transport, error, before.leader_epoch);
        trio.cluster.append(SICK, RECORDS..RECORDS + 1);
    });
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
    Reads::each(|reads| {
        let builder = unscrubbed(reads);
        let mut trio = Trio::start(if transport == Tls { builder.tls() } else { builder });
        trio.cluster[3].stop();
        trio.cluster.append(SICK, 1..2000);
        let before = trio.cluster.wait_in_sync(SICK, &[1, 2]);
        fail_the_tail(&trio, reads, transport, error);

        trio.cluster[3].restart();
        assert_judged(&trio, transport, error, before.leader_epoch);
        trio.cluster.elect(SICK, 3);
        assert_eq!(trio.cluster.read(SICK), 0..2000);
    });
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

#[test]
fn a_bad_sector_is_repaired_from_a_replica_once_its_directory_returns() {
    let trio = Trio::start(unscrubbed(Reads::Verified));
    let (cluster, node) = (&trio.cluster, &trio.cluster[1]);
    cluster.append(SICK, 1..2001);
    let sector = fail_the_tail(&trio, Reads::Verified, Tls, Error::Lasting);
    assert_eq!(fetch(node, Tls, SICK, 0), Reads::Verified.refusal());
    trio.wait_given_up("read");

    node.dir_online(&trio.disk.path()).success();
    let repaired_bytes = || node.metric("larch_repaired_bytes_total", &[]).unwrap() as usize;
    wait_until("the repair", || repaired_bytes() > 0);
    // The fault goes by the file's name, where a disk's would have stayed with the old file.
    trio.disk.clear(sector);
    assert_eq!(repaired_bytes(), headers_in(&cluster.stored(2, SICK)).last().unwrap().batch_bytes);
    cluster.elect(SICK, 1);
    cluster.assert_replicas_hold(SICK, 0..2001);
    assert_eq!(node.metric("larch_damaged_ranges", &[]), Some(0.0));
    assert_eq!((trio.metric("online"), trio.metric("failures_total")), (1, 1));
}
