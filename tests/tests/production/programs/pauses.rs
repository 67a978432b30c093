//! Programs that a broker holds back, or hangs up on.

use std::io::Write;
use std::process::Stdio;

use larch_tests::{Process, wait_until};

use super::*;

fn verbose(larch: &Larch, line: &str) -> Command {
    at(larch, Door::Sasl, &format!("{line} -t t -v")).user(ADMIN, ADMIN_PASSWORD)
}

#[test]
fn under_a_quota_the_programs_pause_and_lose_nothing() {
    let larch = broker("");
    admin_json(&larch, "quota set --for-client larch --produce 100kB --fetch 100kB");
    // One record that is more than a second's worth, and one that has to wait for it.
    let lines = "x".repeat(270_000) + "\nlast\n";
    verbose(&larch, "producer").run_with(&lines).success().complains(&["to its quota"]);
    let read = verbose(&larch, "consumer -e").run().success().complains(&["to its quota"]);
    assert!(read.text() == lines);
}

#[test]
fn the_programs_log_in_again_after_an_idle_connection_is_closed() {
    let larch = Larch::builder().logins().toml("limits.idle_timeout = '1s'").start();
    let mut producer = Process::spawn_with(&mut verbose(&larch, "producer"), Stdio::piped());
    let mut input = producer.take_stdin();
    writeln!(input, "before").unwrap();
    wait_until("the topic", || admin(&larch, "topic describe t").run().status.success());
    let mut consumer = Process::spawn(&mut verbose(&larch, "consumer -c 2"));
    wait_until("the first record", || consumer.stdout() == b"before\n");
    wait_until("the producer's connections to be closed", || {
        let said = producer.stderr();
        said.matches("lost the connection").count() >= said.matches("connected to").count()
    });
    writeln!(input, "after").unwrap();
    drop(input);
    producer.wait().success();
    assert_eq!(consumer.wait().success().text(), "before\nafter\n");
}
