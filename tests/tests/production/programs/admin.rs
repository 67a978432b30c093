//! `larch-admin user`, `acl` and `quota`.

use larch_protocol::sasl::Mechanism;
use serde_json::json;

use super::*;

const ACLS: &str = "security.acls = true\nsecurity.super_users = ['User:admin', 'User:ANONYMOUS']";
const PIPED: &str = "--new-password-file /dev/stdin";

#[test]
fn a_user_is_created_changed_and_deleted() {
    let larch = broker("");
    let logs_in = |password: &str| {
        Mechanism::ALL.map(|it| larch.knock(Door::Sasl, None).log_in(it, "ann", password).is_ok())
    };
    let create = || admin(&larch, &format!("user create ann {PIPED}"));
    create().run_with("first s3cret \r\n").success().complains(&["created user \"ann\""]);
    assert_eq!(logs_in("first s3cret "), [true; 3]);
    create().run_with("other").exited(1).complains(&["exists already", "set-password"]);
    let mechanisms = ["SCRAM-SHA-256", "SCRAM-SHA-512"];
    let both = [ADMIN, "ann"].map(|name| json!({"name": name, "mechanisms": mechanisms}));
    assert_eq!(admin_json(&larch, "user list"), json!(both));
    assert!(admin(&larch, "user list").run().text().contains("ann    SCRAM-SHA-256,SCRAM-SHA-512"));

    let change = at(&larch, Door::Sasl, &format!("admin user set-password ann {PIPED}"));
    change.user("ann", "first s3cret ").run_with("second s3cret").success();
    assert_eq!([logs_in("first s3cret "), logs_in("second s3cret")], [[false; 3], [true; 3]]);

    assert_eq!(admin_json(&larch, "user delete ann"), json!({"name": "ann", "deleted": true}));
    assert_eq!(logs_in("second s3cret"), [false; 3]);
    for args in ["user delete ann", &format!("user set-password ann {PIPED}")] {
        admin(&larch, args).run_with("any").exited(1).complains(&["no user \"ann\"", "user list"]);
    }
    assert!(!larch.log().contains("s3cret"));
    admin(&larch, "acl list").run().exited(1).complains(&["security.acls"]);
}

/// The ACLs that a command prints, each in a few words.
#[track_caller]
fn acls(larch: &Larch, args: &str) -> Vec<String> {
    let words = |acl: &Value| {
        ["principal", "permission", "operation", "name"]
            .map(|key| acl[key].as_str().unwrap())
            .join(" ")
    };
    admin_json(larch, &format!("acl {args}")).as_array().unwrap().iter().map(words).collect()
}

#[test]
fn the_shorthands_give_what_the_programs_need_and_a_denial_says_what_to_do() {
    let larch = broker(ACLS);
    let (ann, address) = (larch.pki().client("ann"), larch.door(Door::MutualTls));
    let run = |line| at(&larch, Door::MutualTls, line).certificate(&ann).run_with("a\n");
    let denied = |line, what| {
        let code = format!("{what}_AUTHORIZATION_FAILED");
        run(line).exited(1).complains(&[&address, &code, "larch-admin acl add"]);
    };
    let (produce, consume) = ("producer -t orders", "consumer -t orders -e -G billing");
    run(produce).exited(1).complains(&[&address, "the right to write to a topic"]);
    denied(consume, "TOPIC");
    for line in ["admin user list", "admin acl list", "admin quota list"] {
        denied(line, "CLUSTER");
    }
    run("admin cluster status").exited(1).complains(&[&address, "denied", "larch-admin acl add"]);

    let given = acls(&larch, "add --principal CN=ann --producer --topic orders");
    assert_eq!(
        given,
        ["write", "create", "describe"].map(|it| format!("User:CN=ann allow {it} orders"))
    );
    run(produce).success();
    denied("producer -t other", "TOPIC");
    denied("consumer -t orders -e", "TOPIC");
    denied(consume, "GROUP");
    denied("admin topic delete orders --yes", "TOPIC");
    acls(&larch, "add --principal User:CN=ann --consumer --topic orders --group billing");
    assert_eq!(run(consume).success().text(), "a\n");

    acls(&larch, "add --principal * --deny --operation write --topic ord --prefixed");
    denied(produce, "CLUSTER");
    acls(&larch, "remove --topic ord --prefixed --deny");
    run(produce).success();
}

#[test]
fn acls_are_listed_by_what_they_apply_to_and_removed_by_what_they_say() {
    let larch = broker(ACLS);
    let added =
        admin_json(&larch, "acl add --principal bob --cluster --operation alter --host ::1");
    let expected = json!([{
        "resource_type": "cluster", "name": "kafka-cluster", "pattern": "literal",
        "principal": "User:bob", "host": "::1", "permission": "allow", "operation": "alter",
    }]);
    assert_eq!((&added, &admin_json(&larch, "acl list")), (&expected, &expected));
    assert!(admin(&larch, "acl list").run().success().text().starts_with("RESOURCE  NAME"));

    acls(&larch, "add --principal ann --operation read,write --topic orders --topic other");
    acls(&larch, "add --principal * --operation describe --topic ord --prefixed");
    acls(&larch, "add --principal ann --operation delete --topic * --deny");
    let [denial, read, write, shared] = [
        "User:ann deny delete *",
        "User:ann allow read orders",
        "User:ann allow write orders",
        "User:* allow describe ord",
    ];
    assert_eq!(acls(&larch, "list --topic orders"), [denial, read, write, shared]);
    assert_eq!(acls(&larch, "list --principal eve"), [shared]);
    assert_eq!(acls(&larch, "list --deny"), [denial]);

    assert_eq!(acls(&larch, "remove --topic orders --operation write"), [write]);
    assert_eq!(acls(&larch, "remove --principal ann").len(), 3);
    assert_eq!(acls(&larch, "list --principal ann"), [denial, shared]);
    admin(&larch, "acl remove --principal ann").run().exited(1).complains(&["no ACL matches"]);
}

#[test]
fn quotas_are_set_listed_and_removed() {
    let larch = broker("");
    let quota = |user: &str, client_id: Option<&str>, produce: Option<u64>, fetch: Option<u64>| {
        json!({
            "user": user, "client_id": client_id,
            "producer_byte_rate": produce, "consumer_byte_rate": fetch,
        })
    };
    admin_json(&larch, "quota set --for-user ann --produce 1MiB");
    let ann = quota("ann", None, Some(1 << 20), Some(2000));
    assert_eq!(admin_json(&larch, "quota set --for-user ann --fetch 2kB/s"), json!([ann]));
    admin_json(&larch, "quota set --default-user --for-client app --fetch 500");
    let app = quota("<default>", Some("app"), None, Some(500));
    assert_eq!(admin_json(&larch, "quota list"), json!([app, ann]));
    assert!(admin(&larch, "quota list").run().success().text().contains("1.0 MiB/s"));

    let removed = admin_json(&larch, "quota remove --for-user ann --fetch");
    assert_eq!(removed["removed"], json!(["consumer_byte_rate"]));
    admin(&larch, "quota remove --for-user ann --fetch")
        .run()
        .exited(1)
        .complains(&["no such quota"]);
    admin_json(&larch, "quota remove --default-user --for-client app");
    assert_eq!(admin_json(&larch, "quota list"), json!([quota("ann", None, Some(1 << 20), None)]));
}
