//! What a transaction promises while its coordinator and its leaders fail.

use std::time::Duration;

use larch_client::{
    Acks, Client, ClientConfig, CommitError, DeliveryError, Error, ErrorCode, Offset,
    PartitionIndex, ProducerConfig, Record, TransactionConfig, TransactionalProducer,
};

use crate::cluster::{Cluster, Fault};
use crate::coordinator::Step::{self, *};
use crate::{bounded, until};

const HOUR: Duration = Duration::from_secs(3600);

/// Records leave only when they are flushed, all in one batch.
fn config() -> TransactionConfig {
    let patient = ProducerConfig::new().linger(HOUR).delivery_timeout(HOUR);
    TransactionConfig::new("id").timeout(HOUR).producer(patient)
}

async fn start() -> (Cluster, TransactionalProducer) {
    let (cluster, client) = Cluster::start().await;
    (cluster, client.transactional_producer(config()).await.unwrap())
}

fn offsets() -> larch_client::Offsets {
    [(("t".to_owned(), PartitionIndex(0)), Offset(1))].into()
}

/// Commits a record for each letter.
async fn commit(producer: &mut TransactionalProducer, letters: &str) -> Result<(), CommitError> {
    let transaction = bounded(producer.begin()).await.unwrap();
    for letter in letters.bytes() {
        transaction.send(Record::to("t").value(&[letter])).await.unwrap();
    }
    bounded(transaction.commit()).await
}

/// What the coordinator has done since the producer's start.
fn done(cluster: &Cluster) -> Vec<(Step, i16)> {
    cluster.state().coordinator.done[1..].to_vec()
}

fn stored(cluster: &Cluster) -> String {
    cluster.state().log.values().concat()
}

fn failed(outcome: Result<(), CommitError>) -> Error {
    match outcome {
        Err(CommitError::Failed(cause)) => cause,
        other => panic!("the commit gave {other:?}"),
    }
}

#[tokio::test]
async fn every_step_outlasts_a_busy_or_moving_coordinator_within_one_epoch() {
    let (cluster, client) = Cluster::start().await;
    for step in [Init, AddGroup, Offsets, AddPartition, Commit] {
        let faults = [
            Fault::Refuse(ErrorCode::CONCURRENT_TRANSACTIONS),
            Fault::Refuse(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS),
            if step == Init { Fault::HangUp } else { Fault::StoreAndHandOver },
        ];
        cluster.state().coordinator.faults.extend(faults.map(|fault| (step, fault)));
    }
    let mut producer = bounded(client.transactional_producer(config())).await.unwrap();
    let mut transaction = producer.begin().await.unwrap();
    bounded(transaction.set_offsets("g", &offsets())).await.unwrap();
    transaction.send(Record::to("t").value("a")).await.unwrap();
    bounded(transaction.commit()).await.unwrap();
    commit(&mut producer, "b").await.unwrap();
    let steps = [AddGroup, Offsets, AddPartition, Commit, AddPartition, Commit];
    assert_eq!(done(&cluster), steps.map(|step| (step, 1)));
    assert_eq!(stored(&cluster), "ab");
    assert!(cluster.state().coordinator.faults.is_empty());
}

#[tokio::test]
async fn a_request_without_a_reply_cannot_reach_the_next_transaction() {
    for step in [AddPartition, Commit] {
        let (cluster, mut producer) = start().await;
        cluster.state().coordinator.faults.push_back((step, Fault::StoreAndHangUp));
        commit(&mut producer, "a").await.unwrap();
        cluster.state().coordinator.faults.push_back((Init, Fault::StoreAndHangUp));
        commit(&mut producer, "b").await.unwrap();
        let expected = [(AddPartition, 1), (Commit, 1), (Init, 2), (AddPartition, 2), (Commit, 2)];
        assert_eq!((done(&cluster), stored(&cluster)), (expected.into(), "ab".into()));
    }
}

#[tokio::test]
async fn a_hung_coordinator_is_left_for_its_successor() {
    let (cluster, mut producer) = start().await;
    cluster.state().coordinator.faults.push_back((Commit, Fault::StoreAndFallSilent));
    let replacing = async {
        until(|| done(&cluster).contains(&(Commit, 1))).await;
        cluster.state().hand_over();
    };
    tokio::join!(commit(&mut producer, "a"), replacing).0.unwrap();
}

