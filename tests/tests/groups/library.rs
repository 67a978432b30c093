//! `GroupConsumer`, against Larch and Apache Kafka.

use std::time::Duration;

use larch_client::{
    Error, ErrorCode, GroupConfig, GroupConsumer, GroupEvent, Offset, PartitionIndex, Start,
};

use crate::site::{Line, Site, lines};

on_both!(
    only_what_was_given_out_is_committed_and_only_when_asked,
    a_member_may_commit_before_its_partitions_go_to_a_newcomer,
    heartbeats_keep_a_member_whose_caller_is_busy,
    a_member_that_holds_a_rebalance_up_loses_its_commit_and_joins_again,
    added_partitions_are_shared_out,
    what_cannot_work_is_an_error,
);

/// No slow moment ends this session, and a heartbeat still goes out every second.
pub fn config(site: &Site) -> GroupConfig {
    GroupConfig::new(&site.group, [&site.topic]).session_timeout(Duration::from_secs(300))
}

pub fn start(site: &Site, config: GroupConfig) -> GroupConsumer {
    site.run(site.client.group_consumer(config)).unwrap()
}

#[track_caller]
pub fn next(site: &Site, consumer: &mut GroupConsumer) -> GroupEvent {
    site.run(consumer.next()).unwrap().unwrap()
}

#[track_caller]
pub fn assigned(site: &Site, consumer: &mut GroupConsumer) -> Vec<u32> {
    match next(site, consumer) {
        GroupEvent::Assigned(all) => all.into_values().flatten().map(|index| index.0).collect(),
        other => panic!("{other:?} came before an assignment"),
    }
}

#[track_caller]
pub fn read(site: &Site, consumer: &mut GroupConsumer, count: usize) -> Vec<Line> {
    let mut lines = Vec::new();
    while lines.len() < count {
        let GroupEvent::Record(record) = next(site, consumer) else { panic!("a rebalance came") };
        let value = String::from_utf8(record.value.unwrap().into()).unwrap();
        lines.push((record.partition.0, record.offset.0, value));
    }
    lines.sort();
    lines
}

fn only_what_was_given_out_is_committed_and_only_when_asked(site: &Site) {
    site.write_lines(lines([2], 0..10));
    let mut consumer = start(site, config(site));
    assert_eq!(assigned(site, &mut consumer), [0, 1, 2, 3]);
    assert_eq!(read(site, &mut consumer, 3), lines([2], 0..3));
    let after_three = consumer.positions();
    assert_eq!(read(site, &mut consumer, 2), lines([2], 3..5));
    assert_eq!(site.committed(), [0u64; 0]);
    site.run(consumer.commit_offsets(after_three)).unwrap();
    assert_eq!(site.committed(), [0, 0, 3, 0]);
    site.run(consumer.commit()).unwrap();
    assert_eq!(read(site, &mut consumer, 2), lines([2], 5..7));
    site.run(consumer.close()).unwrap();
    assert_eq!(site.committed(), [0, 0, 5, 0]);

    // Had the first not left, this one would wait for its session to end.
    let mut consumer = start(site, config(site).start(Start::End));
    assigned(site, &mut consumer);
    assert_eq!(read(site, &mut consumer, 5), lines([2], 5..10));
}

fn a_member_may_commit_before_its_partitions_go_to_a_newcomer(site: &Site) {
    site.write(0..3);
    let mut first = start(site, config(site));
    assigned(site, &mut first);
    assert_eq!(read(site, &mut first, 12), lines(0..4, 0..3));
    let mut second = start(site, config(site));
    assert_eq!(next(site, &mut first), GroupEvent::Revoking);
    site.run(first.commit()).unwrap();
    let old_positions = first.positions();

    let shares = [assigned(site, &mut first), assigned(site, &mut second)];
    assert!(shares == [[0, 1], [2, 3]] || shares == [[2, 3], [0, 1]], "{shares:?}");
    let late = site.run(first.commit_offsets(old_positions));
    assert!(matches!(late, Err(Error::PartitionsLost { .. })), "{late:?}");
    site.write(3..5);
    for (consumer, share) in [&mut first, &mut second].into_iter().zip(shares) {
        assert_eq!(read(site, consumer, 4), lines(share, 3..5));
    }
}

fn heartbeats_keep_a_member_whose_caller_is_busy(site: &Site) {
    let session = Duration::from_secs(8);
    let mut consumer = start(site, config(site).session_timeout(session));
    assigned(site, &mut consumer);
    // The passing of this time is what is tested.
    std::thread::sleep(session + Duration::from_secs(2));
    site.write(0..1);
    assert_eq!(read(site, &mut consumer, 4), lines(0..4, 0..1));
    site.run(consumer.commit()).unwrap();
}

fn a_member_that_holds_a_rebalance_up_loses_its_commit_and_joins_again(site: &Site) {
    site.write(0..1);
    let hasty = || config(site).rebalance_timeout(Duration::from_secs(5));
    let mut slow = start(site, hasty());
    assigned(site, &mut slow);
    read(site, &mut slow, 4);
    let mut other = start(site, hasty());
    assert_eq!(assigned(site, &mut other), [0, 1, 2, 3]);
    let late = site.run(slow.commit());
    assert!(matches!(late, Err(Error::PartitionsLost { .. })), "{late:?}");
    assert_eq!(site.committed(), [0u64; 0]);

    site.run(other.close()).unwrap();
    assert_eq!(next(site, &mut slow), GroupEvent::Revoking);
    assert_eq!(assigned(site, &mut slow), [0, 1, 2, 3]);
    assert_eq!(read(site, &mut slow, 4), lines(0..4, 0..1));
}

fn added_partitions_are_shared_out(site: &Site) {
    let mut consumer = start(site, config(site));
    assigned(site, &mut consumer);
    site.run(site.client.admin().add_partitions(&site.topic, 5)).unwrap();
    site.write_lines(lines([4], 0..2));
    assert_eq!(next(site, &mut consumer), GroupEvent::Revoking);
    assert_eq!(assigned(site, &mut consumer), [0, 1, 2, 3, 4]);
    assert_eq!(read(site, &mut consumer, 2), lines([4], 0..2));
}

fn what_cannot_work_is_an_error(site: &Site) {
    let refusal = |group: &str, topics: &[&str]| {
        let config = GroupConfig::new(group, topics.iter().copied());
        site.run(site.client.group_consumer(config)).unwrap_err()
    };
    assert!(matches!(refusal("", &[&site.topic]), Error::Invalid(_)));
    assert!(matches!(refusal("g", &[]), Error::Invalid(_)));
    assert!(matches!(refusal("g", &["absent"]), Error::NoSuchTopic { .. }));

    let mut consumer = start(site, config(site).session_timeout(Duration::from_millis(1)));
    for _ in 0..2 {
        let error = site.run(consumer.next()).unwrap_err();
        assert_eq!(error.code(), Some(ErrorCode::INVALID_SESSION_TIMEOUT), "{error}");
    }

    let offsets = [(("absent".to_owned(), PartitionIndex(0)), Offset(1))].into();
    let stored = site.run(site.client.admin().set_group_offsets(&site.group, &offsets));
    assert!(matches!(stored, Err(Error::NoSuchTopic { .. })), "{stored:?}");
}
