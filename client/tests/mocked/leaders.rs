//! The consumer and the look-ups across changes of leader, with and without loss.

use larch_client::{
    Client, Consumer, ConsumerConfig, Error, ErrorCode, Isolation, LeaderEpoch, NodeId, Offset,
    OffsetQuery, PartitionIndex, Start, TopicId,
};
use larch_protocol::versions::Api;

use crate::cluster::{Cluster, Fault};
use crate::consumer::{assigned, cluster_with, drain, read_all, write};
use crate::{bounded, until};

async fn following(client: &Client, start: Start) -> Consumer {
    let mut consumer = client.consumer(ConsumerConfig::new());
    consumer.assign_topic("t", start).await.unwrap();
    consumer
}

async fn expect(consumer: &mut Consumer, letters: &str) {
    for letter in letters.bytes() {
        assert_eq!(bounded(consumer.next()).await.unwrap().unwrap().value.unwrap()[..], [letter]);
    }
}

/// Asserts that the next thing is a truncation, and returns its offset and the position.
async fn truncation(consumer: &mut Consumer) -> (u64, u64) {
    match bounded(consumer.next()).await {
        Err(Error::Truncated { at, position, .. }) => (at.0, position.0),
        other => panic!("expected a truncation, got {other:?}"),
    }
}

/// Elects a leader whose log ends at `end`.
fn elect_uncleanly(cluster: &Cluster, end: u64) {
    let mut state = cluster.state();
    state.hand_over();
    state.log.truncate(end);
}

#[tokio::test]
async fn a_new_leader_is_asked_about_the_position_before_it_is_fetched_from() {
    let (cluster, client) = cluster_with("ab").await;
    let mut consumer = following(&client, Start::Beginning).await;
    expect(&mut consumer, "ab").await;
    for (epoch, word) in [(1, "cd"), (2, "ef")] {
        cluster.state().hand_over();
        write(&cluster, word);
        expect(&mut consumer, word).await;
        let first = cluster.state().asked.iter().find(|asked| asked.1 == epoch).unwrap().0;
        assert_eq!(first, Api::OffsetForLeaderEpoch);
    }
    let state = cluster.state();
    assert!(state.asked.iter().all(|&(_, epoch)| epoch >= 0), "{:?}", state.asked);
    assert_eq!(state.asked.iter().filter(|it| it.0 == Api::OffsetForLeaderEpoch).count(), 2);
}

#[tokio::test]
async fn a_truncation_is_reported_whether_or_not_the_log_has_grown_back() {
    for regrowth in ["X", "XY ZW V"] {
        let (cluster, client) = cluster_with("ab cd ef").await;
        let mut consumer = following(&client, Start::Beginning).await;
        expect(&mut consumer, "abcdef").await;
        elect_uncleanly(&cluster, 2);
        write(&cluster, regrowth);
        let (letters, error) = drain(&mut consumer).await;
        let error = error.unwrap();
        assert!(letters.is_empty() && !error.is_retriable());
        let text = error.to_string();
        assert!(text.contains("at offset 2, below this consumer's position 6"), "{text}");
        assert!(text.contains("-p 0 -o 2"), "{text}");
        consumer.assign_topic("t", Start::Offset(Offset(2))).await.unwrap();
        expect(&mut consumer, &regrowth.replace(' ', "")).await;
    }
}

#[cfg(feature = "cli")]
#[tokio::test]
async fn the_program_prints_what_it_read_and_exits_1_after_a_truncation() {
    let (cluster, _client) = cluster_with("ab cd").await;
    let mut program = std::process::Command::new(env!("CARGO_BIN_EXE_larch-consumer"));
    program.args(["-t", "t", "-c", "5", "-b", &format!("127.0.0.1:{}", cluster.state().ports[0])]);
    let running = tokio::task::spawn_blocking(move || program.output().unwrap());
    // A second fetch shows that the first has been read.
    until(|| cluster.state().asked.iter().filter(|it| it.0 == Api::Fetch).count() >= 2).await;
    elect_uncleanly(&cluster, 2);
    let output = bounded(running).await.unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b"a\nb\nc\nd\n"[..]));
    assert!(complaint.contains("read on from offset 2 (-p 0 -o 2)"), "{complaint}");
}

#[tokio::test]
async fn a_truncation_is_found_before_anything_was_read() {
    let (cluster, client) = cluster_with("ab cd").await;
    let mut consumer = following(&client, Start::End).await;
    elect_uncleanly(&cluster, 2);
    write(&cluster, "XYZ");
    assert_eq!(truncation(&mut consumer).await, (2, 4));
}

#[tokio::test]
async fn records_of_an_epoch_that_the_new_leader_never_had_count_as_truncated() {
    let (cluster, client) = cluster_with("ab").await;
    cluster.state().hand_over();
    write(&cluster, "cd");
    let mut consumer = following(&client, Start::Beginning).await;
    expect(&mut consumer, "abcd").await;
    // The first leader returns, with a tail of its own that reaches past the position.
    cluster.state().log.truncate(2);
    cluster.state().log.epoch = 0;
    write(&cluster, "XYZ");
    cluster.state().log.epoch = 2;
    assert_eq!(truncation(&mut consumer).await, (2, 4));
}

