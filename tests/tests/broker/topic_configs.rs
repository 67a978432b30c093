//! Topic configs: how they are set and reported, and their effect on each batch.

use larch_protocol::compression::Codec;
use larch_protocol::{ErrorCode, now_ms};
use larch_tests::raw::{Record, batch, batch_of, headers_in, request};
use larch_tests::{Broker, Larch, wait_until};

use crate::support::*;

/// Where a config's value comes from.
const FROM_TOPIC: i8 = 1;
const FROM_BROKER_FILE: i8 = 4;
const FROM_DEFAULT: i8 = 5;

const HOUR_MS: i64 = 3_600_000;

on_both!(
    a_config_reports_where_its_value_comes_from,
    alter_configs_resets_what_it_leaves_out,
    a_bad_config_is_refused_by_name,
    only_the_configs_asked_for_are_described,
    the_broker_describes_its_topic_defaults,
    max_message_bytes_limits_a_batch,
    log_append_time_replaces_the_producers_timestamps,
    timestamps_must_lie_within_the_topics_bounds,
    compression_type_decides_the_stored_codec,
);

fn a_config_reports_where_its_value_comes_from(broker: &dyn Broker, topic: &str) {
    let forever = i64::MAX.to_string();
    let mut connection = with_topic(broker, topic, &[("retention.ms", &forever)]);
    assert_eq!(config(&mut connection, topic, "retention.ms"), (forever.clone(), FROM_TOPIC));
    assert_eq!(config(&mut connection, topic, "retention.bytes"), ("-1".into(), FROM_DEFAULT));
    assert_eq!(config(&mut connection, topic, "cleanup.policy"), ("delete".into(), FROM_DEFAULT));

    let mut with_synonyms = describe_configs(TOPIC, topic);
    with_synonyms.include_synonyms = true;
    let synonym = config_in(&connection.call(&with_synonyms, 4), "retention.ms").synonyms.remove(0);
    assert_eq!((synonym.value.as_deref(), synonym.source), (Some(&*forever), FROM_TOPIC));

    set_config(&mut connection, topic, "retention.bytes", "5000000");
    let reply = connection.call(&alter_config(topic, "retention.ms", DELETE, None), 1);
    assert_eq!(reply.responses[0].error_code, 0);
    wait_config(&mut connection, topic, "retention.ms", "604800000");
    assert_eq!(config(&mut connection, topic, "retention.ms").1, FROM_DEFAULT);
    assert_eq!(config(&mut connection, topic, "retention.bytes"), ("5000000".into(), FROM_TOPIC));
}

fn alter_configs_resets_what_it_leaves_out(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[("retention.ms", "99999999")]);
    let reply = connection.call(&replace_configs(topic, &[("retention.bytes", "5000000")]), 2);
    assert_eq!(reply.responses[0].error_code, 0);
    wait_config(&mut connection, topic, "retention.bytes", "5000000");
    assert_eq!(config(&mut connection, topic, "retention.ms"), ("604800000".into(), FROM_DEFAULT));
}

fn a_bad_config_is_refused_by_name(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[]);
    let before = connection.call(&describe_configs(TOPIC, topic), 4);
    let other = format!("{topic}-refused");
    for (name, value) in [
        ("retention.mss", "1"),
        ("retention.ms", "soon"),
        ("retention.ms", "-2"),
        ("segment.bytes", "10"),
        ("segment.ms", "0"),
        ("max.message.bytes", "-1"),
        ("compression.type", "brotli"),
        ("message.timestamp.type", "Sundial"),
        ("cleanup.policy", "sweep"),
        ("min.insync.replicas", "0"),
    ] {
        let created = connection
            .call(&request::create_topic(&other, 1, &[(name, value)]), 7)
            .topics
            .remove(0);
        let altered =
            connection.call(&alter_config(topic, name, SET, Some(value)), 1).responses.remove(0);
        let replaced =
            connection.call(&replace_configs(topic, &[(name, value)]), 2).responses.remove(0);
        for (code, message) in [
            (created.error_code, created.error_message),
            (altered.error_code, altered.error_message),
            (replaced.error_code, replaced.error_message),
        ] {
            assert_eq!(ErrorCode(code), ErrorCode::INVALID_CONFIG, "{name}={value}");
            assert!(message.as_ref().unwrap().contains(name), "{name}={value}: {message:?}");
        }
    }
    assert_eq!(connection.call(&describe_configs(TOPIC, topic), 4), before);

    let described = connection.call(&describe_configs(TOPIC, &other), 4).results.remove(0);
    let altered = connection.call(&alter_config(&other, "retention.ms", SET, Some("1")), 1);
    for code in [described.error_code, altered.responses[0].error_code] {
        assert_eq!(ErrorCode(code), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    }
}

