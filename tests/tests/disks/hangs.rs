//! A disk that stops answering stalls only its own partitions, for a bounded time and cost.

use std::fs;
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use larch_protocol::ErrorCode;
use larch_tests::Transport::{self, Plain, Tls};
use larch_tests::raw::{batch, encode, request};
use larch_tests::{Broker, Larch, wait_until, wait_within};

use crate::faultfs::{Fault, Op};
use crate::observe::status;
use crate::records::*;
use crate::rig::{Reads, Rig, SEGMENTS, SICK, Setup, WELL};

const IO_TIMEOUT: Duration = Duration::from_secs(2);

/// Holds calls of kind `op`, has `client` make one, and returns the client once it is offline.
fn goes_offline_in_time<T>(
    setup: Setup,
    op: Op,
    pattern: &str,
    client: impl FnOnce(&Larch) -> T,
) -> (Rig, T) {
    let mut rig = setup.filled();
    // Only now, so that a slow sync of the filling is not taken for a hang.
    rig.set_io_timeout(IO_TIMEOUT);
    let client = rig.while_the_other_serves(|| {
        let earliest = Instant::now();
        let hang = rig.disk.inject(Fault::hang(&[op], pattern));
        let client = client(&rig.larch);
        rig.disk.wait_hit(hang);
        let latest = Instant::now();
        rig.wait_state("offline");
        assert!(earliest.elapsed() > IO_TIMEOUT, "it was offline before io_timeout");
        assert!(latest.elapsed() < IO_TIMEOUT + Duration::from_secs(2), "{:?}", latest.elapsed());
        assert!(rig.wait_offline("hung").contains(rig.sick_dir().to_str().unwrap()));
        assert!(rig.disk.held(hang) > 0);
        client
    });
    (rig, client)
}

fn a_hung_produce_is_refused(op: Op) {
    let (_rig, mut producer) = goes_offline_in_time(Rig::setup(), op, SEGMENTS, |larch| {
        let mut producer = larch.connect();
        send_batch(&mut producer, SICK, batch_for(RECORDS..RECORDS + BATCH));
        producer
    });
    assert_eq!(acknowledgement(&mut producer), Err(ErrorCode::KAFKA_STORAGE_ERROR));
}

fn a_hung_fetch_is_ended(op: Op, transport: Transport) {
    Reads::each(|reads| {
        let (_rig, fetching) =
            goes_offline_in_time(Rig::setup().reads(reads), op, SEGMENTS, |larch| {
                Fetching::start(larch, transport, SICK, 0)
            });
        let refusal = if op == Op::Read { reads.refusal() } else { Err(Refused::CutShort) };
        assert_eq!(fetching.finish(), refusal);
    });
}

#[test]
fn a_write_that_outlasts_io_timeout_is_offline_as_hung() {
    a_hung_produce_is_refused(Op::Write);
}

#[test]
fn a_sync_that_outlasts_io_timeout_is_offline_as_hung() {
    a_hung_produce_is_refused(Op::Sync);
}

#[test]
fn a_read_that_outlasts_io_timeout_is_offline_as_hung() {
    a_hung_fetch_is_ended(Op::Read, Tls);
}

#[test]
fn a_sendfile_that_outlasts_io_timeout_is_offline_as_hung() {
    a_hung_fetch_is_ended(Op::Send, Plain);
}

#[test]
fn a_disk_that_hangs_with_no_client_is_offline_and_does_not_hold_up_a_stop() {
    let (mut rig, ()) = goes_offline_in_time(Rig::setup(), Op::Space, "", |_| ());
    rig.larch.stop();
}

#[test]
fn a_disk_that_hangs_during_a_stop_holds_it_up_only_until_io_timeout() {
    let mut rig = Rig::setup().start();
    rig.set_io_timeout(IO_TIMEOUT);
    append(&rig.larch, SICK, 0..BATCH);
    let hang = rig.disk.inject(Fault::hang(&[Op::Write, Op::Sync], "*"));
    rig.larch.stop();
    assert!(rig.disk.hits(hang) > 0);
    rig.disk.clear_all();
    rig.larch.restart();
    assert_serves(&rig.larch, SICK, 0..BATCH);
}

/// A broker with 32 MiB of buffers, all of whose calls on the sick disk hang for good.
fn hung_with_little_memory() -> Rig {
    let setup = Rig::setup().env("LARCH_LIMITS__BUFFER_MEMORY", "32MiB");
    let rig = setup.env("LARCH_LIMITS__REQUEST_BYTES", "4MiB").filled();
    rig.disk.inject(Fault::hang(Op::ANY, "*"));
    rig
}

/// A Produce of about a megabyte for the sick topic, which no timeout ends.
fn large_produce() -> Vec<u8> {
    let mut produce = request::produce(SICK, [(0, batch([vec![7; 1_000_000]]))]);
    produce.timeout_ms = 3_600_000;
    encode(1, &produce, 11)
}

#[test]
fn threads_and_memory_stay_bounded_while_clients_come_and_go_on_a_hung_disk() {
    let rig = hung_with_little_memory();
    let (threads, memory_kib) = (status(&rig.larch, "Threads"), status(&rig.larch, "VmRSS"));
    let produce = large_produce();
    let requests = || rig.larch.metric("larch_requests_total", &[]).unwrap();
    for wave in 0..40 {
        let before = requests();
        let clients = (0..8).map(|n| {
            let mut producer = rig.larch.connect();
            producer.write_all(&produce).unwrap();
            (producer, Fetching::start(&rig.larch, Transport::BOTH[n % 2], SICK, wave * BATCH))
        });
        let _giving_up = clients.collect::<Vec<_>>();
        wait_until("the requests to be read", || requests() >= before + 16.0);
    }

    let more_threads = status(&rig.larch, "Threads").saturating_sub(threads);
    let more_mib = status(&rig.larch, "VmRSS").saturating_sub(memory_kib) >> 10;
    assert!(more_threads <= 40, "640 clients cost {more_threads} threads");
    assert!(more_mib <= 64, "320 MB of requests and 320 fetches cost {more_mib} MiB");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", rig.larch.pid())).unwrap().count();
    assert!(descriptors < 100, "{descriptors} descriptors are held for clients that have left");
    assert_eq!(rig.state(), "online");
    append(&rig.larch, WELL, 0..RECORDS);
    assert_serves(&rig.larch, WELL, 0..RECORDS);
}

#[test]
fn producers_that_wait_for_a_hung_disk_leave_room_for_the_other_directory() {
    let rig = hung_with_little_memory();
    let produce = large_produce();
    let admitted = || rig.larch.metric("larch_produce_bytes_total", &[]).unwrap();
    let (before, mut producers) = (admitted(), [(); 8].map(|()| rig.larch.connect()));
    producers.iter_mut().for_each(|producer| producer.write_all(&produce).unwrap());
    wait_until("each producer to wait for the disk", || admitted() >= before + 8e6);
    thread::scope(|scope| {
        for producer in &mut producers {
            // Five in flight, as Kafka's producers have. The broker may stop reading sooner.
            producer.socket().set_write_timeout(Some(Duration::from_secs(1))).unwrap();
            scope.spawn(|| (1..5).all(|_| producer.write_all(&produce).is_ok()));
        }
    });
    // Long enough for the broker to read all that it is going to.
    wait_within(Duration::from_secs(1), || (admitted() >= before + 40e6).then_some(()));

    let large = batch_for(0..1900);
    assert_eq!(rig.larch.connect().produce(WELL, 0, large), Ok(0));
    assert_serves(&rig.larch, WELL, 0..1900);
    assert_eq!(rig.state(), "online");
}