#[tokio::test]
async fn a_refused_record_fails_the_commit_and_the_next_transaction_has_a_new_epoch() {
    for code in [
        ErrorCode::INVALID_RECORD,
        ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
        ErrorCode::UNKNOWN_PRODUCER_ID,
        ErrorCode::TRANSACTION_ABORTABLE,
    ] {
        let (cluster, mut producer) = start().await;
        commit(&mut producer, "a").await.unwrap();
        cluster.state().faults.push_back(Fault::Refuse(code));
        assert_eq!(failed(commit(&mut producer, "X").await).code(), Some(code));
        commit(&mut producer, "b").await.unwrap();
        let expected = [(AddPartition, 1), (Abort, 1), (Init, 2), (AddPartition, 2), (Commit, 2)];
        assert_eq!((&done(&cluster)[2..], &*stored(&cluster)), (&expected[..], "ab"));
    }
}

#[tokio::test]
async fn a_refused_partition_or_offset_fails_the_commit() {
    let denied = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
    for step in [AddGroup, Offsets, AddPartition, Commit] {
        let (cluster, mut producer) = start().await;
        cluster.state().coordinator.faults.push_back((step, Fault::Refuse(denied)));
        let mut transaction = producer.begin().await.unwrap();
        transaction.send(Record::to("t").value("X")).await.unwrap();
        let sent = transaction.set_offsets("g", &offsets()).await;
        assert_eq!(sent.is_err(), matches!(step, AddGroup | Offsets), "{step:?}");
        assert_eq!(failed(bounded(transaction.commit()).await).code(), Some(denied), "{step:?}");
        commit(&mut producer, "a").await.unwrap();
        let commits = done(&cluster).into_iter().filter(|it| it.0 == Commit);
        assert_eq!(Vec::from_iter(commits), [(Commit, 2)], "{step:?}");
    }
}

#[tokio::test]
async fn a_batch_that_is_too_large_is_split_under_the_same_epoch() {
    let (cluster, mut producer) = start().await;
    commit(&mut producer, "ab").await.unwrap();
    let too_large = Fault::Refuse(ErrorCode::MESSAGE_TOO_LARGE);
    cluster.state().faults.extend([too_large, Fault::StoreAndHangUp, Fault::None, too_large]);
    commit(&mut producer, "cdefghij").await.unwrap();
    assert_eq!(stored(&cluster), "abcdefghij");
    assert_eq!(done(&cluster), [AddPartition, Commit, AddPartition, Commit].map(|it| (it, 1)));
}

#[tokio::test]
async fn an_abort_or_a_drop_sends_no_record_that_still_waits() {
    let (cluster, mut producer) = start().await;
    for aborts in [true, false] {
        let transaction = producer.begin().await.unwrap();
        let delivery = transaction.send(Record::to("t").value("X")).await.unwrap();
        if aborts {
            bounded(transaction.abort()).await.unwrap();
        }
        commit(&mut producer, "a").await.unwrap();
        assert!(matches!(delivery.await, Err(DeliveryError::Failed(Error::Aborted))));
    }
    assert_eq!(stored(&cluster), "aa");

    producer.begin().await.unwrap().set_offsets("g", &offsets()).await.unwrap();
    bounded(producer.close()).await.unwrap();
    assert_eq!(done(&cluster).last(), Some(&(Abort, 3)));
}

#[tokio::test]
async fn an_empty_transaction_asks_nothing() {
    let (cluster, mut producer) = start().await;
    commit(&mut producer, "").await.unwrap();
    producer.begin().await.unwrap().abort().await.unwrap();
    assert!(matches!(failed(producer.commit_again().await), Error::Invalid(_)));
    producer.close().await.unwrap();
    assert_eq!(done(&cluster), []);
}

