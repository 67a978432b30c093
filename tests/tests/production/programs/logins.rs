//! Getting in, and being told why not.

use larch_protocol::sasl::Mechanism;
use larch_tests::{Port, Transport};

use super::*;

const EACH_PROGRAM: [&str; 3] = ["producer -t any", "consumer -t any", "admin topic list"];

/// Each program does its job, as `command` has it connect.
fn round_trip(topic: &str, command: impl Fn(&str) -> Command) {
    let outputs = [
        command(&format!("admin topic create {topic} -v")).run().success(),
        command(&format!("producer -t {topic} -v")).run_with("a\nb\n").success(),
        command(&format!("consumer -t {topic} -e -v -G {topic}")).run().success(),
    ];
    assert_eq!(outputs[2].text(), "a\nb\n");
    for output in outputs.map(|output| output.complains(&["connected to"])) {
        assert!(!output.stderr.contains("s3cret"), "{}", output.stderr);
    }
}

#[test]
fn the_programs_connect_by_each_mechanism_and_by_mutual_tls() {
    let larch = broker("");
    let (ann, file) = (larch.pki().client("ann"), larch.dir().join("admin.pw"));
    for mechanism in Mechanism::ALL {
        round_trip(mechanism.name(), |line| {
            let line = format!("{line} --user {ADMIN} --sasl-mechanism {mechanism}");
            // The file counts for more than the environment.
            let mut command = at(&larch, Door::SaslTls, &line);
            command.arg("--password-file").arg(&file).env("LARCH_PASSWORD", "stale");
            command
        });
    }
    round_trip("certificate", |line| at(&larch, Door::MutualTls, line).certificate(&ann));
    round_trip("both", |line| {
        at(&larch, Door::SaslMutualTls, line).certificate(&ann).user(ADMIN, ADMIN_PASSWORD)
    });
}

#[test]
fn a_refusal_is_not_retried_and_gives_address_cause_and_next_step() {
    let (larch, elsewhere) = (broker(""), tempfile::tempdir().unwrap());
    let (sasl, mutual) = (larch.door(Door::Sasl), larch.door(Door::MutualTls));
    let (foreign, expired) =
        (Pki::create(elsewhere.path()).client("eve"), larch.pki().expired_client("old"));
    let refused = |mut command: Command, phrases: &[&str]| {
        let output = command.run().exited(1).complains(phrases);
        assert!(output.stdout.is_empty() && !output.stderr.contains("s3cret"), "{output:?}");
    };
    for (line, mechanism) in EACH_PROGRAM.into_iter().zip(Mechanism::ALL) {
        for (user, password) in [(ADMIN, "another s3cret"), ("nobody", ADMIN_PASSWORD)] {
            let command = at(&larch, Door::Sasl, &format!("{line} --sasl-mechanism {mechanism}"));
            let phrases = [&sasl, user, mechanism.name(), "check the user's name and password"];
            refused(command.user(user, password), &phrases);
        }
        refused(at(&larch, Door::Sasl, line), &[&sasl, "wants a login", "SCRAM-SHA-512", "--user"]);
        refused(at(&larch, Door::SaslTls, line), &["wants a login"]);

        let command = || at(&larch, Door::MutualTls, line);
        refused(command(), &[&mutual, "wants a client certificate", "--cert"]);
        refused(command().certificate(&foreign), &[&mutual, "that it trusts", "--cert"]);
        refused(command().certificate(&expired), &[&mutual, "has expired", "renew it"]);

        let open = larch.address(Transport::Plain);
        let command = bare(&format!("{line} {TIMEOUT} -b {open}")).user(ADMIN, ADMIN_PASSWORD);
        refused(command, &[&open, "takes no login", "leave out --user"]);
    }
}

#[test]
fn a_mechanism_that_is_not_offered_is_refused_with_those_that_are() {
    let (port, mut larch) = (Port::reserve(), Larch::builder().logins().prepare());
    let address = port.address();
    let listeners = format!("[{{name='one',bind='{address}',sasl=['SCRAM-SHA-512']}}]");
    larch.reconfigure(|it| it.env("LARCH_LISTENERS", &listeners));
    larch.launch();
    let mut list = bare(&format!("admin topic list {TIMEOUT} -b {address}")).user(ADMIN, "any");
    let phrases =
        [&address, "does not offer SCRAM-SHA-256", "use SCRAM-SHA-512 (--sasl-mechanism)"];
    list.run().exited(1).complains(&phrases);
}
