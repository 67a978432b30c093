//! `TransactionalProducer` and its readers, against Larch and Apache Kafka.

use std::time::Duration;

use larch_client::{
    CommitError, ConsumerConfig, Error, ErrorCode, GroupConfig, GroupConsumer, GroupEvent,
    Isolation, Offset, OffsetQuery, Offsets, PartitionIndex, ProducerConfig, Record, Start,
    Transaction, TransactionConfig, TransactionalProducer,
};
use larch_protocol::message;
use larch_protocol::wire::LeaveGroupRequest;
use larch_tests::{Run, tools, wait_until};

use crate::library::{assigned, config, next, read, start};
use crate::site::{PARTITIONS, Site, lines};

on_both!(
    readers_see_committed_transactions_whole_and_nothing_else,
    a_refused_record_aborts_its_transaction_and_a_large_batch_does_not,
    a_newer_producer_fences_the_old_one_and_aborts_its_transaction,
    input_is_read_again_after_an_abort_and_not_after_a_commit,
    a_new_member_waits_for_the_offsets_of_an_open_transaction,
    a_member_cannot_commit_input_that_it_has_given_up,
);

pub fn producer(site: &Site) -> TransactionalProducer {
    producer_with(site, TransactionConfig::new(id(site))).unwrap()
}

fn producer_with(site: &Site, config: TransactionConfig) -> Result<TransactionalProducer, Error> {
    site.run(site.client.transactional_producer(config.timeout(Duration::from_secs(600))))
}

/// The transactional id of this site's producers.
pub fn id(site: &Site) -> String {
    format!("{}-id", site.group)
}

/// Begins a transaction, and waits until `value` is stored in each of `partitions`.
#[track_caller]
pub fn write<'a>(
    site: &Site,
    producer: &'a mut TransactionalProducer,
    partitions: impl IntoIterator<Item = u32>,
    value: &str,
) -> Transaction<'a> {
    site.run(async {
        let (transaction, mut deliveries) = (producer.begin().await.unwrap(), Vec::new());
        for partition in partitions {
            let record = Record::to(&site.topic).partition(PartitionIndex(partition));
            deliveries.push(transaction.send(record.value(value)).await.unwrap());
        }
        for delivery in deliveries {
            delivery.await.unwrap();
        }
        transaction
    })
}

/// Waits for the markers, which are written after the answer to a commit or an abort.
#[track_caller]
pub fn wait_ended(site: &Site) {
    let all = Vec::from_iter((0..PARTITIONS).map(PartitionIndex));
    let ends = |isolation| {
        site.run(site.client.offsets(&site.topic, &all, OffsetQuery::End(isolation))).unwrap()
    };
    wait_until("every transaction to end", || {
        let described = site.run(site.client.admin().describe_transaction(&id(site))).unwrap();
        !described.summary.is_open()
            && ends(Isolation::ReadCommitted) == ends(Isolation::ReadUncommitted)
    });
}

/// The values of each partition, up to its end.
#[track_caller]
pub fn values(site: &Site, isolation: Isolation) -> [String; PARTITIONS as usize] {
    site.run(async {
        let config = ConsumerConfig::new().isolation(isolation).stop_at_end(true);
        let (mut consumer, mut values) = (site.client.consumer(config), <[String; 4]>::default());
        consumer.assign_topic(&site.topic, Start::Beginning).await.unwrap();
        while let Some(record) = consumer.next().await.unwrap() {
            values[record.partition.0 as usize] += str::from_utf8(&record.value.unwrap()).unwrap();
        }
        values
    })
}

fn commit_input(
    site: &Site,
    producer: &mut TransactionalProducer,
    consumer: &mut GroupConsumer,
) -> Result<(), CommitError> {
    site.run(async {
        let mut transaction = producer.begin().await.unwrap();
        let sent = transaction.send_offsets(consumer).await;
        let committed = transaction.commit().await;
        assert_eq!(sent.is_ok(), committed.is_ok(), "{sent:?} {committed:?}");
        committed
    })
}

fn readers_see_committed_transactions_whole_and_nothing_else(site: &Site) {
    let mut producer = producer(site);
    site.run(write(site, &mut producer, 0..3, "a").commit()).unwrap();
    site.run(write(site, &mut producer, 1..4, "X").abort()).unwrap();
    drop(write(site, &mut producer, 0..1, "Y"));
    site.run(write(site, &mut producer, 0..2, "b").commit()).unwrap();
    wait_ended(site);
    assert_eq!(values(site, Isolation::ReadCommitted), ["ab", "ab", "a", ""]);

    let open = write(site, &mut producer, 2..4, "c");
    site.write_lines(vec![(0, 0, "d".into()), (3, 0, "d".into())]);
    assert_eq!(values(site, Isolation::ReadCommitted), ["abd", "ab", "a", ""]);
    assert_eq!(values(site, Isolation::ReadUncommitted), ["aYbd", "aXb", "aXc", "Xcd"]);
    site.run(open.commit()).unwrap();
    wait_ended(site);
    assert_eq!(values(site, Isolation::ReadCommitted), ["abd", "ab", "ac", "cd"]);

    // Every offset is committed, the markers' too.
    let printed = site.program("larch-consumer", "-t TOPIC -G GROUP -e").run().success();
    assert_eq!(printed.text().lines().count(), 9);
    let described = site.program("larch-admin", "group describe GROUP -J").run().success();
    assert_eq!((site.committed(), &tools::json(&described)["lag"]), (vec![7, 6, 6, 5], &0.into()));
}

