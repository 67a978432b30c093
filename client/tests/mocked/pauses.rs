//! Brokers that ask for a pause, and brokers that close a quiet connection.
//!
//! A busy machine can run out a short timeout before the pause begins. Such a test starts again.

use std::time::{Duration, Instant};

use larch_client::{Acks, ConsumerConfig, Delivery, Producer, ProducerConfig, Record, Start};
use larch_protocol::versions::Api;
use tokio::time::timeout;

use crate::cluster::{Cluster, Fault};
use crate::consumer::cluster_with;
use crate::{bounded, until};

const SHORT: Duration = Duration::from_millis(300);

async fn send(producer: &Producer) -> Delivery {
    producer.send(Record::to("t").value("v")).await.unwrap()
}

async fn producer(config: ProducerConfig, throttle_time_ms: i32) -> (Cluster, Producer) {
    let (cluster, client) = Cluster::start().await;
    cluster.state().throttle_time_ms = throttle_time_ms;
    (cluster, client.producer(config).await.unwrap())
}

#[tokio::test]
async fn a_producer_goes_on_once_the_pause_is_over() {
    let (_cluster, producer) = producer(ProducerConfig::new(), SHORT.as_millis() as i32).await;
    let began = Instant::now();
    for _ in 0..2 {
        bounded(send(&producer).await).await.unwrap();
    }
    assert!(began.elapsed() >= SHORT);
}

#[tokio::test]
async fn a_throttled_producer_neither_sends_nor_times_out() {
    let (cluster, producer) = bounded(async {
        loop {
            let (cluster, producer) =
                producer(ProducerConfig::new().delivery_timeout(SHORT), i32::MAX).await;
            if send(&producer).await.await.is_ok() {
                break (cluster, producer);
            }
        }
    })
    .await;
    assert!(timeout(3 * SHORT, send(&producer).await).await.is_err());
    assert_eq!(cluster.state().produced, 1);
}

#[tokio::test]
async fn a_throttled_consumer_neither_fetches_nor_times_out() {
    let (cluster, mut consumer) = bounded(async {
        loop {
            let (cluster, client) = cluster_with("a").await;
            cluster.state().throttle_time_ms = i32::MAX;
            let mut consumer = client.consumer(ConsumerConfig::new().outage_timeout(SHORT));
            consumer.assign_topic("t", Start::Beginning).await.unwrap();
            if consumer.next().await.is_ok() {
                break (cluster, consumer);
            }
        }
    })
    .await;
    assert!(timeout(3 * SHORT, consumer.next()).await.is_err());
    assert_eq!(cluster.state().asked.iter().filter(|(api, _)| *api == Api::Fetch).count(), 1);
}

#[tokio::test]
async fn without_acks_a_connection_that_is_closed_as_idle_casts_no_doubt() {
    let (cluster, producer) = producer(ProducerConfig::new().acks(Acks::None), 0).await;
    for round in 1..=2 {
        bounded(send(&producer).await).await.unwrap();
        until(|| cluster.state().closed_idle == round).await;
    }
    bounded(producer.close()).await.unwrap();
    assert_eq!(cluster.state().log.end, 2);
}

#[tokio::test]
async fn without_acks_a_connection_that_is_closed_on_a_record_does() {
    let (cluster, producer) = producer(ProducerConfig::new().acks(Acks::None), 0).await;
    cluster.state().faults.push_back(Fault::HangUp);
    bounded(send(&producer).await).await.unwrap();
    let error = bounded(producer.close()).await.unwrap_err();
    assert!(error.to_string().contains("may be lost"), "{error}");
}