fn only_the_configs_asked_for_are_described(broker: &dyn Broker, topic: &str) {
    let mut request = describe_configs(TOPIC, topic);
    request.resources[0].configuration_keys = Some(vec!["segment.ms".into(), "unheard.of".into()]);
    let configs = with_topic(broker, topic, &[]).call(&request, 4).results.remove(0).configs;
    assert_eq!(Vec::from_iter(configs.iter().map(|config| &*config.name)), ["segment.ms"]);
}

fn the_broker_describes_its_topic_defaults(broker: &dyn Broker, _: &str) {
    let reply = broker.connect().call(&describe_configs(BROKER, "1"), 4);
    for name in ["num.partitions", "default.replication.factor"] {
        assert_eq!(config_in(&reply, name).value.as_deref(), Some("1"));
    }
}

fn max_message_bytes_limits_a_batch(broker: &dyn Broker, topic: &str) {
    let fitting = batch([[b'x'; 2000]]);
    let limit = fitting.len().to_string();
    let mut connection = with_topic(broker, topic, &[("max.message.bytes", &limit)]);
    let large = batch([[b'x'; 2001]]);
    assert_eq!(connection.produce(topic, 0, large.clone()), Err(ErrorCode::MESSAGE_TOO_LARGE));
    assert_eq!(connection.produce(topic, 0, fitting), Ok(0));
    let compressed = batch_of(&[Record::new([b'x'; 50_000])], Codec::Zstd, None);
    assert_eq!(connection.produce(topic, 0, compressed), Ok(1));

    set_config(&mut connection, topic, "max.message.bytes", "3000");
    wait_until("the new limit", || connection.produce(topic, 0, large.clone()) == Ok(2));
}

fn log_append_time_replaces_the_producers_timestamps(broker: &dyn Broker, topic: &str) {
    let mut connection = with_topic(broker, topic, &[("message.timestamp.type", "LogAppendTime")]);
    let mut expected = Vec::new();
    for codec in Codec::ALL {
        let start = now_ms();
        let reply =
            connection.call(&request::produce(topic, [(0, batch_at(&[5, i64::MAX], codec))]), 11);
        let time = reply.responses[0].partition_responses[0].log_append_time_ms;
        assert!((start..=now_ms()).contains(&time), "{codec}: {reply:?}");
        expected.extend([time; 2]);
    }
    let records = connection.read_records(topic, 0);
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.timestamp)), expected);
    assert_eq!(connection.list_offset(topic, 0, expected[0]), Ok(0));
}

fn timestamps_must_lie_within_the_topics_bounds(broker: &dyn Broker, topic: &str) {
    let (before, after) = ((2 * HOUR_MS).to_string(), (4 * HOUR_MS).to_string());
    let bounds = [
        ("message.timestamp.before.max.ms", &*before),
        ("message.timestamp.after.max.ms", &*after),
    ];
    let mut connection = with_topic(broker, topic, &bounds);
    let outcomes = [-3, -1, 3, 5].map(|hours| {
        connection.produce(topic, 0, batch_at(&[now_ms() + hours * HOUR_MS], Codec::None))
    });
    let refused = Err(ErrorCode::INVALID_TIMESTAMP);
    assert_eq!(outcomes, [refused, Ok(0), Ok(1), refused]);
}