fn a_refused_record_aborts_its_transaction_and_a_large_batch_does_not(site: &Site) {
    let small = format!("{}-small", site.topic);
    site.broker.create_topic(&small, 1, &[("max.message.bytes", "1000")]);
    let lingering = ProducerConfig::new().linger(Duration::from_millis(100));
    let config = TransactionConfig::new(id(site)).producer(lingering);
    let mut producer = producer_with(site, config).unwrap();
    let mut commit = |value: &str, topic: &str, count, bytes| {
        let transaction = write(site, &mut producer, 0..1, value);
        site.run(async {
            for _ in 0..count {
                let _the_commit_tells =
                    transaction.send(Record::to(topic).value(&vec![0; bytes])).await;
            }
            transaction.commit().await
        })
    };
    let refused = commit("X", &small, 1, 2000).unwrap_err();
    assert!(matches!(refused, CommitError::Failed(_)), "{refused}");
    assert_eq!(refused.cause().code(), Some(ErrorCode::MESSAGE_TOO_LARGE));
    let refused = commit("Y", "no topic", 1, 1);
    assert!(matches!(refused, Err(CommitError::Failed(Error::Invalid(_)))), "{refused:?}");
    commit("a", &small, 20, 200).unwrap();
    wait_ended(site);
    assert_eq!(values(site, Isolation::ReadCommitted), ["a", "", "", ""]);
    let sizes = site.program("larch-consumer", &format!("-t {small} -e -f %S,")).run().success();
    assert_eq!(sizes.text(), "200,".repeat(20));
}

fn a_newer_producer_fences_the_old_one_and_aborts_its_transaction(site: &Site) {
    let mut old = producer(site);
    let transaction = write(site, &mut old, 0..2, "X");
    let mut new = producer(site);
    let successor = write(site, &mut new, 1..3, "a");
    let late = site.run(transaction.commit());
    assert!(matches!(late, Err(CommitError::Failed(Error::Fenced { .. }))), "{late:?}");
    assert!(matches!(site.run(old.begin()), Err(Error::Fenced { .. })));
    site.run(successor.commit()).unwrap();
    wait_ended(site);
    assert_eq!(values(site, Isolation::ReadCommitted), ["", "a", "a", ""]);

    let endless = TransactionConfig::new(id(site)).timeout(Duration::from_secs(86_400));
    let error = site.run(site.client.transactional_producer(endless)).unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::INVALID_TRANSACTION_TIMEOUT), "{error}");
}

fn input_is_read_again_after_an_abort_and_not_after_a_commit(site: &Site) {
    site.write_lines(lines([1], 0..2));
    let mut producer = producer(site);
    let mut consumer = start(site, config(site).start(Start::End));
    assigned(site, &mut consumer);
    site.write_lines(lines([1], 2..8));
    for offsets in [2..5, 5..8] {
        assert_eq!(read(site, &mut consumer, 3), lines([1], offsets.clone()));
        let mut transaction = site.run(producer.begin()).unwrap();
        site.run(transaction.send_offsets(&mut consumer)).unwrap();
        site.run(transaction.abort()).unwrap();
        site.run(consumer.rewind()).unwrap();
        assert_eq!(read(site, &mut consumer, 3), lines([1], offsets));
        commit_input(site, &mut producer, &mut consumer).unwrap();
    }
    wait_until("the offsets to count", || site.committed() == [0, 8, 0, 0]);
}

fn a_new_member_waits_for_the_offsets_of_an_open_transaction(site: &Site) {
    site.write_lines(lines([0], 0..3));
    let other = format!("{}-other", site.topic);
    site.broker.create_topic(&other, 1, &[]);
    let mut producer = producer(site);
    let mut transaction = site.run(producer.begin()).unwrap();
    let offsets = Offsets::from([((site.topic.clone(), PartitionIndex(0)), Offset(2))]);
    site.run(transaction.set_offsets(&site.group, &offsets)).unwrap();

    // They hold up no reader of other partitions.
    let mut elsewhere = start(site, GroupConfig::new(&site.group, [other]));
    assert_eq!(assigned(site, &mut elsewhere), [0]);
    site.run(elsewhere.close()).unwrap();

    let mut consumer = start(site, config(site));
    site.wait_settled(1);
    let early =
        site.run(async { tokio::time::timeout(Duration::from_millis(300), consumer.next()).await });
    assert!(early.is_err(), "{early:?}");
    site.run(transaction.commit()).unwrap();
    assigned(site, &mut consumer);
    assert_eq!(read(site, &mut consumer, 1), lines([0], 2..3));
}

fn a_member_cannot_commit_input_that_it_has_given_up(site: &Site) {
    let is_lost =
        |outcome| matches!(outcome, Err(CommitError::Failed(Error::PartitionsLost { .. })));
    site.write(0..1);
    let mut producer = producer(site);
    let mut first = start(site, config(site));
    assigned(site, &mut first);
    read(site, &mut first, 4);
    let mut second = start(site, config(site));
    assert_eq!(next(site, &mut first), GroupEvent::Revoking);
    let share = assigned(site, &mut first);
    assert!(is_lost(commit_input(site, &mut producer, &mut first)));
    site.run(first.rewind()).unwrap();
    assert_eq!(read(site, &mut first, 2), lines(share, 0..1));
    commit_input(site, &mut producer, &mut first).unwrap();

    // This member does not know that the group has gone on without it.
    assigned(site, &mut second);
    read(site, &mut second, 2);
    for member in site.wait_settled(2).members {
        let (group_id, member_id) = (site.group.as_str().into(), member.id.as_str().into());
        let leave = message!(LeaveGroupRequest { group_id, member_id });
        assert_eq!(site.broker.connect().call(&leave, 2).error_code, 0);
    }
    assert!(is_lost(commit_input(site, &mut producer, &mut second)));
    wait_ended(site);
    assert_eq!(site.committed(), [1, 1]);
}
