//! `limits.idle_timeout`.

use std::io::Write;
use std::time::{Duration, Instant};

use larch_protocol::frame::decode_response;
use larch_protocol::wire::FetchRequest;
use larch_tests::raw::{self, batch, request};
use larch_tests::{Broker, Larch, Transport, wait_for, wait_until, wait_within};

const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

#[test]
fn a_connection_is_closed_once_idle_and_not_while_it_waits_for_a_reply() {
    let mut larch = Larch::builder().toml(r#"limits.idle_timeout = "never""#).start();
    larch.create_topic("t", 1, &[]);
    larch.reconfigure(|it| it.env("LARCH_LIMITS__IDLE_TIMEOUT", "1s"));
    larch.restart();

    // On a busy machine any connection may be idle for a second before it has said a word.
    let mut fetch = request::fetch("t", [(0, 0)]);
    fetch.max_wait_ms = i32::MAX;
    let waiting_fetches = || larch.metric("larch_waiting_fetches", &[]).unwrap();
    let mut waiting = wait_for("a fetch to wait", || {
        let mut consumer = larch.connect();
        wait_until("earlier tries to be gone", || waiting_fetches() == 0.0);
        consumer.write_all(&raw::encode(1, &fetch, 12)).ok()?;
        let waits = || (waiting_fetches() == 1.0).then_some(());
        wait_within(IDLE_TIMEOUT, waits).map(|()| consumer)
    });

    for transport in Transport::BOTH {
        let began = Instant::now();
        let mut idle = larch.connect_over(transport);
        let _or_closed_first = idle.try_call(&request::metadata(&[], false), 12);
        assert_eq!(idle.wait_closed(), b"");
        assert!(began.elapsed() >= IDLE_TIMEOUT);
    }

    let produce = request::produce("t", [(0, batch(["late"]))]);
    wait_until("a record", || larch.connect().try_produce(&produce).is_ok_and(|it| it.is_ok()));
    let (_, reply) = decode_response::<FetchRequest>(waiting.read_frame().unwrap(), 12).unwrap();
    assert!(!reply.responses[0].partitions[0].records.as_ref().unwrap().is_empty());
    assert_eq!(waiting.wait_closed(), b"");
}
