//! The login itself, over raw connections.

use std::io::Write;

use larch_protocol::sasl::{ClientExchange, Mechanism};
use larch_protocol::wire::{ApiVersionsRequest, SaslAuthenticateRequest, SaslHandshakeRequest};
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Connection, Door, encode, request};
use larch_tests::tools::wait_logged;
use larch_tests::{Broker, Larch, wait_for_ok, wait_until};

use super::{SHA256, ping};

fn handshake(mechanism: &str) -> SaslHandshakeRequest {
    message!(SaslHandshakeRequest { mechanism: mechanism.into() })
}

/// A connection whose next message is its first token.
fn agreed(larch: &Larch, mechanism: Mechanism, version: i16) -> Connection {
    let mut connection = larch.knock(Door::Sasl, None);
    assert_eq!(connection.call(&handshake(mechanism.name()), version).error_code, 0);
    connection
}

fn send_bare(connection: &mut Connection, token: &[u8]) {
    connection.write_all(&[&(token.len() as u32).to_be_bytes()[..], token].concat()).unwrap();
}

/// The salt and iterations that a user is challenged with.
pub fn challenge(larch: &Larch, user: &str) -> String {
    let first = format!("n,,n={user},r=nonce");
    let reply = agreed(larch, SHA256, 1).authenticate(first.into()).unwrap();
    str::from_utf8(&reply.auth_bytes).unwrap().split_once(",s=").unwrap().1.into()
}

#[test]
fn a_wrong_password_and_an_unknown_user_are_refused_alike() {
    let larch = Larch::builder().logins().start();
    for mechanism in Mechanism::ALL {
        let attempt = |user, password| {
            let mut connection = larch.knock(Door::SaslTls, None);
            let refusal = connection.log_in(mechanism, user, password).unwrap_err();
            assert_eq!(connection.wait_closed(), b"");
            refusal
        };
        let expected = format!(
            "SASL_AUTHENTICATION_FAILED: Authentication failed with {mechanism}: \
             the user name or the password is wrong"
        );
        assert_eq!(attempt(ADMIN, "guess"), expected);
        assert_eq!(attempt("nobody", ADMIN_PASSWORD), expected);
        wait_logged(&larch, &["WARN", &format!("by {mechanism} failed for"), ADMIN]);
        wait_logged(&larch, &["WARN", &format!("by {mechanism} failed for an unknown user")]);
    }
    assert_eq!(larch.metric("larch_login_failures_total", &[]), Some(6.0));

    let [real, unknown, other] = [ADMIN, "nobody", "noone"].map(|user| challenge(&larch, user));
    assert_eq!(unknown, challenge(&larch, "nobody"));
    assert_ne!(unknown, other);
    assert_eq!(real.find(",i=4096"), unknown.find(",i=4096"));
}

#[test]
fn nothing_but_versions_is_served_before_the_login_is_complete() {
    let larch = Larch::builder().logins().start();
    let mut new = larch.knock(Door::Sasl, None);
    let versions = ApiVersionsRequest::default();
    assert_eq!(new.call(&versions, 0), larch.connect().call(&versions, 0));

    let mut challenged = agreed(&larch, SHA256, 1);
    challenged.authenticate(ClientExchange::start(SHA256, ADMIN, ADMIN_PASSWORD).1).unwrap();
    for mut connection in [new, agreed(&larch, Mechanism::Plain, 1), challenged] {
        connection.send(&request::create_topic("early", 1, &[]), 7);
        assert_eq!(connection.wait_closed(), b"");
    }
    wait_logged(&larch, &["WARN", "CreateTopics before authentication", "SCRAM-SHA-512, PLAIN"]);

    // A request that is sent behind the last token counts only if the token does.
    for (password, topic) in [("guess", "early"), (ADMIN_PASSWORD, "behind")] {
        let mut connection = agreed(&larch, Mechanism::Plain, 1);
        let auth_bytes = ClientExchange::start(Mechanism::Plain, ADMIN, password).1.into();
        let token = encode(8, &message!(SaslAuthenticateRequest { auth_bytes }), 2);
        let create = encode(9, &request::create_topic(topic, 1, &[]), 7);
        connection.write_all(&[token, create].concat()).unwrap();
        let replies = (0..2).take_while(|_| connection.read_frame().is_ok()).count();
        assert_eq!(replies == 2, topic == "behind");
    }
    let topics = larch.connect().call(&request::metadata(&["early", "behind"], false), 12).topics;
    let missing =
        topics.iter().filter(|it| it.error_code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.0);
    assert_eq!(Vec::from_iter(missing.map(|it| it.name.as_deref())), [Some("early")]);
}