#[tokio::test]
async fn a_commit_that_timed_out_is_unknown_until_it_is_repeated() {
    let (cluster, _) = Cluster::start().await;
    let address = format!("127.0.0.1:{}", cluster.state().ports[0]);
    let hasty = ClientConfig::new(&address).timeout(Duration::from_secs(3));
    let client = Client::connect(hasty).await.unwrap();
    let mut producer = client.transactional_producer(config()).await.unwrap();
    let away = (Commit, Fault::StoreAndAnswer(ErrorCode::COORDINATOR_NOT_AVAILABLE));
    cluster.state().coordinator.faults.extend([away; 1000]);
    let outcome = commit(&mut producer, "a").await;
    assert!(matches!(outcome, Err(CommitError::Unknown(Error::TimedOut { .. }))), "{outcome:?}");
    assert!(matches!(producer.begin().await, Err(Error::CommitUndecided { .. })));

    cluster.state().coordinator.faults.clear();
    producer.commit_again().await.unwrap();
    commit(&mut producer, "b").await.unwrap();
    assert!(!done(&cluster).iter().any(|it| it.0 == Abort));
}

#[tokio::test]
async fn a_cancelled_commit_is_unknown_and_cancelled_offsets_fail_theirs() {
    let (cluster, mut producer) = start().await;
    cluster.state().coordinator.faults.push_back((Commit, Fault::StoreAndFallSilent));
    tokio::select! {
        outcome = commit(&mut producer, "a") => panic!("the commit gave {outcome:?}"),
        () = until(|| done(&cluster).contains(&(Commit, 1))) => {}
    }
    assert!(matches!(producer.begin().await, Err(Error::CommitUndecided { .. })));
    cluster.state().hand_over();
    bounded(producer.commit_again()).await.unwrap();

    cluster.state().coordinator.faults.push_back((Offsets, Fault::StoreAndFallSilent));
    let (mut transaction, offsets) = (producer.begin().await.unwrap(), offsets());
    tokio::select! {
        sent = transaction.set_offsets("g", &offsets) => panic!("the offsets gave {sent:?}"),
        () = until(|| done(&cluster).contains(&(Offsets, 2))) => {}
    }
    assert!(failed(bounded(transaction.commit()).await).to_string().contains("cancelled"));
    assert!(done(&cluster).ends_with(&[(Abort, 2), (Init, 3)]));
}

#[tokio::test]
async fn fencing_is_final_and_leaves_a_commit_unknown_only_if_it_may_have_got_through() {
    let fenced = Fault::Refuse(ErrorCode::PRODUCER_FENCED);
    let busy = Fault::Refuse(ErrorCode::CONCURRENT_TRANSACTIONS);
    for (of_leader, of_coordinator, unknown) in [
        (Fault::None, vec![(AddPartition, fenced)], false),
        (Fault::Refuse(ErrorCode::INVALID_PRODUCER_EPOCH), vec![], false),
        (Fault::Refuse(ErrorCode::INVALID_TXN_STATE), vec![(Abort, fenced)], false),
        (Fault::Refuse(ErrorCode::INVALID_RECORD), vec![(Init, fenced)], false),
        (Fault::None, vec![(Commit, busy), (Commit, fenced)], false),
        (Fault::None, vec![(Commit, Fault::StoreAndHangUp), (Commit, fenced)], true),
        (Fault::None, vec![(Commit, Fault::StoreAndHandOver), (Commit, fenced)], true),
    ] {
        let (cluster, mut producer) = start().await;
        cluster.state().faults.push_back(of_leader);
        cluster.state().coordinator.faults.extend(of_coordinator);
        let error = commit(&mut producer, "a").await.unwrap_err();
        assert!(matches!(error.cause(), Error::Fenced { .. }), "{error}");
        assert_eq!(matches!(error, CommitError::Unknown(_)), unknown, "{error}");
        assert!(matches!(producer.begin().await, Err(Error::Fenced { .. })));
        assert!(matches!(producer.close().await, Err(Error::Fenced { .. })));
        assert_eq!(cluster.state().coordinator.epoch, 1, "it took the id back");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_can_move_between_threads_and_needs_an_id_and_every_replica() {
    let (cluster, client) = Cluster::start().await;
    let weak = config().producer(ProducerConfig::new().acks(Acks::Leader));
    for bad in [weak, TransactionConfig::new("")] {
        assert!(matches!(client.transactional_producer(bad).await, Err(Error::Invalid(_))));
    }
    let writing = tokio::spawn(async move {
        let mut producer = client.transactional_producer(config()).await.unwrap();
        producer.begin().await.unwrap().set_offsets("g", &offsets()).await.unwrap();
        commit(&mut producer, "a").await.unwrap();
        producer.close().await.unwrap();
    });
    writing.await.unwrap();
    assert_eq!(stored(&cluster), "a");
}
