//! `kafka-acls` and `kafka-configs`, logged in as the bootstrap user.

use std::fs;

use larch_protocol::ErrorCode;
use larch_protocol::sasl::{Mechanism, Scram};
use larch_tests::raw::{ADMIN, ADMIN_PASSWORD, Door, batch};
use larch_tests::{Larch, Run, java_tool};

const ACLS: &str = "org.apache.kafka.tools.AclCommand";
const CONFIGS: &str = "org.apache.kafka.tools.ConfigCommand";

fn guarded() -> Larch {
    let security = "security.acls = true\nsecurity.super_users = ['User:admin']";
    let larch = Larch::builder().logins().toml(security).start();
    let properties = format!(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-512\nsasl.jaas.config=\
         org.apache.kafka.common.security.scram.ScramLoginModule required \
         username=\"{ADMIN}\" password=\"{ADMIN_PASSWORD}\";\n"
    );
    fs::write(larch.dir().join("admin.properties"), properties).unwrap();
    larch
}

/// Runs a tool, and returns what it printed.
#[track_caller]
fn run(larch: &Larch, class: &str, arguments: &str) -> String {
    let mut tool = java_tool(class);
    tool.args(["--bootstrap-server", &larch.door(Door::Sasl), "--command-config"]);
    tool.arg(larch.dir().join("admin.properties")).args(arguments.split(' '));
    tool.run().success().text()
}

#[track_caller]
fn assert_holds(output: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|it| output.contains(it)), "not all of {phrases:?} in:\n{output}");
}

#[test]
fn kafka_acls_adds_lists_and_removes_rights_that_take_effect_at_once() {
    let larch = guarded();
    larch.connect_as(ADMIN, ADMIN_PASSWORD).create_topic("orders-eu", 1, &[]);
    larch.create_user("ann", "hers");
    let mut ann = larch.connect_as("ann", "hers");
    let mut write = || ann.produce("orders-eu", 0, batch(["one"]));
    assert_eq!(write(), Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED));

    let orders = "--topic orders- --resource-pattern-type prefixed";
    run(&larch, ACLS, &format!("--add --allow-principal User:ann --producer {orders}"));
    assert_eq!(write(), Ok(0));
    assert_holds(
        &run(&larch, ACLS, "--list --topic orders-eu --resource-pattern-type match"),
        &[
            "resourceType=TOPIC, name=orders-, patternType=PREFIXED",
            "principal=User:ann, host=*, operation=WRITE, permissionType=ALLOW",
        ],
    );
    run(&larch, ACLS, &format!("--remove --force {orders}"));
    assert_eq!(write(), Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    assert!(larch.has_logged(&["removed an ACL", "User:ann", "User:admin"]));
}

#[test]
fn kafka_configs_adds_describes_and_deletes_users_and_quotas() {
    let mut larch = guarded();
    let alter = |larch: &Larch, change: &str| {
        run(larch, CONFIGS, &format!("--alter --entity-type users --entity-name bob {change}"))
    };
    let describe = |larch: &Larch| run(larch, CONFIGS, "--describe --entity-type users");
    let log_in =
        |larch: &Larch, mechanism| larch.knock(Door::Sasl, None).log_in(mechanism, "bob", "his");
    alter(
        &larch,
        "--add-config SCRAM-SHA-256=[iterations=8192,password=his],SCRAM-SHA-512=[password=his]",
    );
    alter(&larch, "--add-config producer_byte_rate=1024,consumer_byte_rate=2048");
    larch.restart();
    assert_eq!(Mechanism::ALL.map(|it| log_in(&larch, it)), [Ok(()), Ok(()), Ok(())]);
    let rates = ["producer_byte_rate=1024", "consumer_byte_rate=2048"];
    assert_holds(
        &describe(&larch),
        &["'bob'", "SCRAM-SHA-256=iterations=8192", rates[0], rates[1]],
    );

    alter(&larch, "--delete-config SCRAM-SHA-256");
    alter(&larch, "--delete-config producer_byte_rate");
    assert!(log_in(&larch, Mechanism::Scram(Scram::Sha256)).is_err());
    assert_eq!(log_in(&larch, Mechanism::Scram(Scram::Sha512)), Ok(()));
    let left = describe(&larch);
    assert!(
        left.contains(rates[1]) && !left.contains(rates[0]) && !left.contains("8192"),
        "{left}"
    );
}
