//! An operator's word on a whole broker, and on the cluster's format.

use crate::*;

#[test]
fn a_throttle_changes_only_the_rates_that_are_named_and_outlasts_a_restart() {
    let (mut cluster, node) = (Cluster::of(1), NodeId(1));
    cluster.apply(SetThrottle { node, leader: Some(Some(5)), follower: Some(Some(6)) }).unwrap();
    cluster.apply(SetThrottle { node, leader: Some(None), follower: None }).unwrap();
    cluster.apply(registration(1, &[10])).unwrap();
    let throttle = cluster.image.broker(node).unwrap().throttle;
    assert_eq!(throttle, Throttle { leader: None, follower: Some(6) });
    let stranger = cluster.apply(SetThrottle { node: NodeId(2), leader: None, follower: None });
    assert_eq!(code(&stranger), ErrorCode::BROKER_ID_NOT_REGISTERED);
}

#[test]
fn a_broker_is_unregistered_only_without_replicas_and_no_tombstone_waits_for_it() {
    let (mut cluster, node) = (Cluster::of(2), NodeId(2));
    let id = cluster.placed_on("t", &[2], &[]).topic;
    let refusal = cluster.apply(UnregisterBroker { node }).unwrap_err();
    assert_eq!(refusal.message, "broker 2 still has a replica of t:0");
    cluster.apply(deletion("t")).unwrap();
    cluster.apply(UnregisterBroker { node }).unwrap();
    assert!(cluster.image.broker(node).is_none() && !cluster.image.is_deleted(id));
    let late = cluster.apply(SetFenced { sender: cluster.brokers[1], fenced: false });
    assert_eq!(code(&late), ErrorCode::BROKER_ID_NOT_REGISTERED);
}

#[test]
fn a_removal_needs_a_leader_to_copy_each_partition_from() {
    let mut cluster = Cluster::of(2);
    cluster.placed_on("t", &[1, 2], &[]);
    let refusal = |cluster: &Cluster, node| {
        cluster.image.require_copies_beside(NodeId(node)).err().map(|it| it.message)
    };
    cluster.fence(2);
    assert_eq!([1, 2].map(|node| refusal(&cluster, node)), [None, None]);
    cluster.fence(1);
    assert!(refusal(&cluster, 1).unwrap().contains("the only good copy of t:0"));
    assert!(refusal(&cluster, 2).unwrap().contains("t:0 has no leader"));
}

#[test]
fn the_format_rises_only_to_what_every_broker_supports_and_then_keeps_old_ones_out() {
    let mut cluster = Cluster::of(2);
    let newer = |node| RegisterBroker { formats: 1..=2, ..registration(node, &[]) };
    cluster.apply(newer(1)).unwrap();
    cluster.fence(2);
    let refusal = cluster.apply(RaiseFormat { version: 2 }).unwrap_err();
    assert!(refusal.message.starts_with("broker 2 supports format versions 1 to 1"), "{refusal}");
    cluster.apply(newer(2)).unwrap();
    cluster.apply(RaiseFormat { version: 2 }).unwrap();
    assert_eq!(code(&cluster.apply(RaiseFormat { version: 1 })), ErrorCode::INVALID_UPDATE_VERSION);
    assert_eq!(code(&cluster.apply(registration(2, &[]))), ErrorCode::UNSUPPORTED_VERSION);
    assert_eq!(cluster.image.format_version(), 2);
}
