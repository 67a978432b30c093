//! Groups, for a client that may see some of them and some of their topics.

use larch_protocol::acl::Operation::*;
use larch_protocol::acl::ResourceType::{self, Cluster, Topic};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::Broker;

use super::members::Group;
use super::site::*;
use super::support::*;

#[test]
fn offsets_and_lists_hold_only_the_groups_and_topics_that_may_be_described() {
    let (larch, mut ann) = start();
    let (open, closed) = (Group::new(&larch, "open", 1), Group::new(&larch, "closed", 1));
    let to_both = |offset| {
        let mut request = open.commit_request(0, offset);
        request.topics.extend(closed.commit_request(0, offset).topics);
        request
    };
    assert_eq!([open.send_commit(to_both(1), 9), closed.commit(0, 1)], [OK; 2]);
    give(&larch, &[allow(Read, ResourceType::Group, "open"), allow(Read, Topic, "open")]);

    let reply = ann.call(&to_both(2), 9);
    let told = reply.topics.iter().map(|it| (&*it.name, ErrorCode(it.partitions[0].error_code)));
    assert_eq!(Vec::from_iter(told), [("open", OK), ("closed", TOPIC_DENIED)]);
    assert_eq!(open.offsets(), [(0, 1), (0, 2)]);

    let old = ann.call(&message!(OffsetFetchRequest { group_id: open.id(), topics: None }), 7);
    assert_eq!(Vec::from_iter(old.topics.iter().map(|it| &*it.name)), ["open"]);
    let all_of = |group: Group<'_>| {
        message!(offset_fetch_request::OffsetFetchRequestGroup {
            group_id: group.id(),
            topics: None
        })
    };
    let new =
        ann.call(&message!(OffsetFetchRequest { groups: [open, closed].map(all_of).into() }), 9);
    let told = new.groups.iter().map(|group| {
        (ErrorCode(group.error_code), Vec::from_iter(group.topics.iter().map(|it| &*it.name)))
    });
    assert_eq!(Vec::from_iter(told), [(OK, vec!["open"]), (GROUP_DENIED, vec![])]);

    let mut listed = || {
        let groups = ann.call(&ListGroupsRequest::default(), 5).groups;
        let mut ids = Vec::from_iter(groups.iter().map(|it| it.group_id.to_string()));
        ids.sort();
        ids
    };
    assert!(closed.listed(ListGroupsRequest::default(), 5).is_some());
    assert_eq!(listed(), ["open"]);
    give(&larch, &[allow(Describe, Cluster, "")]);
    assert_eq!(listed(), ["closed", "open"]);
}

#[test]
fn a_pattern_matches_only_the_topics_that_its_member_may_describe() {
    let (larch, connection) = start();
    let group = Group::new(&larch, "t-open", 1);
    larch.connect().create_topic("t-closed", 2, &[]);
    let member = allow(Read, ResourceType::Group, "t-open");
    let (few, all) =
        ([member.clone(), allow(Read, Topic, "t-open")], [member, allow(Read, Topic, "*")]);
    give(&larch, &few);
    let mut ann = group.consumer("ann");
    ann.connection = connection;
    ann.request.subscribed_topic_names = None;
    ann.request.subscribed_topic_regex = Some("t-.*".into());
    assert_eq!((ann.heartbeat(), ann.owned().len()), (OK, 1));

    // What is hidden from her goes to a member that may have it.
    let mut root = group.consumer("root");
    root.request.subscribed_topic_names = Some(vec!["t-closed".into()]);
    root.wait_owning(2);
    assert_eq!((ann.heartbeat(), ann.owned().len(), root.heartbeat_at(-1)), (OK, 1, OK));
    assert_eq!((ann.heartbeat(), ann.owned().len()), (OK, 1));

    give(&larch, &all);
    ann.wait_owning(3);
    give(&larch, &few);
    ann.wait_owning(1);
}

#[test]
fn a_denied_search_for_a_coordinator_does_not_make_the_offsets_topic() {
    let (larch, mut ann) = start();
    let reply =
        ann.call(&message!(FindCoordinatorRequest { coordinator_keys: vec!["g".into()] }), 4);
    assert_eq!(reply.coordinators[0].error_code, GROUP_DENIED.0);
    assert_eq!(ann.call(&FindCoordinatorRequest::default(), 4).coordinators, []);
    assert_eq!(topic_names(&mut larch.connect()), [""; 0]);
}
