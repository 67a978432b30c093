//! Mutual TLS, over raw connections.

use std::fs;

use larch_protocol::ErrorCode;
use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Connection, Door, request};
use larch_tests::tools::wait_logged;
use larch_tests::{Larch, Pki};

use super::{SHA256, only_for, ping};

#[test]
fn a_client_is_its_certificates_subject_unless_it_logs_in() {
    let larch = only_for(&["User:CN=ann"]).start();
    let [ann, bob] = ["ann", "bob"].map(|name| larch.pki().client(name));
    let create = |mut connection: Connection| {
        ErrorCode(connection.call(&request::create_topic("t", 1, &[]), 7).topics[0].error_code)
    };
    let denied = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
    assert_eq!(create(larch.knock(Door::MutualTls, Some(&bob))), denied);

    assert!(ping(&mut larch.knock(Door::SaslMutualTls, Some(&ann))).is_err());
    assert!(larch.knock(Door::SaslMutualTls, None).log_in(SHA256, ADMIN, ADMIN_PASSWORD).is_err());
    let mut both = larch.knock(Door::SaslMutualTls, Some(&ann));
    both.log_in(SHA256, ADMIN, ADMIN_PASSWORD).unwrap();
    assert_eq!(create(both), denied);

    assert_eq!(create(larch.knock(Door::MutualTls, Some(&ann))), ErrorCode::NONE);
}

#[test]
fn a_bad_certificate_gets_an_alert_and_a_line_that_names_the_cause() {
    let larch = Larch::builder().logins().start();
    let namesake = Pki::create(&larch.dir().join("other")).client("eve");
    let self_signed = larch.pki().client("self");
    let made = rcgen::generate_simple_self_signed(["eve".into()]).unwrap();
    fs::write(&self_signed.cert, made.cert.pem()).unwrap();
    fs::write(&self_signed.key, made.signing_key.serialize_pem()).unwrap();
    let early =
        larch.pki().client_with("early", |it| it.not_before = rcgen::date_time_ymd(3000, 1, 1));
    for (certificate, alert, cause) in [
        (None, "CertificateRequired", "showed no certificate"),
        (Some(larch.pki().expired_client("old")), "CertificateExpired", "expired at 2001-01-01"),
        (Some(early), "CertificateExpired", "is not valid until 3000-01-01"),
        (Some(self_signed), "UnknownCA", "is not signed by an authority"),
        (Some(namesake), "DecryptError", "is not signed by an authority"),
    ] {
        let refusal = ping(&mut larch.knock(Door::MutualTls, certificate.as_ref())).unwrap_err();
        assert_eq!(refusal.to_string(), format!("received fatal alert: {alert}"));
        wait_logged(&larch, &["WARN", "TLS handshake", cause]);
    }
}
