//! Names that clients and operators choose stay text in the metrics and in both kinds of log.

use std::io::Write;

use bytes::BytesMut;
use larch_protocol::wire::DescribeGroupsRequest;
use larch_protocol::{frame, message};
use larch_tests::{Broker, Larch, wait_until};

use super::{NASTY, NASTY_SHOWN, member};

#[test]
fn a_group_or_client_id_cannot_forge_a_metric() {
    let larch = Larch::start();
    larch.connect().create_topic("t", 1, &[]);
    member::commit(&larch, NASTY, "t", 7);
    member::join(&larch, NASTY, NASTY);
    let label = NASTY.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let series =
        format!(r#"larch_group_committed_offset{{group="{label}",topic="t",partition="0"}} 7"#);
    wait_until("the group's offset", || {
        let (_, metrics) = larch.http_get("/metrics");
        let is_ours = |line: &str| line.starts_with("larch_") || line.starts_with("# ");
        assert!(metrics.lines().all(is_ours), "{metrics}");
        metrics.lines().any(|line| line == series)
    });
}

/// The log of a broker that has a directory of that name, and has denied a client and a group of
/// that name.
fn log_in_format(format: &str) -> String {
    let setup = Larch::builder().log_dirs([NASTY]).toml("security.acls = true");
    let setup = setup.toml("security.super_users = ['User:admin']");
    let mut larch = setup.env("LARCH_LOG_FORMAT", format).prepare();
    larch.launch();
    wait_until("the broker to be ready", || larch.log().contains("ready"));
    let (mut connection, mut bytes) = (larch.connect(), BytesMut::new());
    let request = message!(DescribeGroupsRequest { groups: vec![NASTY.into()] });
    frame::encode_request(&mut bytes, 0, &NASTY.into(), &request, 5).unwrap();
    connection.write_all(&bytes).unwrap();
    connection.read_frame().unwrap();
    larch.stop();
    let log = larch.log();
    assert!(!log.contains(['\r', '\x1b']), "{log:?}");
    log
}

#[test]
fn a_name_cannot_forge_a_line_of_the_text_log() {
    let log = log_in_format("text");
    assert!(log.lines().all(|line| line.starts_with(|c: char| c.is_ascii_digit())), "{log}");
    let has = |words: [&str; 2]| log.lines().any(|line| words.iter().all(|it| line.contains(it)));
    assert!(has(["the log directory is online", NASTY_SHOWN]), "{log}");
    assert!(has(["denied a request", &format!("name={NASTY:?}")]), "{log}");
}

#[test]
fn a_name_cannot_forge_a_line_of_the_json_log() {
    let log = log_in_format("json");
    let parse = |line| serde_json::from_str::<serde_json::Value>(line).expect(line);
    let events = Vec::from_iter(log.lines().map(parse));
    assert!(events.iter().any(|it| it["message"] == "denied a request" && it["name"] == NASTY));
}
