//! kcat, confluent-kafka and Java come in by every mechanism and by mutual TLS, and say why when
//! they are refused.

use std::fs;
use std::process::Command;

use larch_protocol::sasl::Mechanism;
use larch_tests::locate::{checkout, python};
use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Door};
use larch_tests::{Broker, Larch, Output, Pki, Process, Run, java_tool, wait_for_ok};
use rcgen::{DnType, DnValue};
use serde_json::{Value, json};

use super::only_for;

/// The subject of [`awkward_client`], as Java spells it.
const SUBJECT: &str = concat!(
    r"1.2.840.113549.1.9.1=#1603614062,",
    r#"OU=\#1\;\<a\>\\,O=\ Café \"Z\"\ ,C=DE,CN=Lee\, Ann\+B\=c"#
);

/// One client's settings, and how it ends.
struct Attempt {
    door: Door,
    login: Option<(Mechanism, &'static str)>,
    certificate: Option<Pki>,
    /// What a refused client says, in lower case and with spaces for underscores.
    refusal: Option<&'static str>,
}

type Properties = Vec<(&'static str, String)>;

fn start() -> (Larch, Vec<Attempt>) {
    let larch = only_for(&["User:ANONYMOUS", "User:admin", &format!("User:{SUBJECT}")]).start();
    larch.create_topic("t", 1, &[]);
    let mut attempts = Vec::new();
    for (mechanism, door) in
        Mechanism::ALL.into_iter().zip([Door::Sasl, Door::SaslTls, Door::SaslTls])
    {
        let wrong = Some("the user name or the password is wrong");
        for (password, refusal) in [(ADMIN_PASSWORD, None), ("guess", wrong)] {
            let login = Some((mechanism, password));
            attempts.push(Attempt { door, login, certificate: None, refusal });
        }
    }
    for (certificate, refusal) in [
        (awkward_client(larch.pki()), None),
        (larch.pki().expired_client("old"), Some("certificate expired")),
        // Its issuer has the name of the broker's, or Java would not show it.
        (Pki::create(&larch.dir().join("other")).client("eve"), Some("decrypt error")),
    ] {
        let certificate = Some(certificate);
        attempts.push(Attempt { door: Door::MutualTls, login: None, certificate, refusal });
    }
    (larch, attempts)
}

fn awkward_client(pki: &Pki) -> Pki {
    pki.client_with("Lee, Ann+B=c", |client| {
        let name = &mut client.distinguished_name;
        name.push(DnType::CountryName, DnValue::PrintableString("DE".try_into().unwrap()));
        name.push(DnType::OrganizationName, " Café \"Z\" ");
        name.push(DnType::OrganizationalUnitName, r"#1;<a>\");
        let email = DnType::CustomDnType(vec![1, 2, 840, 113549, 1, 9, 1]);
        name.push(email, DnValue::Ia5String("a@b".try_into().unwrap()));
    })
}

impl Attempt {
    fn common(&self, larch: &Larch) -> Properties {
        let protocol = match self.door {
            Door::Sasl => "SASL_PLAINTEXT",
            Door::SaslTls | Door::SaslMutualTls => "SASL_SSL",
            Door::MutualTls => "SSL",
        };
        let mut all = vec![("bootstrap.servers", larch.door(self.door))];
        all.push(("security.protocol", protocol.into()));
        all.extend(self.login.map(|(mechanism, _)| ("sasl.mechanism", mechanism.to_string())));
        all
    }

    fn for_librdkafka(&self, larch: &Larch) -> Properties {
        let mut all = self.common(larch);
        all.push(("ssl.ca.location", larch.ca().display().to_string()));
        if let Some((_, password)) = self.login {
            all.extend([("sasl.username", ADMIN.into()), ("sasl.password", password.into())]);
        }
        if let Some(Pki { cert, key, .. }) = &self.certificate {
            all.push(("ssl.certificate.location", cert.display().to_string()));
            all.push(("ssl.key.location", key.display().to_string()));
        }
        all
    }

    fn for_java(&self, larch: &Larch) -> Properties {
        let mut all = self.common(larch);
        all.push(("ssl.truststore.type", "PEM".into()));
        all.push(("ssl.truststore.location", larch.ca().display().to_string()));
        if let Some((mechanism, password)) = self.login {
            let module = match mechanism {
                Mechanism::Plain => "org.apache.kafka.common.security.plain.PlainLoginModule",
                Mechanism::Scram(_) => "org.apache.kafka.common.security.scram.ScramLoginModule",
            };
            let jaas = format!("{module} required username={ADMIN:?} password={password:?};");
            all.push(("sasl.jaas.config", jaas));
        }
        if let Some(Pki { cert, key, .. }) = &self.certificate {
            all.push(("ssl.keystore.type", "PEM".into()));
            all.push(("ssl.keystore.certificate.chain", fs::read_to_string(cert).unwrap()));
            all.push(("ssl.keystore.key", fs::read_to_string(key).unwrap()));
        }
        all
    }

    /// Whether this is what the client should say: `sent`, or why it could not.
    fn check(&self, said: &str) -> Result<(), String> {
        let expected = self.refusal.unwrap_or("sent");
        let fits = said.to_lowercase().replace('_', " ").contains(expected);
        if fits { Ok(()) } else { Err(format!("{expected:?} is not in {said:?}")) }
    }
}

fn beside(name: &str) -> String {
    format!("{}/tests/tests/production/login/{name}", checkout().display())
}

/// Runs a program that reads a JSON object of properties a line, and answers each with a line.
fn run_all(
    program: &mut Command,
    attempts: &[Attempt],
    settings: impl Fn(&Attempt) -> Properties,
) -> Output {
    let line = |attempt| {
        let pairs = settings(attempt).into_iter().map(|(name, value)| (name, json!(value)));
        format!("{}\n", Value::from_iter(pairs))
    };
    let output = program.run_with(String::from_iter(attempts.iter().map(line))).success();
    let said = output.text();
    assert_eq!(said.lines().count(), attempts.len(), "{said}");
    attempts.iter().zip(said.lines()).for_each(|(attempt, said)| attempt.check(said).unwrap());
    output
}

#[track_caller]
fn assert_only_the_admitted_wrote(larch: &Larch, attempts: &[Attempt]) {
    let admitted = attempts.iter().filter(|attempt| attempt.refusal.is_none());
    assert_eq!(larch.connect().read_values("t", 0), vec!["hello"; admitted.count()]);
}

#[test]
fn kcat_logs_in_or_says_why_not() {
    let (larch, attempts) = start();
    for attempt in &attempts {
        let kcat = |arguments: &str| {
            let mut kcat = Command::new("kcat");
            kcat.args(["-F", "/dev/null", "-m", "60"]).args(arguments.split(' '));
            for (name, value) in attempt.for_librdkafka(&larch) {
                kcat.arg("-X").arg(format!("{name}={value}"));
            }
            kcat
        };
        if attempt.refusal.is_some() {
            let trying = Process::spawn(&mut kcat("-L"));
            wait_for_ok("kcat to be refused", || attempt.check(&trying.stderr()));
        } else {
            kcat("-P -t t").run_with("hello\n").success();
            assert_eq!(kcat("-C -t t -o beginning -c 1").run().success().text(), "hello\n");
        }
    }
    assert_only_the_admitted_wrote(&larch, &attempts);
}

#[test]
fn confluent_kafka_logs_in_or_says_why_not() {
    let (larch, attempts) = start();
    run_all(python().arg(beside("logins.py")), &attempts, |it| it.for_librdkafka(&larch));
    assert_only_the_admitted_wrote(&larch, &attempts);
}

#[test]
fn java_logs_in_or_says_why_not_and_spells_a_subject_as_the_broker_does() {
    let (larch, attempts) = start();
    let java = &mut java_tool(&beside("Logins.java"));
    let said = run_all(java, &attempts, |it| it.for_java(&larch)).text();
    assert!(said.contains(&format!("sent as {SUBJECT}\n")), "{said}");
    assert_only_the_admitted_wrote(&larch, &attempts);
}
