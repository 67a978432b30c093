//! What the producer promises while brokers fail.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use larch_client::{
    Acks, Codec, Delivery, DeliveryError, Error, ErrorCode, Offset, Producer, ProducerConfig,
    Record,
};

use crate::cluster::{Cluster, Fault};
use crate::{bounded, until};

const HOUR: Duration = Duration::from_secs(3600);

/// A batch for every record.
fn unbatched() -> ProducerConfig {
    ProducerConfig::new().batch_bytes(1).linger(Duration::ZERO)
}

async fn start(config: ProducerConfig) -> (Cluster, Producer) {
    let (cluster, client) = Cluster::start().await;
    (cluster, client.producer(config).await.unwrap())
}

async fn send(producer: &Producer, values: std::ops::Range<u32>) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    for value in values {
        deliveries.push(producer.send(Record::to("t").value(&value.to_string())).await.unwrap());
    }
    deliveries
}

async fn offsets(deliveries: Vec<Delivery>) -> Vec<Option<u64>> {
    let results = bounded(join_all(deliveries)).await;
    results.into_iter().map(|result| Some(result.ok()?.offset?.0)).collect()
}

fn texts(values: impl IntoIterator<Item = u32>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

async fn deliver_through_random_faults(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let config = ProducerConfig::new().batch_bytes(random.usize(1..200));
    let (cluster, producer) = start(config.codec(Codec::ALL[random.usize(..5)])).await;
    let faults = [
        Fault::HangUp,
        Fault::StoreAndHangUp,
        Fault::StoreAndHandOver,
        Fault::StoreAndAnswer(ErrorCode::REQUEST_TIMED_OUT),
        Fault::Refuse(ErrorCode::NOT_ENOUGH_REPLICAS),
        Fault::Refuse(ErrorCode::KAFKA_STORAGE_ERROR),
        Fault::Refuse(ErrorCode::INVALID_RECORD),
        Fault::Refuse(ErrorCode::MESSAGE_TOO_LARGE),
    ];
    let script = (0..80).map(|_| *faults.get(random.usize(..32)).unwrap_or(&Fault::None));
    cluster.state().faults.extend(script);

    let results = bounded(join_all(send(&producer, 0..200).await)).await;
    let log: Vec<u32> =
        cluster.state().log.values().iter().map(|value| value.parse().unwrap()).collect();
    assert!(log.is_sorted_by(|a, b| a < b), "seed {seed} repeats or reorders: {log:?}");
    assert!(results.iter().filter(|result| result.is_ok()).count() >= 100, "seed {seed}");
    for (value, result) in (0..).zip(results) {
        let place = log.binary_search(&value).ok().map(|at| Offset(at as u64));
        match result {
            Ok(ack) => {
                assert!(place.is_some() && ack.offset == place, "seed {seed}, record {value}")
            }
            Err(error) => {
                assert!(!error.cause().is_retriable(), "seed {seed} gave up early: {error}");
                let honest = place.is_none() || matches!(error, DeliveryError::Unknown(_));
                assert!(honest, "seed {seed} stored record {value}, which it calls failed");
            }
        }
    }
}

#[tokio::test]
async fn every_result_is_true_whatever_faults_come() {
    join_all((0..60).map(deliver_through_random_faults)).await;
}

#[tokio::test]
async fn five_batches_fly_at_once_and_are_stored_once_when_a_hung_leader_is_replaced() {
    let (cluster, producer) = start(unbatched()).await;
    cluster.state().faults.extend([Fault::None, Fault::StoreAndFallSilent]);
    let deliveries = send(&producer, 0..20).await;
    until(|| cluster.state().produced >= 6).await;
    assert_eq!(cluster.state().log.values(), texts(0..6));
    cluster.state().hung = Some(0);
    cluster.state().hand_over();
    assert_eq!(offsets(deliveries).await, Vec::from_iter((0..20).map(Some)));
    assert_eq!(cluster.state().log.values(), texts(0..20));
}

#[tokio::test]
async fn a_dead_connection_to_a_leader_that_leads_anew_is_given_up() {
    let (cluster, producer) = start(unbatched()).await;
    cluster.state().faults.push_back(Fault::StoreAndFallSilent);
    let deliveries = send(&producer, 0..3).await;
    until(|| cluster.state().produced == 1).await;
    cluster.state().log.epoch += 2;
    assert_eq!(offsets(deliveries).await, [Some(0), Some(1), Some(2)]);
    assert_eq!(cluster.state().log.values(), texts(0..3));
}

#[tokio::test]
async fn a_cut_off_leader_cannot_hide_its_successor_from_the_producer() {
    let (cluster, producer) = start(unbatched()).await;
    cluster.state().faults.push_back(Fault::StoreAndFallSilent);
    let deliveries = send(&producer, 0..3).await;
    until(|| cluster.state().produced == 1).await;
    cluster.state().cut_off = Some((0, 0));
    cluster.state().hand_over();
    assert_eq!(offsets(deliveries).await, [Some(0), Some(1), Some(2)]);
}

#[tokio::test]
async fn too_few_replicas_before_or_after_the_append_store_a_record_once() {
    let (cluster, producer) = start(unbatched()).await;
    cluster.state().faults.extend([
        Fault::Refuse(ErrorCode::NOT_ENOUGH_REPLICAS),
        Fault::StoreAndAnswer(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND),
    ]);
    assert_eq!(offsets(send(&producer, 0..2).await).await, [Some(0), Some(1)]);
    assert_eq!(cluster.state().log.values(), texts(0..2));
}

#[tokio::test]
async fn a_refused_first_batch_is_not_overtaken() {
    for acks in [Acks::All, Acks::Leader] {
        let (cluster, producer) = start(unbatched().acks(acks)).await;
        cluster.state().faults.push_back(Fault::Refuse(ErrorCode::NOT_LEADER_OR_FOLLOWER));
        assert_eq!(offsets(send(&producer, 0..3).await).await, [Some(0), Some(1), Some(2)]);
    }
}

#[tokio::test]
async fn after_a_definite_failure_the_rest_go_on_under_a_new_epoch_or_id() {
    for (first_epoch, expected) in [(0, (1, 1)), (i16::MAX - 1, (2, i16::MAX - 1))] {
        let (cluster, client) = Cluster::start().await;
        cluster.state().first_epoch = first_epoch;
        cluster.state().faults.extend([Fault::None, Fault::Refuse(ErrorCode::INVALID_RECORD)]);
        let producer = client.producer(unbatched()).await.unwrap();
        let mut deliveries = send(&producer, 0..5).await;
        assert!(matches!(bounded(deliveries.remove(1)).await, Err(DeliveryError::Failed(_))));
        assert_eq!(offsets(deliveries).await, [Some(0), Some(1), Some(2), Some(3)]);
        let state = cluster.state();
        assert_eq!(state.log.values(), texts([0, 2, 3, 4]));
        let stamp = state.log.batches().last().unwrap().header.producer.unwrap();
        assert_eq!((stamp.id.0, stamp.epoch.to_wire()), expected);
    }
}

#[tokio::test]
async fn a_timeout_is_unknown_only_if_the_record_may_be_stored() {
    let refused = Fault::Refuse(ErrorCode::NOT_ENOUGH_REPLICAS);
    for (first, stored) in [(refused, false), (Fault::StoreAndHangUp, true)] {
        let (cluster, producer) = start(unbatched().delivery_timeout(Duration::from_secs(3))).await;
        cluster.state().faults.extend([first].into_iter().chain([refused; 1000]));
        let error = bounded(send(&producer, 0..1).await.remove(0)).await.unwrap_err();
        assert!(matches!(error.cause(), Error::TimedOut { .. }), "{error}");
        assert_eq!(error.cause().code(), Some(ErrorCode::NOT_ENOUGH_REPLICAS));
        assert_eq!(matches!(error, DeliveryError::Unknown(_)), stored, "{error}");

        // The next record must not pass for a repeat of the one that was given up.
        cluster.state().faults.clear();
        assert_eq!(offsets(send(&producer, 1..2).await).await, [Some(stored.into())]);
        assert_eq!(cluster.state().log.values().last().unwrap(), "1");
    }
}

#[tokio::test]
async fn records_linger_in_one_batch_until_a_flush_or_the_close() {
    let (cluster, producer) =
        start(ProducerConfig::new().linger(HOUR).delivery_timeout(HOUR)).await;
    let deliveries = send(&producer, 0..100).await;
    bounded(producer.flush()).await;
    assert!(deliveries.into_iter().all(|delivery| matches!(delivery.now_or_never(), Some(Ok(_)))));
    send(&producer, 100..200).await;
    bounded(producer.close()).await.unwrap();
    assert_eq!(cluster.state().log.values(), texts(0..200));
    assert_eq!(cluster.state().produced, 2);
}

#[tokio::test]
async fn send_waits_while_the_memory_is_full() {
    let config = ProducerConfig::new().memory_bytes(2500).linger(HOUR).delivery_timeout(HOUR);
    let (cluster, producer) = start(config).await;
    let value = "x".repeat(1000);
    let record = Record::to("t").value(&value);
    cluster.state().faults.push_back(Fault::StoreAndFallSilent);
    for _ in 0..2 {
        producer.send(record).await.unwrap();
    }
    let mut third = std::pin::pin!(producer.send(record));
    tokio::select! {
        _ = &mut third => panic!("a third record does not fit"),
        () = until(|| cluster.state().produced == 1) => {}
    }
    cluster.state().hand_over();
    bounded(third).await.unwrap();
    let error = producer.send(Record::to("t").value(&value.repeat(3))).await.unwrap_err();
    assert!(matches!(error, Error::Invalid(_)), "{error}");
}
