//! Sends that end early through no fault of the disk: the client left, or the segment did.

use larch_tests::Transport::{self, Plain, Tls};
use larch_tests::{Broker, wait_until};

use crate::faultfs::{Fault, Op};
use crate::observe::Observe;
use crate::reads::held_reread;
use crate::records::*;
use crate::rig::{Reads, Rig, SEGMENTS, SICK, WELL};

fn killed_consumers_cost_no_read(transport: Transport) {
    Reads::each(|reads| {
        let rig =
            Rig::setup().reads(reads).env("RUST_LOG", "info,larch_broker::net=debug").filled();
        // A warm file on a real disk is sent by the runtime, and one on FUSE by a reader thread.
        append(&rig.larch, WELL, 0..RECORDS);
        // Each fetch that is verified reads all of its megabytes, though its client takes few.
        for wave in 0..if reads == Reads::Verified { 2 } else { 18 } {
            let start = |n: usize| {
                let mut fetching = Fetching::start(&rig.larch, transport, [SICK, WELL][n % 2], 0);
                if wave % 2 == 0 {
                    // While this waits its turn the broker reads no further, so it is the send that
                    // finds the client gone.
                    send_batch(&mut fetching.0, "absent", batch_for(0..1));
                }
                fetching
            };
            // Closing with bytes unread resets the connection, as the death of a process does.
            (0..10).map(start).collect::<Vec<_>>().iter().for_each(Fetching::wait_begun);
        }
        wait_until("the connections to end", || {
            rig.larch.metric("larch_connections", &[]) == Some(0.0)
        });

        rig.assert_stays_online();
        for name in ["larch_log_dir_rereads_total", "larch_log_dir_reread_bytes_total"] {
            assert_eq!(rig.larch.metric(name, &[]), Some(0.0), "{name}");
        }
        assert_eq!(rig.larch.logged("WARN"), [""; 0]);
        let failed_sends =
            rig.larch.logged("DEBUG").into_iter().filter(|it| it.contains("cannot send"));
        assert!(failed_sends.count() > 0, "no send met a dead socket");
        assert_eq!(holes(&rig.larch, transport, SICK, 0..RECORDS), []);
    });
}

#[test]
fn epipe_or_econnreset_from_sendfile_is_a_disconnect() {
    killed_consumers_cost_no_read(Plain);
}

#[test]
fn a_socket_error_on_tls_is_a_disconnect() {
    killed_consumers_cost_no_read(Tls);
}

#[derive(Clone, Copy, Debug)]
enum Removal {
    Delete,
    Trim,
}

fn remove_the_first_segment(rig: &Rig, removal: Removal) {
    match removal {
        Removal::Delete => delete_topic(&rig.larch, SICK),
        Removal::Trim => {
            assert_eq!(rig.larch.connect().delete_records(SICK, 0, RECORDS), Ok(RECORDS))
        }
    }
    wait_until("the segment to go", || !rig.disk.backing(rig.segment(0)).exists());
}

#[test]
fn deleting_or_trimming_a_segment_under_slow_consumers_offlines_nothing() {
    Reads::each(|reads| {
        for removal in [Removal::Delete, Removal::Trim] {
            let rig = Rig::setup().reads(reads).filled();
            let fetches =
                Transport::BOTH.map(|transport| Fetching::start(&rig.larch, transport, SICK, 0));
            fetches.iter().for_each(Fetching::wait_begun);
            remove_the_first_segment(&rig, removal);
            for outcome in fetches.map(Fetching::finish) {
                assert!(matches!(outcome, Ok(_) | Err(Refused::CutShort)), "{outcome:?}");
            }
            rig.assert_stays_online();
            assert_eq!(rig.metric("rereads_total"), 0);
        }
    });
}

#[test]
fn a_failed_send_of_a_segment_that_was_deleted_or_trimmed_meanwhile_counts_for_nothing() {
    Reads::each(|reads| {
        for removal in [Removal::Delete, Removal::Trim] {
            let rig = Rig::setup().reads(reads).filled();
            let hang = rig.disk.inject(Fault::hang(Op::READS, SEGMENTS));
            let fetches =
                Transport::BOTH.map(|transport| Fetching::start(&rig.larch, transport, SICK, 0));
            wait_until("both sends to be held", || rig.disk.held(hang) == 2);
            remove_the_first_segment(&rig, removal);
            rig.disk.inject(Fault::eio(Op::READS, "*.log"));
            rig.disk.clear(hang);
            for outcome in fetches.map(Fetching::finish) {
                assert_eq!(outcome.unwrap_err() == Refused::CutShort, reads == Reads::Unverified);
            }
            rig.assert_stays_online();
            assert_eq!(rig.metric("rereads_total"), 0);
        }
    });
}

#[test]
fn a_failed_reread_of_a_segment_that_was_deleted_or_trimmed_meanwhile_counts_for_nothing() {
    Reads::each(|reads| {
        for removal in [Removal::Delete, Removal::Trim] {
            let rig = Rig::setup().reads(reads).filled();
            let reread = held_reread(&rig, reads);
            remove_the_first_segment(&rig, removal);
            let failure = rig.disk.inject(Fault::eio(Op::READS, "*.log"));
            rig.disk.clear(reread);
            assert_eq!(rig.disk.hits(failure), 1);
            rig.assert_stays_online();
        }
    });
}