fn compression_type_decides_the_stored_codec(broker: &dyn Broker, prefix: &str) {
    let records = [Record::new("one"), Record::new("two ".repeat(100))];
    for stored in Codec::ALL {
        let topic = &format!("{prefix}-{stored}");
        let name = if stored == Codec::None { "uncompressed" } else { stored.name() };
        let mut connection = with_topic(broker, topic, &[("compression.type", name)]);
        for sent in Codec::ALL {
            connection.produce(topic, 0, batch_of(&records, sent, None)).unwrap();
        }
        let headers = headers_in(&connection.read_batches(topic, 0));
        assert_eq!(
            Vec::from_iter(headers.iter().map(|header| header.codec().unwrap())),
            [stored; 5]
        );
        assert_eq!(connection.read_records(topic, 0), [&records[..]; 5].concat());
    }
}

#[test]
fn the_config_files_defaults_apply_and_a_topics_own_outlast_a_kill() {
    let mut larch = Larch::builder().toml("[topics.defaults]\n\"max.message.bytes\" = 500").start();
    let mut connection = with_topic(&larch, "t", &[("retention.ms", "99999999")]);
    assert_eq!(connection.produce("t", 0, batch([[0; 500]])), Err(ErrorCode::MESSAGE_TOO_LARGE));
    set_config(&mut connection, "t", "segment.ms", "88888888");
    larch.kill();
    larch.restart();

    let mut connection = larch.connect();
    assert_eq!(config(&mut connection, "t", "max.message.bytes"), ("500".into(), FROM_BROKER_FILE));
    assert_eq!(config(&mut connection, "t", "retention.ms"), ("99999999".into(), FROM_TOPIC));
    assert_eq!(config(&mut connection, "t", "segment.ms"), ("88888888".into(), FROM_TOPIC));
}

#[test]
fn what_larch_does_not_do_is_refused_and_not_ignored() {
    let larch = Larch::start();
    let mut connection = larch.connect();
    for config in [
        ("cleanup.policy", ""),
        ("unclean.leader.election.enable", "true"),
        ("larch.durability", "hope"),
    ] {
        let reply = connection.call(&request::create_topic("t", 1, &[config]), 7);
        assert_eq!(ErrorCode(reply.topics[0].error_code), ErrorCode::INVALID_CONFIG, "{config:?}");
    }
}

/// Kafka UI shows this as the broker's version.
#[test]
fn the_broker_describes_a_protocol_version() {
    let reply = Larch::start().connect().call(&describe_configs(BROKER, "1"), 4);
    let version = config_in(&reply, "inter.broker.protocol.version").value.unwrap();
    assert!(version.starts_with(|first: char| first.is_ascii_digit()), "{version}");
}

/// MirrorMaker creates a topic with the configs that the other cluster reports.
#[test]
fn every_topic_config_that_kafka_reports_is_accepted() {
    let topic = "every_topic_config_that_kafka_reports_is_accepted";
    let mut kafka = with_topic(larch_tests::Kafka::shared(), topic, &[]);
    let reported = kafka.call(&describe_configs(TOPIC, topic), 4).results.remove(0).configs;
    let configs: Vec<_> =
        reported.iter().filter_map(|c| Some((&*c.name, c.value.as_deref()?))).collect();
    assert!(configs.len() > 20, "{configs:?}");

    let larch = Larch::start();
    let mut connection = larch.connect();
    let mut refused = Vec::new();
    for &config in &configs {
        let mut request = request::create_topic(topic, 1, &[config]);
        request.validate_only = true;
        let outcome = connection.call(&request, 7).topics.remove(0);
        refused.extend((outcome.error_code != 0).then_some((config, outcome.error_message)));
    }
    assert!(refused.is_empty(), "{refused:#?}");
    connection.create_topic(topic, 1, &configs);
    assert_eq!(connection.produce(topic, 0, batch(["a"])), Ok(0));
}
