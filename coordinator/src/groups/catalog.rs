//! The cluster's topics, as far as groups care.

use std::collections::BTreeMap;
use std::sync::Arc;

use larch_protocol::{PartitionId, PartitionIndex, TopicId};

/// Each topic's name, id and number of partitions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    by_name: BTreeMap<Arc<str>, (TopicId, u32)>,
    names: BTreeMap<TopicId, Arc<str>>,
}

impl<'a> FromIterator<(&'a str, TopicId, u32)> for Catalog {
    fn from_iter<I: IntoIterator<Item = (&'a str, TopicId, u32)>>(topics: I) -> Catalog {
        let mut catalog = Catalog::default();
        for (name, id, partitions) in topics {
            let name = Arc::<str>::from(name);
            catalog.names.insert(id, name.clone());
            catalog.by_name.insert(name, (id, partitions));
        }
        catalog
    }
}

impl Catalog {
    /// A topic's id and number of partitions.
    pub fn topic(&self, name: &str) -> Option<(TopicId, u32)> {
        self.by_name.get(name).copied()
    }

    /// Every topic, by name.
    pub fn topics(&self) -> impl ExactSizeIterator<Item = (&str, TopicId, u32)> {
        self.by_name.iter().map(|(name, &(id, partitions))| (&**name, id, partitions))
    }

    pub(super) fn name(&self, id: TopicId) -> Option<&Arc<str>> {
        self.names.get(&id)
    }

    pub(super) fn partition(&self, name: &str, index: i32) -> Option<PartitionId> {
        let (topic, partitions) = self.topic(name)?;
        let index = PartitionIndex::from_wire(index).filter(|index| index.0 < partitions)?;
        Some(PartitionId { topic, index })
    }
}

/// Partitions that come in order, gathered by topic as messages list them.
pub(super) fn by_topic<'a>(
    partitions: impl IntoIterator<Item = &'a PartitionId>,
) -> Vec<(TopicId, Vec<i32>)> {
    let mut topics: Vec<(TopicId, Vec<i32>)> = Vec::new();
    for partition in partitions {
        match topics.last_mut().filter(|(topic, _)| *topic == partition.topic) {
            Some((_, indexes)) => indexes.push(partition.index.to_wire()),
            None => topics.push((partition.topic, vec![partition.index.to_wire()])),
        }
    }
    topics
}
