//! A topic's configs as DescribeConfigs reports them. Kafka's tools filter on the source.

use super::{CATALOGUE, DURABILITY, Key, MIN_INSYNC_REPLICAS, TopicDefaults, default_min_insync};
use crate::Topic;

/// Where a value comes from. `as i8` gives its number in DescribeConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The topic itself.
    Topic = 1,
    /// A change to the broker at run time.
    DynamicBroker = 2,
    /// The broker's config file.
    StaticBroker = 4,
    /// The catalogue.
    Default = 5,
}

/// A value that a config has at one level.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    /// The config's name at that level.
    pub name: &'static str,
    /// Its value there.
    pub value: String,
    /// The level.
    pub source: Source,
}

/// One config of one topic.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Described {
    /// Its name, type and documentation.
    pub key: &'static Key,
    /// The value that counts.
    pub value: String,
    /// Where that comes from.
    pub source: Source,
    /// Whether AlterConfigs cannot change it.
    pub read_only: bool,
    /// The value that counts, then those that it hides.
    pub synonyms: Vec<Synonym>,
}

/// Every config of a topic, by name.
pub fn describe(topic: &Topic, defaults: &TopicDefaults) -> Vec<Described> {
    CATALOGUE.iter().map(|key| describe_key(key, topic, defaults)).collect()
}

fn describe_key(key: &'static Key, topic: &Topic, defaults: &TopicDefaults) -> Described {
    let (default, held) = match key.name {
        MIN_INSYNC_REPLICAS => (
            default_min_insync(topic.replication_factor()).to_string(),
            Some(topic.min_insync_replicas.to_string()),
        ),
        DURABILITY => (key.default.to_owned(), Some(topic.durability.name().to_owned())),
        _ => (key.default.to_owned(), None),
    };
    let of_topic = |value| Synonym { name: key.name, value, source: Source::Topic };
    let of_broker =
        |value, source| Synonym { name: key.broker_name.unwrap_or(key.name), value, source };
    let mut synonyms = Vec::from_iter(topic.configs.get(key.name).cloned().map(of_topic));
    synonyms.extend(defaults.get(key.name).map(|it| of_broker(it.into(), Source::StaticBroker)));
    synonyms.push(of_broker(default, Source::Default));

    // What the topic took at creation outlasts the broker's defaults, which may say otherwise now.
    if let Some(held) = held.filter(|_| !topic.configs.contains_key(key.name)) {
        match synonyms.iter().position(|synonym| synonym.value == held) {
            Some(origin) => drop(synonyms.drain(..origin)),
            None => synonyms.insert(0, of_topic(held)),
        }
    }
    let Synonym { value, source, .. } = synonyms[0].clone();
    Described { key, value, source, read_only: key.name == DURABILITY, synonyms }
}
