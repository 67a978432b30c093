//! A broker with ACLs on. Its plain listener is for a super user, and Ann has what a test gives her.

use larch_protocol::ErrorCode;
use larch_protocol::acl::{
    Acl, CLUSTER_NAME, Operation, Pattern, Permission, ResourceType, WILDCARD,
};
use larch_tests::raw::{Connection, batch};
use larch_tests::{Broker, Larch};

use super::security_requests::{create_acls, delete_acls};

pub const ANN: &str = "ann";
pub const PASSWORD: &str = "open sesame";

pub const OK: ErrorCode = ErrorCode::NONE;
pub const TOPIC_DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
pub const GROUP_DENIED: ErrorCode = ErrorCode::GROUP_AUTHORIZATION_FAILED;
pub const CLUSTER_DENIED: ErrorCode = ErrorCode::CLUSTER_AUTHORIZATION_FAILED;

/// Gives the broker, and a connection of Ann's.
pub fn start() -> (Larch, Connection) {
    let security = "security.acls = true\nsecurity.super_users = ['User:admin', 'User:ANONYMOUS']";
    let larch = Larch::builder().logins().toml(security).start();
    larch.create_user(ANN, PASSWORD);
    let ann = larch.connect_as(ANN, PASSWORD);
    (larch, ann)
}

/// Creates topics of one partition, each with its name as its one record.
pub fn create_topics(larch: &Larch, names: &[&str]) {
    let mut root = larch.connect();
    for name in names {
        root.create_topic(name, 1, &[]);
        root.produce(name, 0, batch([name])).unwrap();
    }
}

/// Puts these in place of all of Ann's ACLs.
#[track_caller]
pub fn give(larch: &Larch, acls: &[Acl]) {
    let mut root = larch.connect();
    let deleted = root.call(&delete_acls(&format!("User:{ANN}")), 3);
    assert_eq!(deleted.filter_results[0].error_code, 0, "{deleted:?}");
    let created = root.call(&create_acls(acls), 3);
    assert!(created.results.iter().all(|it| it.error_code == 0), "{created:?}");
}

/// Lets Ann do one thing, from anywhere.
pub fn allow(operation: Operation, resource_type: ResourceType, name: &str) -> Acl {
    Acl {
        resource_type,
        pattern: Pattern::Literal,
        name: if resource_type == ResourceType::Cluster { CLUSTER_NAME } else { name }.into(),
        principal: format!("User:{ANN}"),
        host: WILDCARD.into(),
        operation,
        permission: Permission::Allow,
    }
}

pub fn deny(operation: Operation, resource_type: ResourceType, name: &str) -> Acl {
    Acl { permission: Permission::Deny, ..allow(operation, resource_type, name) }
}

/// An `authorized_operations`.
pub fn bits(operations: &[Operation]) -> i32 {
    operations.iter().map(|it| 1 << it.to_wire()).sum()
}
