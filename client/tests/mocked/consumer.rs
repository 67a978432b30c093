//! What the consumer makes of cut, damaged and transactional batches, and of brokers that fail.

use std::time::Duration;

use larch_client::{
    Client, Codec, Consumer, ConsumerConfig, Error, ErrorCode, Isolation, Offset, Start,
};
use larch_protocol::batch::{BatchBuilder, Header, Marker, Outcome, ProducerStamp};
use larch_protocol::wire::fetch_response::AbortedTransaction;
use larch_protocol::{ProducerEpoch, ProducerId, TxnSerial, message};

use crate::bounded;
use crate::cluster::{Cluster, Fault};

/// A log with a batch for each word, and a record for each letter.
pub async fn cluster_with(words: &str) -> (Cluster, Client) {
    let (cluster, client) = Cluster::start().await;
    write(&cluster, words);
    (cluster, client)
}

pub fn write(cluster: &Cluster, words: &str) {
    for (word, codec) in words.split(' ').zip(Codec::ALL.into_iter().cycle()) {
        let mut batch = BatchBuilder::new();
        word.bytes().for_each(|letter| batch.push(0, None, Some(&[letter]), &[]));
        cluster.state().log.push(&batch.build(codec, None));
    }
}

pub async fn assigned(client: &Client, config: ConsumerConfig, from: u64) -> Consumer {
    let mut consumer = client.consumer(config.stop_at_end(true));
    consumer.assign_topic("t", Start::Offset(Offset(from))).await.unwrap();
    consumer
}

/// The values up to the end or the first error.
pub async fn drain(consumer: &mut Consumer) -> (String, Option<Error>) {
    let mut letters = String::new();
    loop {
        match bounded(consumer.next()).await {
            Ok(Some(record)) => letters += str::from_utf8(&record.value.unwrap()).unwrap(),
            other => return (letters, other.err()),
        }
    }
}

pub async fn read_all(consumer: &mut Consumer) -> String {
    let (letters, error) = drain(consumer).await;
    assert!(error.is_none(), "{error:?}");
    letters
}

#[tokio::test]
async fn gaps_and_empty_batches_are_passed_over_however_the_reply_is_cut() {
    let (cluster, client) = Cluster::start().await;
    let leave_gap = |count| cluster.state().log.end += count;
    let leave_empty_batch = |count| {
        let log = &mut cluster.state().log;
        log.push(&Header::filler(Offset(0)..Offset(count), None).1);
        log.end += count;
    };
    leave_gap(2);
    write(&cluster, "ab");
    leave_empty_batch(3);
    leave_gap(4);
    leave_empty_batch(1);
    write(&cluster, "c");
    leave_empty_batch(2);
    for limit in [1, 100, 1000] {
        for (from, expected) in [(0, "abc"), (5, "c"), (8, "c"), (14, "")] {
            let config = ConsumerConfig::new().partition_bytes(limit);
            assert_eq!(read_all(&mut assigned(&client, config, from).await).await, expected);
        }
    }
}

#[tokio::test]
async fn a_reply_may_be_cut_anywhere_and_start_inside_a_batch() {
    let (_cluster, client) = cluster_with("abc de f ghi jk").await;
    for limit in (1..500).step_by(13) {
        let mut consumer = assigned(&client, ConsumerConfig::new().partition_bytes(limit), 1).await;
        assert_eq!(read_all(&mut consumer).await, "bcdefghijk", "cut at {limit}");
    }
}

#[tokio::test]
async fn records_past_the_end_seen_at_the_start_are_left_out() {
    let (cluster, client) = cluster_with("ab").await;
    let mut consumer = assigned(&client, ConsumerConfig::new(), 0).await;
    let again = cluster.state().log.bytes.clone();
    cluster.state().log.push(&again);
    assert_eq!(read_all(&mut consumer).await, "ab");
}

#[tokio::test]
async fn errors_hang_ups_and_new_leaders_lose_and_repeat_nothing() {
    let (cluster, client) = cluster_with("a b c d e f").await;
    let storage = Fault::Refuse(ErrorCode::KAFKA_STORAGE_ERROR);
    for fault in [Fault::HangUp, Fault::StoreAndHandOver, storage, Fault::StoreAndHandOver] {
        cluster.state().faults.extend([Fault::None, fault]);
    }
    let mut consumer = assigned(&client, ConsumerConfig::new().partition_bytes(1), 0).await;
    assert_eq!(read_all(&mut consumer).await, "abcdef");
    assert!(cluster.state().faults.is_empty());
}

