//! Running out of descriptors or memory is the process's trouble, and no disk's.

use std::net::TcpStream;

use larch_protocol::ErrorCode;
use larch_tests::raw::request;
use larch_tests::{Broker, Transport, wait_until};
use nix::errno::Errno;

use crate::faultfs::{Fault, Op};
use crate::observe::Observe;
use crate::records::*;
use crate::rig::{Rig, SICK, patient_broker};

#[test]
fn emfile_enfile_and_enomem_are_retriable_and_offline_nothing() {
    for errno in [Errno::EMFILE, Errno::ENFILE, Errno::ENOMEM] {
        let mut rig = Rig::setup().config(SMALL_SEGMENTS).filled();
        // Now no segment is open, and the next batch begins a new one.
        rig.larch.restart();
        let shortage = rig.disk.inject(Fault::fail(&[Op::Open, Op::Create], "*", errno));
        for transport in Transport::BOTH {
            for offset in [0, RECORDS - 1] {
                match fetch(&rig.larch, transport, SICK, offset).unwrap_err() {
                    Refused::Code(code) => assert_eq!(code, ErrorCode::KAFKA_STORAGE_ERROR),
                    Refused::CutShort => {}
                }
            }
        }
        let refused = rig.larch.connect().produce(SICK, 0, batch_for(0..BATCH));
        assert!(refused.is_err_and(ErrorCode::is_retriable), "{errno}: {refused:?}");
        rig.assert_stays_online();
        assert_eq!(rig.metric("rereads_total"), 0);

        rig.disk.clear(shortage);
        append_when_possible(&rig.larch, SICK, RECORDS..RECORDS + BATCH);
        assert_serves(&rig.larch, SICK, 0..RECORDS + BATCH);
    }
}

#[test]
fn a_segment_that_rolls_while_connections_hold_every_descriptor_is_retried() {
    const LIMIT: usize = 96;
    let mut larch = patient_broker().wrapper(["prlimit", &format!("--nofile={LIMIT}")]).start();
    let mut connection = larch.connect();
    connection.create_topic("t", 1, &[SMALL_SEGMENTS]);
    append(&larch, "t", 0..RECORDS);

    let address = larch.address(Transport::Plain);
    let crowd: Vec<_> = (0..2 * LIMIT).map(|_| TcpStream::connect(&address).unwrap()).collect();
    wait_until("the descriptors to run out", || larch.log().contains("Too many open files"));
    // A roll can still get a descriptor that the upkeep has just closed.
    let mut end = RECORDS;
    let refusal = loop {
        match connection.produce("t", 0, batch_for(end..end + BATCH)) {
            Ok(_) => end += BATCH,
            Err(code) => break code,
        }
        assert!(end < 2 * RECORDS, "no roll was refused");
    };
    assert!(refusal.is_retriable(), "{refusal:?}");
    // If the roll took the last descriptor, the batch is written, and its folder's sync waits for
    // another. That is a timeout, and the batch must then be there once.
    if refusal == ErrorCode::REQUEST_TIMED_OUT {
        end += BATCH;
    }
    let mut creation = request::create_topic("late", 1, &[]);
    creation.timeout_ms = 1000;
    connection.call(&creation, 7);

    drop(crowd);
    append_when_possible(&larch, "t", end..end + BATCH);
    assert_serves(&larch, "t", 0..end + BATCH);
    append_when_possible(&larch, "late", 0..1);
    larch.assert_no_errors();
    larch.stop();
}
