//! Every client reads a compacted topic to its end, across gaps and batches without records.

use larch_protocol::batch::ProducerStamp;
use larch_protocol::compression::Codec;
use larch_protocol::wire::InitProducerIdRequest;
use larch_protocol::{ProducerEpoch, ProducerId, message};
use larch_tests::raw::{Connection, Record, batch_of, headers_in, records_in};
use larch_tests::{Run, wait_for_ok};

use crate::member::Client::*;
use crate::member::Protocol::{Classic, Consumer};
use crate::member::{FORMAT, Member, parse};
use crate::site::{Line, Site, on_three_nodes};

const TOPIC: &str = "compacted";

#[test]
fn every_client_reads_a_compacted_topic_to_its_end() {
    on_three_nodes(|site| {
        let expected = compacted_topic(site);
        let mut alone = site.program("larch-consumer", &format!("-t {TOPIC} -e"));
        assert_eq!(parse(&alone.args(["-f", FORMAT]).run().success().stdout), expected);
        for pair in [
            [Larch, Java(Classic)],
            [Kcat, KafkaPython],
            [ConfluentKafka(Consumer), Kafkajs],
            [FranzGo(Classic), Sarama],
        ] {
            let members = pair.map(|client| {
                let group = format!("{client:?}").replace(['(', ')'], "");
                Member::start_in(client, site, &group, TOPIC, "reader")
            });
            for mut member in members {
                member.reads(&expected);
                member.stop();
            }
        }
    });
}

/// Fills the topic, waits until it is compacted, and returns what is left.
fn compacted_topic(site: &Site) -> Vec<Line> {
    let configs =
        [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0"), ("segment.ms", "500")];
    site.broker.create_topic(TOPIC, 1, &configs);
    let mut leader = site.broker.connect_to_leader(TOPIC, 0);
    // A letter is a key. The last batch replaces every small one.
    for (keys, codec, idempotent) in [
        ("ab", Codec::None, false),
        ("cd", Codec::Gzip, true),
        ("eAfBg", Codec::None, false),
        ("hi", Codec::None, false),
        ("jCkDl", Codec::Gzip, false),
        ("mn", Codec::None, true),
        ("abcdefghijklmn", Codec::Gzip, false),
    ] {
        let records = Vec::from_iter(keys.chars().map(|key| keyed(key.to_string())));
        let stamp = idempotent.then(|| new_producer(&mut leader));
        leader.produce(TOPIC, 0, batch_of(&records, codec, stamp)).unwrap();
    }
    let kept = [5, 7, 12, 14].into_iter().zip("ABCD".chars()).chain((18..).zip('a'..='n'));
    let mut expected = Vec::from_iter(kept.map(|(offset, key)| (0, offset, key.to_string())));

    let batches = wait_for_ok("the topic to be compacted", || {
        let batches = leader.read_batches(TOPIC, 0);
        let offsets = Vec::from_iter(records_in(&batches).into_iter().map(|(at, _)| at as u64));
        if offsets.iter().eq(expected.iter().map(|line| &line.1)) {
            return Ok(batches);
        }
        // Only an append makes Apache Kafka close a segment.
        let key = format!("filler-{}", expected.len());
        let filler = batch_of(&[keyed(key.clone())], Codec::None, None);
        expected.push((0, leader.produce(TOPIC, 0, filler).unwrap() as u64, key));
        Err(format!("{offsets:?}"))
    });
    let headers = headers_in(&batches);
    assert!(headers.iter().any(|it| it.record_count == 0), "no batch is empty: {headers:?}");
    expected
}

fn keyed(key: String) -> Record {
    Record { key: Some(key.clone().into()), ..Record::new(key) }
}

/// Compaction keeps a producer's last batch, if only its header.
fn new_producer(connection: &mut Connection) -> ProducerStamp {
    let request = message!(InitProducerIdRequest { transactional_id: None });
    let id = wait_for_ok("a producer's id", || {
        let reply = connection.call(&request, 4);
        ProducerId::from_wire(reply.producer_id).ok_or(format!("{reply:?}"))
    });
    ProducerStamp { id, epoch: ProducerEpoch(0), base_sequence: 0 }
}