#[tokio::test]
async fn a_truncation_above_the_position_only_brings_the_end_closer() {
    for (end, rest) in [(4, "abcd"), (0, "")] {
        let (cluster, client) = cluster_with("ab cd ef").await;
        let mut consumer = assigned(&client, ConsumerConfig::new(), 0).await;
        elect_uncleanly(&cluster, end);
        assert_eq!(read_all(&mut consumer).await, rest);
    }
}

#[tokio::test]
async fn out_of_range_is_not_believed_until_the_position_is_validated() {
    let (cluster, client) = cluster_with("a b c").await;
    let refused = Fault::Refuse(ErrorCode::OFFSET_OUT_OF_RANGE);
    cluster.state().faults.extend([Fault::None, refused, Fault::None, refused]);
    let mut consumer = assigned(&client, ConsumerConfig::new().partition_bytes(1), 0).await;
    assert_eq!(read_all(&mut consumer).await, "abc");

    let mut consumer = following(&client, Start::End).await;
    cluster.state().log.truncate(1);
    assert_eq!(truncation(&mut consumer).await, (1, 3));
}

#[tokio::test]
async fn a_topic_that_was_created_again_is_not_called_truncated() {
    let (cluster, client) = cluster_with("ab").await;
    let mut consumer = following(&client, Start::End).await;
    cluster.state().log.truncate(0);
    cluster.state().topic_id = Some(TopicId::random());
    assert!(matches!(bounded(consumer.next()).await, Err(Error::TopicReplaced { .. })));
}

#[tokio::test]
async fn a_leader_that_is_not_ready_is_asked_again() {
    let codes = [
        ErrorCode::OFFSET_NOT_AVAILABLE,
        ErrorCode::FENCED_LEADER_EPOCH,
        ErrorCode::UNKNOWN_LEADER_EPOCH,
    ];
    let (cluster, client) = cluster_with("ab").await;
    cluster.state().refusals.extend(codes);
    let mut consumer = assigned(&client, ConsumerConfig::new(), 0).await;
    assert!(cluster.state().refusals.is_empty());
    cluster.state().hand_over();
    cluster.state().refusals.extend(codes);
    cluster.state().faults.extend(codes.map(Fault::Refuse));
    assert_eq!(read_all(&mut consumer).await, "ab");
    let state = cluster.state();
    assert!(state.refusals.is_empty() && state.faults.is_empty());
}

#[tokio::test]
async fn a_cut_off_leader_that_looks_idle_is_left_and_never_returned_to() {
    let (cluster, client) = cluster_with("ab").await;
    let mut consumer = following(&client, Start::Beginning).await;
    expect(&mut consumer, "ab").await;
    cluster.state().cut_off = Some((0, 0));
    cluster.state().hand_over();
    write(&cluster, "cd");
    expect(&mut consumer, "cd").await;
    // The brokers answer look-ups in turn.
    for _ in 0..4 {
        let partition = client.topic("t").await.unwrap().partitions.remove(0);
        let new = (NodeId::from_wire(1), Some(LeaderEpoch(1)));
        assert_eq!((partition.leader, partition.leader_epoch), new);
    }
}

#[tokio::test]
async fn a_topic_with_a_new_id_may_start_its_epochs_again() {
    let (cluster, client) = Cluster::start().await;
    for epoch in [7, 0] {
        cluster.state().log.epoch = epoch;
        cluster.state().topic_id = Some(TopicId::random());
        let told = client.topic("t").await.unwrap().partitions[0].leader_epoch;
        assert_eq!(told, LeaderEpoch::from_wire(epoch));
    }
}

#[tokio::test]
async fn a_fetch_on_a_dead_connection_does_not_block_a_leader_that_leads_anew() {
    let (cluster, client) = cluster_with("ab").await;
    let mut consumer = assigned(&client, ConsumerConfig::new(), 0).await;
    cluster.state().faults.push_back(Fault::StoreAndFallSilent);
    let restart = async {
        until(|| cluster.state().faults.is_empty()).await;
        cluster.state().log.epoch += 2;
    };
    assert_eq!(tokio::join!(read_all(&mut consumer), restart).0, "ab");
}

#[tokio::test]
async fn an_offset_look_up_leaves_a_hung_leader_for_its_successor() {
    let (cluster, client) = cluster_with("ab").await;
    // With the connection open, the request itself reaches the broker.
    client.broker(NodeId::from_wire(0).unwrap()).await.unwrap();
    cluster.state().hung = Some(0);
    let query = OffsetQuery::End(Isolation::ReadCommitted);
    let fail_over = async {
        until(|| cluster.state().swallowed > 0).await;
        cluster.state().hand_over();
    };
    let (ends, ()) =
        tokio::join!(bounded(client.offsets("t", &[PartitionIndex(0)], query)), fail_over);
    assert_eq!(ends.unwrap(), [Some(Offset(2))]);
}
