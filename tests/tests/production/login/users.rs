//! The first user, where users are kept, and where their secrets never go.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use larch_protocol::sasl::{Credential, Mechanism, Scram};
use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Door};
use larch_tests::tools::{larch_broker, wait_logged};
use larch_tests::{Broker, Cluster, Larch, LarchBuilder, Run, UNHURRIED};

use super::sasl::challenge;
use super::{SHA256, ping};

const PASSWORD: &str = "correct-horse-battery";

#[track_caller]
fn assert_logs_in(larch: &Larch, user: &str, password: &str) {
    for mechanism in Mechanism::ALL {
        let mut connection = larch.knock(Door::SaslTls, None);
        connection.log_in(mechanism, user, password).unwrap();
        ping(&mut connection).unwrap();
    }
}

#[test]
fn users_outlast_a_restart_and_the_password_file_counts_only_while_there_are_none() {
    let mut larch = Larch::builder().logins().start();
    assert_logs_in(&larch, ADMIN, ADMIN_PASSWORD);
    larch.create_user("a,b=ü", PASSWORD);
    let decoy = challenge(&larch, "nobody");

    let file = larch.dir().join("admin.pw");
    fs::write(&file, "changed").unwrap();
    larch.kill();
    larch.restart();
    assert!(larch.knock(Door::Sasl, None).log_in(SHA256, ADMIN, "changed").is_err());

    fs::remove_file(file).unwrap();
    larch.restart();
    assert_logs_in(&larch, ADMIN, ADMIN_PASSWORD);
    assert_logs_in(&larch, "a,b=ü", PASSWORD);
    assert_eq!(challenge(&larch, "nobody"), decoy);
}

#[test]
fn a_user_who_is_made_on_one_node_logs_in_on_all_three() {
    let cluster = Cluster::builder(3).toml(UNHURRIED).each(LarchBuilder::logins).start();
    cluster.ids().into_iter().for_each(|id| assert_logs_in(&cluster[id], ADMIN, ADMIN_PASSWORD));
    cluster[2].create_user("ann", PASSWORD);
    for id in cluster.ids() {
        cluster[id].connect_as("ann", PASSWORD);
        assert_logs_in(&cluster[id], "ann", PASSWORD);
        assert_eq!(challenge(&cluster[id], "nobody"), challenge(&cluster[1], "nobody"));
    }
}

#[test]
fn a_bad_password_file_or_client_authority_fails_the_check_and_the_start() {
    let mut larch = Larch::builder().logins().prepare();
    let check = |larch: &Larch| larch_broker().arg("check-config").arg(larch.config_file()).run();
    for (name, content, phrase) in [
        ("admin.pw", None, "security.bootstrap_user.password_file"),
        ("admin.pw", Some("\n"), "is empty"),
        ("admin.pw", Some("one\ntwo\n"), "one line"),
        ("ca.pem", Some("no certificate"), "holds none"),
    ] {
        let file = larch.dir().join(name);
        let sound = fs::read(&file).unwrap();
        content.map_or_else(|| fs::remove_file(&file), |it| fs::write(&file, it)).unwrap();
        check(&larch).exited(1).complains(&[name, phrase]);
        larch.launch();
        larch.wait().exited(1).complains(&[name, phrase]);
        assert!(!larch.metadata_dir().exists());
        fs::write(&file, sound).unwrap();
    }
    check(&larch).success();
}

#[test]
fn no_secret_reaches_the_log_the_metrics_or_the_process_listing_and_no_password_the_disk() {
    let mut larch = Larch::builder().logins().env("RUST_LOG", "trace").start();
    larch.create_user("ann", PASSWORD);
    assert_logs_in(&larch, "ann", PASSWORD);
    for mechanism in Mechanism::ALL {
        // The two are swapped, as happens.
        assert!(larch.knock(Door::Sasl, None).log_in(mechanism, PASSWORD, "ann").is_err());
        assert!(larch.knock(Door::Sasl, None).log_in(mechanism, ADMIN, PASSWORD).is_err());
        wait_logged(&larch, &[&format!("{mechanism} failed for"), ADMIN]);
    }

    let mut unstored = vec![Vec::from(ADMIN_PASSWORD), Vec::from(PASSWORD)];
    let mut keys = Vec::new();
    for (user, password) in [(ADMIN, ADMIN_PASSWORD), ("ann", PASSWORD)] {
        let salt = BASE64_STANDARD.decode(challenge(&larch, user).split(',').next().unwrap());
        let (scram, salt) = (Scram::Sha256, salt.unwrap());
        let salted = scram.salt_password(password, &salt, 4096);
        let credential = Credential::from_salted(scram, salt, 4096, &salted);
        unstored.push(salted);
        keys.extend([credential.stored_key, credential.server_key]);
    }
    let listing = |part| fs::read_to_string(format!("/proc/{}/{part}", larch.pid())).unwrap();
    let mut shown = [listing("cmdline"), listing("environ"), larch.http_get("/metrics").1].concat();
    larch.stop();
    assert!(larch.has_logged(&["DEBUG", "openraft"]) && larch.has_logged(&["DEBUG", "admitted"]));
    shown += &larch.log();
    for secret in unstored.iter().chain(&keys) {
        let start = &secret[..12];
        let hex = String::from_iter(start.iter().map(|byte| format!("{byte:02x}")));
        let numbers = format!("{start:?}").replace(['[', ']'], "");
        let escaped = start.escape_ascii().to_string().replace('\\', r"\\");
        let text = String::from_utf8_lossy(start).into();
        for form in [hex, numbers, escaped, text, BASE64_STANDARD.encode(start)] {
            assert_eq!(shown.lines().find(|line| line.contains(&form)), None);
        }
    }

    let stored = contents(&larch.metadata_dir());
    let is_stored = |secret: &Vec<u8>| stored.windows(secret.len()).any(|it| it == secret);
    assert!(keys.iter().all(is_stored) && !unstored.iter().any(is_stored));
}

fn contents(path: &Path) -> Vec<u8> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => fs::read(path).unwrap(),
    }
}
