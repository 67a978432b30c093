//! A small request cannot ask for a great deal.

use larch_protocol::message;
use larch_protocol::wire::*;
use larch_tests::raw::request;
use larch_tests::tools::wait_logged;
use larch_tests::{Broker, Larch};

use super::members::Group;
use super::support::*;

#[test]
fn what_a_request_names_over_and_over_is_answered_once() {
    const TIMES: usize = 5000;
    let larch = Larch::start();
    let (group, mut connection) = (Group::new(&larch, "t", 1), larch.connect());
    let (ids, topic_id) = (|| vec![group.id(); TIMES], describe(&mut connection, "t").topic_id);
    let under_any_name = (0..TIMES).map(|n| {
        message!(metadata_request::MetadataRequestTopic {
            topic_id,
            name: Some(n.to_string().into())
        })
    });
    let by_id = message!(MetadataRequest { topics: Some(under_any_name.collect()) });
    let resources = vec![describe_configs(TOPIC, "t").resources.remove(0); TIMES];
    let topics =
        vec![message!(describe_topic_partitions_request::TopicRequest { name: group.id() }); TIMES];
    let groups =
        vec![
            message!(offset_fetch_request::OffsetFetchRequestGroup { group_id: group.id() });
            TIMES
        ];
    let answers = [
        connection.call(&request::metadata(&["t"; TIMES], false), 12).topics.len(),
        connection.call(&by_id, 12).topics.len(),
        connection.call(&message!(DescribeTopicPartitionsRequest { topics }), 0).topics.len(),
        connection.call(&message!(DescribeConfigsRequest { resources }), 4).results.len(),
        connection
            .call(&message!(FindCoordinatorRequest { coordinator_keys: ids() }), 4)
            .coordinators
            .len(),
        connection.call(&message!(DescribeGroupsRequest { groups: ids() }), 6).groups.len(),
        connection
            .call(&message!(ConsumerGroupDescribeRequest { group_ids: ids() }), 1)
            .groups
            .len(),
        connection.call(&message!(OffsetFetchRequest { groups }), 9).groups.len(),
    ];
    assert_eq!(answers, [1; 8]);
}

#[test]
fn a_request_that_names_too_much_closes_its_connection_and_the_log_says_why() {
    fn refused<R: RequestResponsePair>(larch: &Larch, request: R, version: i16, why: &str) {
        assert!(larch.connect().try_call(&request, version).is_err(), "{why}");
        wait_logged(larch, &[why]);
    }
    let larch = Larch::start();
    let names = |count| request::metadata(&vec!["t"; count], false);
    assert_eq!(larch.connect().call(&names(32_768), 12).topics.len(), 1);
    let why = "a Metadata request names 32769 items, and may name at most 32768";
    refused(&larch, names(32_769), 12, why);

    let topic_names = vec!["t".into(); 10_001];
    refused(&larch, message!(DeleteTopicsRequest { topic_names }), 5, "at most 10000");

    let topic = message!(offset_fetch_request::OffsetFetchRequestTopic {
        partition_indexes: vec![0; 100_001]
    });
    let request = message!(OffsetFetchRequest { topics: Some(vec![topic; 2]) });
    refused(&larch, request, 7, "at most 200000");
}
