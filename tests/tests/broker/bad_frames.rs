//! A bad frame closes its own connection, with one log line, and harms nothing else.

use std::io::Write;

use larch_protocol::message;
use larch_protocol::wire::{MetadataRequest, ProduceRequest};
use larch_tests::raw::{self, Connection, batch, request};
use larch_tests::{Broker, Larch, Transport, wait_until};

use crate::support::*;

/// The log lines at the levels that ask for attention.
fn complaints(larch: &Larch) -> Vec<String> {
    let loud = larch.events().into_iter().filter(|e| e["level"] == "WARN" || e["level"] == "ERROR");
    loud.map(|event| event.to_string()).collect()
}

/// Runs `offend` on the connection, and returns the one line that the broker logs about it.
#[track_caller]
fn assert_closed_with_one_line(
    larch: &Larch,
    what: &str,
    mut connection: Connection,
    offend: impl FnOnce(&mut Connection),
) -> String {
    let before = complaints(larch).len();
    let client = connection.socket().local_addr().unwrap().to_string();
    offend(&mut connection);
    connection.wait_closed();
    wait_until(&format!("a log line about {what}"), || complaints(larch).len() > before);
    let lines = complaints(larch).split_off(before);
    let [line] = &lines[..] else { panic!("{what}: {lines:#?}") };
    assert!(line.contains("closing the connection") && line.contains(&client), "{what}: {line}");
    line.clone()
}

fn patched(mut frame: Vec<u8>, at: usize, new: &[u8]) -> Vec<u8> {
    frame[at..at + new.len()].copy_from_slice(new);
    frame
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

#[test]
fn a_malformed_or_oversized_frame_closes_only_its_connection() {
    let larch = Larch::builder().toml(r#"limits.request_bytes = "16MiB""#).start();
    let mut bystander = with_topic(&larch, "t", &[]);
    let metadata = raw::encode(1, &message!(MetadataRequest { topics: Some(Vec::new()) }), 1);
    let produce = raw::encode(1, &request::produce("t", [(0, batch(["never"]))]), 11);
    let claiming = |frame: &[u8], length: i32| patched(frame.into(), 0, &length.to_be_bytes());
    let frames = [
        ("an empty frame", framed(&[])),
        ("a frame shorter than a header", framed(&[0, 3, 0])),
        ("a negative length", claiming(&metadata, -1)),
        ("the largest length", claiming(&produce, i32::MAX)),
        ("a length past the limit", claiming(&produce, (16 << 20) + 1)),
        ("a length past its request's own limit", claiming(&metadata, 12 << 20)),
        ("an unknown request", patched(metadata.clone(), 4, &999i16.to_be_bytes())),
        ("an unknown version", patched(metadata.clone(), 6, &99i16.to_be_bytes())),
        ("a negative version", patched(metadata.clone(), 6, &(-1i16).to_be_bytes())),
        ("a client id past the frame", patched(metadata.clone(), 12, &999i16.to_be_bytes())),
        ("2^31 topics", patched(metadata.clone(), metadata.len() - 4, &i32::MAX.to_be_bytes())),
        ("a body cut short", framed(&produce[4..produce.len() - 10])),
        ("HTTP", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec()),
    ];
    let before = complaints(&larch).len();
    for transport in Transport::BOTH {
        for (what, frame) in &frames {
            assert_closed_with_one_line(
                &larch,
                what,
                larch.connect_over(transport),
                |connection| {
                    connection.write_all(frame).unwrap();
                    assert_eq!(connection.wait_closed(), b"", "{what}");
                },
            );
        }
    }
    assert_eq!(bystander.produce("t", 0, batch(["first"])), Ok(0));
    wait_metric(&larch, "larch_connections", 1);
    wait_metric(&larch, "larch_buffer_bytes", 0);
    assert_eq!(complaints(&larch).len() - before, 2 * frames.len());
}

#[test]
fn a_truncated_frame_is_logged_and_stores_nothing() {
    let larch = Larch::start();
    let mut bystander = with_topic(&larch, "t", &[]);
    let frame = raw::encode(1, &request::produce("t", [(0, batch(["never"]))]), 11);
    for transport in Transport::BOTH {
        for sent in [2, 4, 9, frame.len() - 1] {
            let what = format!("{sent} bytes over {transport:?}");
            assert_closed_with_one_line(
                &larch,
                &what,
                larch.connect_over(transport),
                |connection| {
                    connection.write_all(&frame[..sent]).unwrap();
                    connection.finish_sending();
                },
            );
        }
    }
    assert_eq!(bystander.produce("t", 0, batch(["first"])), Ok(0));
    wait_metric(&larch, "larch_buffer_bytes", 0);
}

#[test]
fn a_client_that_leaves_between_frames_is_no_cause_for_a_warning() {
    let larch = Larch::start();
    let before = complaints(&larch);
    for transport in Transport::BOTH {
        // A load balancer's probe connects and says nothing.
        drop(Connection::open(&larch.address(transport), None).unwrap());
        topic_names(&mut larch.connect_over(transport));
    }
    wait_metric(&larch, "larch_connections", 0);
    assert_eq!(complaints(&larch), before);
}

#[test]
fn a_frame_that_arrives_a_byte_at_a_time_is_served() {
    let larch = Larch::start();
    let mut connection = with_topic(&larch, "t", &[]);
    for byte in raw::encode(1, &request::produce("t", [(0, batch(["dripped"]))]), 11) {
        connection.write_all(&[byte]).unwrap();
    }
    let reply = connection.read_frame().unwrap();
    let (_, reply) = larch_protocol::frame::decode_response::<ProduceRequest>(reply, 11).unwrap();
    assert_eq!(produced(&reply).1, 0);
    assert_eq!(connection.read_values("t", 0), ["dripped"]);
}

#[test]
fn the_log_says_when_a_client_confuses_plaintext_and_tls() {
    let larch = Larch::start();
    let confused = [
        (Transport::Tls, None, "speaks plaintext"),
        (Transport::Plain, Some(larch.ca()), "speaks TLS"),
    ];
    for (listener, ca, cause) in confused {
        let connection = Connection::open(&larch.address(listener), ca).unwrap();
        let line = assert_closed_with_one_line(&larch, "the mix-up", connection, |connection| {
            connection.try_call(&request::metadata(&[], false), 12).unwrap_err();
        });
        assert!(line.contains(cause), "{line}");
    }
}

#[test]
fn connections_past_the_limit_are_not_served_until_one_leaves() {
    let larch = Larch::builder().toml("limits.connections = 2").start();
    let ask = |connection: &mut Connection| connection.try_call(&request::metadata(&[], false), 12);
    let [mut first, mut second] = Transport::BOTH.map(|transport| larch.connect_over(transport));
    ask(&mut first).unwrap();
    ask(&mut second).unwrap();
    ask(&mut larch.connect()).unwrap_err();
    ask(&mut first).unwrap();

    drop(second);
    wait_until("room for a connection", || ask(&mut larch.connect()).is_ok());
}
