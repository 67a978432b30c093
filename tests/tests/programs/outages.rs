//! The programs while Larch dies, returns, or hangs.

use std::io::Write;
use std::process::Stdio;

use larch_tests::{Broker, Larch, Process, Transport, wait_until};
use nix::sys::signal::Signal;

use crate::site::{Site, numbered};

#[test]
fn producer_and_consumer_outlast_kills_of_larch() {
    let mut larch = Larch::start();
    let site = Site::new(&larch);
    let topic = site.topic("-p 1");
    let mut producer = Process::spawn_with(&mut site.producer(&topic, ""), Stdio::piped());
    let mut consumer = Process::spawn(&mut site.over(Transport::Tls).consumer(&topic, "-c 80000"));
    let mut stdin = producer.take_stdin();
    for round in 0..4 {
        let before = numbered(0..round * 20_000).len();
        stdin.write_all(numbered(round * 20_000..(round + 1) * 20_000).as_bytes()).unwrap();
        wait_until("this round's first records", || consumer.stdout().len() > before);
        larch.kill();
        larch.restart();
    }
    drop(stdin);
    producer.wait().success();
    assert!(consumer.wait().success().text() == numbered(0..80_000));
    assert!(Site::new(&larch).read(&topic, "") == numbered(0..80_000));
}

/// Sends one record, lets `fault` strike, and sends another.
fn second_record_meets(fault: impl FnOnce(&mut Larch), summary: &str) {
    let mut larch = Larch::start();
    let (site, address) = (Site::new(&larch), larch.address(Transport::Plain));
    let topic = site.topic("-p 1");
    let mut producer =
        Process::spawn_with(&mut site.producer(&topic, "--timeout 5s --report"), Stdio::piped());
    let mut consumer = Process::spawn(&mut site.consumer(&topic, "--timeout 5s"));
    let mut stdin = producer.take_stdin();
    stdin.write_all(b"first\n").unwrap();
    wait_until("the first record", || {
        !producer.stdout().is_empty() && !consumer.stdout().is_empty()
    });
    fault(&mut larch);
    assert_eq!(consumer.wait().exited(3).complains(&["timed out", &address]).text(), "first\n");
    stdin.write_all(b"second\n").unwrap();
    producer.wait().exited(3).complains(&["stdin:2", "timed out", &address, summary]);
}

#[test]
fn a_record_that_never_left_for_a_dead_larch_has_failed() {
    second_record_meets(Larch::kill, "1 record acknowledged, 1 failed, 0 unknown");
}

#[test]
fn a_record_sent_to_a_hung_larch_is_unknown() {
    second_record_meets(
        |larch| larch.signal(Signal::SIGSTOP),
        "1 record acknowledged, 0 failed, 1 unknown",
    );
}
