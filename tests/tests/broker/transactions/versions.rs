//! One version of one request of transactions, in a transaction that has written a record.

use larch_protocol::message;
use larch_protocol::versions::Api;
use larch_protocol::wire::*;
use larch_tests::Broker;
use larch_tests::raw::transactor::*;

/// `name` is that of a topic with three records, and serves as the id and the group too.
pub fn case(broker: &dyn Broker, name: &str, api: Api, version: i16) {
    let mut producer = Transactor::start(broker, name, Style::Old);
    if api == Api::AddPartitionsToTxn {
        producer.add(broker, name, 0, version).unwrap();
        assert_eq!(producer.send(broker, &producer.produce_request(name, 0, &["d"])), Ok(3));
        return;
    }
    producer.write(broker, name, 0, &["d"]).unwrap();
    let read = || read_committed(broker, name, 0).0.concat();
    match api {
        Api::InitProducerId => {
            let request = Transactor::init_request(name, 1000);
            let next = Transactor::init(broker, &request, Style::Old, version).unwrap();
            assert!(next.producer_epoch > producer.producer_epoch);
            assert_eq!(read_committed(broker, name, 0).1, 5);
        }
        Api::AddOffsetsToTxn | Api::TxnOffsetCommit => {
            let [add, commit] =
                if api == Api::AddOffsetsToTxn { [version, 3] } else { [3, version] };
            let request = producer.add_offsets_request(name);
            coordinator(broker, GROUP_KEY, name);
            producer.call(broker, &request, add, |it| it.error_code).unwrap();
            send_offsets(broker, &producer.commit_request(name, name, 2), commit).unwrap();
            producer.finish(broker, true);
            assert_eq!(offset_of(broker, name, name, true), Ok(2));
        }
        Api::EndTxn => {
            let reply =
                producer.call(broker, &producer.end_request(true), version, |it| it.error_code);
            assert_eq!(reply.unwrap().producer_epoch, if version < 5 { -1 } else { 1 });
            producer.wait_state(broker, "CompleteCommit");
            assert_eq!(read(), "abcd");
        }
        Api::DescribeProducers | Api::WriteTxnMarkers => {
            use describe_producers_request::TopicRequest;
            let topics =
                vec![message!(TopicRequest { name: name.into(), partition_indexes: vec![0] })];
            let mut reply =
                broker.connect().call(&message!(DescribeProducersRequest { topics }), 0);
            let [it] = &reply.topics.remove(0).partitions[0].active_producers[..] else {
                panic!("not one producer");
            };
            assert_eq!((it.producer_id, it.producer_epoch), (producer.producer_id, 0));
            assert_eq!((it.last_sequence, it.current_txn_start_offset), (0, 3));
            let reply =
                broker.connect().call(&producer.abort_request(name, it.coordinator_epoch), 1);
            assert_eq!(reply.markers[0].topics[0].partitions[0].error_code, 0);
            assert_eq!((read(), read_committed(broker, name, 0).1), ("abc".into(), 5));
        }
        Api::DescribeTransactions => {
            let it = producer.describe(broker);
            assert_eq!((&*it.transaction_state, it.transaction_timeout_ms), ("Ongoing", 600_000));
            assert_eq!((&*it.topics[0].topic, &it.topics[0].partitions[..]), (name, &[0][..]));
            assert!(it.transaction_start_time_ms > 0 && it.producer_id == producer.producer_id);
        }
        Api::ListTransactions => list(broker, &producer, version),
        other => panic!("{other:?} is no request of transactions"),
    }
}

fn list(broker: &dyn Broker, producer: &Transactor, version: i16) {
    let list = |change: &dyn Fn(&mut ListTransactionsRequest)| {
        let mut request =
            message!(ListTransactionsRequest { producer_id_filters: vec![producer.producer_id] });
        change(&mut request);
        let reply = producer.call(broker, &request, version, |it| it.error_code).unwrap();
        assert!(reply.transaction_states.iter().all(|it| it.transactional_id == producer.id));
        (reply.transaction_states.len(), reply.unknown_state_filters)
    };
    assert_eq!(list(&|it| it.state_filters = vec!["Ongoing".into()]), (1, vec![]));
    assert_eq!(
        list(&|it| it.state_filters = vec!["Empty".into(), "x".into()]),
        (0, vec!["x".into()])
    );
    if version >= 1 {
        assert_eq!(list(&|it| it.duration_filter = 3_600_000).0, 0);
    }
    if version >= 2 {
        assert_eq!(list(&|it| it.transactional_id_pattern = Some(".*List.*".into())).0, 1);
        assert_eq!(list(&|it| it.transactional_id_pattern = Some("List".into())).0, 0);
    }
}