#[tokio::test]
async fn a_hung_leader_times_out_and_its_successor_is_found() {
    let (cluster, client) = cluster_with("ab").await;
    let config = ConsumerConfig::new().outage_timeout(Duration::from_secs(3));
    let mut consumer = assigned(&client, config, 0).await;
    cluster.state().hung = Some(0);
    assert!(matches!(bounded(consumer.next()).await, Err(Error::TimedOut { .. })));
    cluster.state().hand_over();
    assert_eq!(read_all(&mut consumer).await, "ab");
}

#[tokio::test]
async fn a_bad_crc_is_an_error_after_the_records_before_it() {
    let (cluster, client) = cluster_with("ab cd").await;
    *cluster.state().log.bytes.last_mut().unwrap() ^= 1;
    let (letters, error) = drain(&mut assigned(&client, ConsumerConfig::new(), 0).await).await;
    assert_eq!(letters, "ab");
    assert!(
        matches!(&error, Some(Error::Damaged { offset: Offset(2), cause, .. }) if cause.contains("CRC"))
    );
}

#[tokio::test]
async fn damage_and_a_lost_offset_are_reported_and_can_be_passed() {
    for (code, times, words) in [
        (ErrorCode::CORRUPT_MESSAGE, 1, "cannot give t:0 at offset 2"),
        (ErrorCode::OFFSET_OUT_OF_RANGE, 2, "offset 2 is out of range"),
    ] {
        let (cluster, client) = cluster_with("ab cd ef").await;
        cluster
            .state()
            .faults
            .extend([Fault::None].into_iter().chain(vec![Fault::Refuse(code); times]));
        let mut consumer = assigned(&client, ConsumerConfig::new().partition_bytes(1), 0).await;
        let (letters, error) = drain(&mut consumer).await;
        assert_eq!(letters, "ab");
        assert!(error.unwrap().to_string().contains(words));
        consumer.assign_topic("t", Start::Last(2)).await.unwrap();
        assert_eq!(read_all(&mut consumer).await, "ef");
    }
}

#[tokio::test]
async fn a_batch_that_unpacks_past_the_limit_is_an_error() {
    let (_cluster, client) = cluster_with("a bcdefghijklmnop").await;
    let config = ConsumerConfig::new().decompressed_bytes_max(50);
    let (letters, error) = drain(&mut assigned(&client, config, 0).await).await;
    assert_eq!(letters, "a");
    assert!(error.unwrap().to_string().contains("more than 50 bytes"));
}

/// A transaction's record, or with the value `abort` or `commit` its marker.
fn transactional(producer: u64, value: &str) -> Vec<u8> {
    let (id, epoch) = (ProducerId(producer), ProducerEpoch(0));
    let marker = |outcome| Marker { producer: id, epoch, outcome, serial: TxnSerial(1) }.batch(0);
    match value {
        "abort" => marker(Outcome::Abort).bytes().to_vec(),
        "commit" => marker(Outcome::Commit).bytes().to_vec(),
        _ => {
            let mut batch = BatchBuilder::new();
            batch.push(0, None, Some(value.as_bytes()), &[]);
            let stamp = ProducerStamp { id, epoch, base_sequence: 0 };
            batch.build_transactional(Codec::None, stamp).to_vec()
        }
    }
}

#[tokio::test]
async fn interleaved_transactions_show_only_what_was_committed() {
    let (cluster, client) = Cluster::start().await;
    let script = [
        (1, "X"),
        (2, "a"),
        (1, "Y"),
        (2, "commit"),
        (2, "Z"),
        (1, "abort"),
        (1, "b"),
        (2, "abort"),
        (1, "commit"),
    ];
    for (producer, value) in script {
        cluster.state().log.push(&transactional(producer, value));
    }
    let aborted =
        |(producer_id, first_offset)| message!(AbortedTransaction { producer_id, first_offset });
    cluster.state().aborted = [(2, 4), (1, 0)].map(aborted).into();
    assert_eq!(read_all(&mut assigned(&client, ConsumerConfig::new(), 0).await).await, "ab");
    let everything = ConsumerConfig::new().isolation(Isolation::ReadUncommitted);
    assert_eq!(read_all(&mut assigned(&client, everything, 0).await).await, "XaYZb");
}

/// Callers must be able to spawn these futures.
#[tokio::test(flavor = "multi_thread")]
async fn the_calls_can_move_between_threads() {
    let (_cluster, client) = cluster_with("ab").await;
    let reading = tokio::spawn(async move {
        let producer = client.producer(Default::default()).await.unwrap();
        producer.send(larch_client::Record::to("t").value("c")).await.unwrap().await.unwrap();
        let described = client.admin().describe_topic("t").await.unwrap();
        assert_eq!(described.offsets[0].clone().unwrap(), Offset(0)..Offset(3));
        read_all(&mut assigned(&client, ConsumerConfig::new(), 0).await).await
    });
    assert_eq!(reading.await.unwrap(), "abc");
}
