//! The configs that a broker acts on, as types.

use std::time::Duration;

use larch_protocol::batch::Rules;
use larch_protocol::compression::Codec;
use larch_storage::log::CompactionConfig;

use super::{Durability, Key, TopicDefaults, list_items};
use crate::Topic;

/// What a topic's configs come to on one broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicSettings {
    /// Whether it is one of the broker's own topics.
    pub is_internal: bool,
    /// Whether `cleanup.policy` holds `delete`. If not, neither retention has an effect.
    pub deletes: bool,
    /// `Some` if it holds `compact`.
    pub compaction: Option<CompactionConfig>,
    /// `retention.ms`; `None` is no limit. It may be `i64::MAX` milliseconds.
    pub retention: Option<Duration>,
    /// `retention.bytes`; `None` is no limit.
    pub retention_bytes: Option<u64>,
    /// `segment.bytes`.
    pub segment_bytes: u64,
    /// `segment.ms`. It may be `i64::MAX` milliseconds.
    pub segment_age: Duration,
    /// `max.message.bytes`.
    pub max_message_bytes: usize,
    /// Whether `message.timestamp.type` is `LogAppendTime`.
    pub log_append_time: bool,
    /// `message.timestamp.before.max.ms`.
    pub timestamp_before_max_ms: i64,
    /// `message.timestamp.after.max.ms`.
    pub timestamp_after_max_ms: i64,
    /// `compression.type`; `None` keeps the producer's codec.
    pub codec: Option<Codec>,
    /// That codec's level; `None` is its default.
    pub codec_level: Option<i32>,
    /// `larch.durability`.
    pub durability: Durability,
}

impl TopicSettings {
    /// Lays the topic's overrides over the broker's defaults, and those over the catalogue's.
    pub fn resolve(topic: &Topic, defaults: &TopicDefaults) -> TopicSettings {
        let key = |name| Key::named(name).expect("the catalogue has every setting");
        let text = |name| defaults.value(key(name), &topic.configs);
        let number = |name| -> i64 {
            let parsed = text(name).parse().or_else(|_| key(name).default.parse());
            parsed.expect("a number's default is a number")
        };
        let limit = |name| u64::try_from(number(name)).ok();
        let level = |name| i32::try_from(number(name)).ok();
        let codec = match text("compression.type") {
            "uncompressed" => Some(Codec::None),
            name => Codec::ALL.into_iter().find(|codec| codec.name() == name),
        };
        let policy = |wanted| list_items(text("cleanup.policy")).any(|item| item == wanted);
        let compaction = policy("compact").then(|| CompactionConfig {
            tombstone_ms: number("delete.retention.ms"),
            lag_min_ms: number("min.compaction.lag.ms"),
            lag_max_ms: number("max.compaction.lag.ms"),
            dirty_per_mille: (text("min.cleanable.dirty.ratio").parse().unwrap_or(0.5) * 1e3_f64)
                .round() as u16,
        });
        TopicSettings {
            is_internal: topic.is_internal(),
            deletes: policy("delete"),
            compaction,
            retention: limit("retention.ms").map(Duration::from_millis),
            retention_bytes: limit("retention.bytes"),
            segment_bytes: number("segment.bytes").unsigned_abs(),
            segment_age: Duration::from_millis(number("segment.ms").unsigned_abs()),
            max_message_bytes: number("max.message.bytes").unsigned_abs() as usize,
            log_append_time: text("message.timestamp.type") == "LogAppendTime",
            timestamp_before_max_ms: number("message.timestamp.before.max.ms"),
            timestamp_after_max_ms: number("message.timestamp.after.max.ms"),
            codec,
            codec_level: match codec {
                Some(Codec::Gzip) => level("compression.gzip.level").filter(|&level| level > 0),
                Some(Codec::Zstd) => level("compression.zstd.level"),
                _ => None,
            },
            durability: topic.durability,
        }
    }

    /// What the topic asks of a batch, given the broker's own limit on decompression.
    pub fn batch_rules(&self, decompressed_bytes_max: usize) -> Rules {
        Rules {
            batch_bytes_max: self.max_message_bytes,
            decompressed_bytes_max,
            codec: self.codec,
            codec_level: self.codec_level,
            log_append_time: self.log_append_time,
            before_max_ms: self.timestamp_before_max_ms,
            after_max_ms: self.timestamp_after_max_ms,
            keyed: self.compaction.is_some(),
        }
    }
}
