//! Which ACLs apply to a request, and what is said of a denial.

use larch_protocol::acl::Operation::*;
use larch_protocol::acl::ResourceType::{Cluster, Group, Topic};
use larch_protocol::acl::{ANY_USER, Acl, Pattern};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::raw::request;
use larch_tests::tools::wait_logged;
use larch_tests::{Broker, wait_for};

use super::members;
use super::site::*;

#[test]
fn names_prefixes_hosts_and_principals_choose_the_acls_and_a_denial_wins() {
    let (larch, mut ann) = start();
    let names = ["app-a", "app-b", "other"];
    create_topics(&larch, &names);
    let mut readable = |acls: &[Acl]| {
        give(&larch, acls);
        names.map(|name| match ErrorCode(ann.fetch(name, 0, 0).error_code) {
            OK => true,
            TOPIC_DENIED => false,
            other => panic!("{other}"),
        })
    };
    let prefix = |acl| Acl { pattern: Pattern::Prefixed, ..acl };
    let from = |host: &str, acl| Acl { host: host.into(), ..acl };
    let all = || allow(Read, Topic, "*");

    assert_eq!(readable(&[allow(Read, Topic, "app-a")]), [true, false, false]);
    assert_eq!(readable(&[allow(Read, Topic, "app-"), allow(Read, Group, "*")]), [false; 3]);
    assert_eq!(readable(&[prefix(allow(All, Topic, "app-"))]), [true, true, false]);
    assert_eq!(readable(&[all(), deny(Read, Topic, "app-b")]), [true, false, true]);
    let narrower = allow(Read, Topic, "app-a");
    assert_eq!(readable(&[narrower, prefix(deny(All, Topic, "app"))]), [false; 3]);
    assert_eq!(readable(&[from("127.0.0.1", all())]), [true; 3]);
    assert_eq!(readable(&[from("127.0.0.2", all())]), [false; 3]);
    assert_eq!(readable(&[all(), from("127.0.0.1", deny(Read, Topic, "*"))]), [false; 3]);
    assert_eq!(readable(&[all(), from("127.0.0.2", deny(Read, Topic, "*"))]), [true; 3]);
    assert_eq!(readable(&[Acl { principal: "User:bob".into(), ..all() }]), [false; 3]);
    let anybody = |acl| Acl { principal: ANY_USER.into(), ..acl };
    assert_eq!(readable(&[anybody(all())]), [true; 3]);
    // Not even that holds back a super user.
    assert_eq!(readable(&[anybody(deny(All, Topic, "*"))]), [false; 3]);
    assert_eq!(larch.connect().read_values("other", 0), ["other"]);
}

#[test]
fn authorized_operations_are_those_that_the_client_has() {
    let (larch, mut ann) = start();
    let group = members::Group::new(&larch, "t", 1);
    assert_eq!(group.consumer("a").heartbeat(), OK);
    let classic = members::Group { name: "c", ..group }.served();
    let _member = classic.sole_classic(&[]);
    let mut told = |acls: &[Acl]| {
        give(&larch, acls);
        let mut metadata = request::metadata(&["t"], false);
        metadata.include_topic_authorized_operations = true;
        metadata.include_cluster_authorized_operations = true;
        let metadata = ann.call(&metadata, 10);
        let paged = ann.call(&DescribeTopicPartitionsRequest::default(), 0);
        let cluster =
            message!(DescribeClusterRequest { include_cluster_authorized_operations: true });
        let (groups, group_ids) = (vec![classic.id()], vec![group.id()]);
        let include_authorized_operations = true;
        let old = message!(DescribeGroupsRequest { groups, include_authorized_operations });
        let new =
            message!(ConsumerGroupDescribeRequest { group_ids, include_authorized_operations });
        let pairs = [
            [
                metadata.topics[0].topic_authorized_operations,
                paged.topics[0].topic_authorized_operations,
            ],
            [
                ann.call(&old, 6).groups[0].authorized_operations,
                ann.call(&new, 1).groups[0].authorized_operations,
            ],
            [
                metadata.cluster_authorized_operations,
                ann.call(&cluster, 2).cluster_authorized_operations,
            ],
        ];
        pairs.map(|[first, second]| {
            assert_eq!(first, second);
            first
        })
    };
    let few = [allow(Write, Topic, "t"), allow(Read, Group, "*"), allow(Create, Cluster, "")];
    assert_eq!(told(&few), [bits(&[Write, Describe]), bits(&[Read, Describe]), 0]);
    let most = [
        allow(All, Topic, "t"),
        deny(Delete, Topic, "t"),
        allow(All, Group, "*"),
        allow(Alter, Cluster, ""),
    ];
    let expected = [
        bits(&[Read, Write, Create, Alter, Describe, DescribeConfigs, AlterConfigs]),
        bits(&[Read, Delete, Describe, DescribeConfigs, AlterConfigs]),
        bits(&[Alter, Describe]),
    ];
    assert_eq!(told(&most), expected);
}

#[test]
fn a_denial_is_logged_with_its_text_escaped_and_a_flood_of_them_is_not() {
    let (larch, mut ann) = start();
    let mut describe = |groups| ann.call(&message!(DescribeGroupsRequest { groups }), 5).groups;
    assert_eq!(describe(vec!["one\nERROR forged".into()])[0].error_code, GROUP_DENIED.0);
    wait_logged(
        &larch,
        &["denied a request", "User:ann", "describe", "group", r"one\nERROR forged"],
    );

    let flood = 20_000;
    assert_eq!(describe((0..flood).map(|n| n.to_string().into()).collect()).len(), flood);
    let lines = wait_for("a line after the flood", || {
        describe(vec!["the last".into()]);
        larch.has_logged(&["the last"]).then(|| larch.log().matches("denied a request").count())
    });
    assert!(lines < flood / 10, "{lines}");
    assert!(larch.has_logged(&["denied a request", "held_back"]));
}