#[test]
fn after_the_first_version_of_the_handshake_tokens_are_bare() {
    let larch = Larch::builder().logins().start();
    for mechanism in Mechanism::ALL {
        for password in [ADMIN_PASSWORD, "guess"] {
            let mut connection = agreed(&larch, mechanism, 0);
            let (mut exchange, first) = ClientExchange::start(mechanism, ADMIN, password);
            let mut next = Some(first);
            while let Some(token) = next {
                send_bare(&mut connection, &token);
                next = connection.read_frame().ok().and_then(|it| exchange.step(&it).unwrap());
            }
            assert_eq!(ping(&mut connection).is_ok(), password == ADMIN_PASSWORD, "{mechanism}");
        }
    }
}

#[test]
fn a_login_that_breaks_the_rules_is_told_which() {
    let mut larch = Larch::builder().logins().prepare();
    let config = std::fs::read_to_string(larch.config_file()).unwrap();
    std::fs::write(larch.config_file(), config.replace(r#""SCRAM-SHA-512", "#, "")).unwrap();
    larch.restart();

    for mechanism in ["SCRAM-SHA-512", "X\n\x1b[2Jforged"] {
        let mut connection = larch.knock(Door::Sasl, None);
        let reply = connection.call(&handshake(mechanism), 1);
        assert_eq!(ErrorCode(reply.error_code), ErrorCode::UNSUPPORTED_SASL_MECHANISM);
        assert_eq!(reply.mechanisms, ["SCRAM-SHA-256".into(), "PLAIN".into()]);
        assert_eq!(connection.wait_closed(), b"");
    }
    wait_logged(&larch, &[r"X\\n\\u{1b}[2Jforged", "offers SCRAM-SHA-256, PLAIN"]);

    let early = larch.knock(Door::Sasl, None).authenticate(Vec::new()).unwrap().error_code;
    let again = agreed(&larch, SHA256, 1).call(&handshake("PLAIN"), 1).error_code;
    assert_eq!([early, again].map(ErrorCode), [ErrorCode::ILLEGAL_SASL_STATE; 2]);

    for (token, phrase) in [
        (format!("ann\0{ADMIN}\0{ADMIN_PASSWORD}"), "authorization id"),
        (ADMIN.into(), "malformed"),
    ] {
        let reply = agreed(&larch, Mechanism::Plain, 1).authenticate(token.into()).unwrap();
        assert_eq!(ErrorCode(reply.error_code), ErrorCode::SASL_AUTHENTICATION_FAILED);
        assert!(reply.error_message.unwrap().contains(phrase));
    }

    for (version, what) in [(0, "token"), (1, "frame")] {
        let mut connection = agreed(&larch, SHA256, version);
        connection.write_all(&8193_u32.to_be_bytes()).unwrap();
        assert_eq!(connection.wait_closed(), b"");
        wait_logged(&larch, &[&format!("{what} of 8193 bytes is over limits.login_frame_bytes")]);
    }
}

#[test]
fn a_login_has_one_deadline_and_a_client_that_met_it_stays() {
    let larch = Larch::builder().logins().toml("limits.handshake_timeout = '1s'").start();
    let mut admitted = wait_for_ok("a login within the deadline", || {
        let mut connection = larch.connect_as(ADMIN, ADMIN_PASSWORD);
        ping(&mut connection).map(|()| connection).map_err(|cause| cause.to_string())
    });
    let mut silent = Connection::open(&larch.door(Door::MutualTls), None).unwrap();
    let mut busy = larch.knock(Door::SaslTls, None);
    wait_until("a client that only asks for versions to be dropped", || {
        busy.try_call(&ApiVersionsRequest::default(), 0).is_err()
    });
    assert_eq!(silent.wait_closed(), b"");
    wait_logged(&larch, &["WARN", "limits.handshake_timeout"]);
    ping(&mut admitted).unwrap();
}

#[test]
fn a_flood_of_refusals_is_logged_in_part_and_the_rest_counted() {
    let larch = Larch::builder().logins().start();
    wait_until("lines to be held back", || {
        for _ in 0..100 {
            assert!(ping(&mut larch.knock(Door::Sasl, None)).is_err());
        }
        larch.has_logged(&["before authentication", "held_back"])
    });
}
