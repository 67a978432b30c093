//! Changing a topic's config overrides. The log gets the whole checked result, never the edits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::topics::{TopicChange, TopicRef};
use super::{Each, Plan, Proposal};
use crate::error::{rejection, require};
use crate::topic_config::{
    ConfigType, DURABILITY, Key, MIN_INSYNC_REPLICAS, TopicDefaults, list_items,
};
use crate::{Image, Rejection, Topic};

type Configs = BTreeMap<String, String>;

/// Changes topics' configs, and gives each topic as it then is. A new `min.insync.replicas`
/// raises the leader epoch of every partition.
#[derive(Clone, Debug)]
pub struct AlterConfigs {
    /// Each topic's name, and its change.
    pub topics: Vec<(String, ConfigChange)>,
    /// What a config falls back to.
    pub defaults: TopicDefaults,
}

/// A change to one topic's overrides.
#[derive(Clone, Debug)]
pub enum ConfigChange {
    /// These take the place of all but `larch.durability`. One with a null value is left out.
    Replace(Vec<(String, Option<String>)>),
    /// These are edited, and the others stay.
    Edit(Vec<ConfigEdit>),
}

/// An edit to one config.
#[derive(Clone, Debug)]
pub struct ConfigEdit {
    /// The config's name.
    pub name: String,
    /// What to do.
    pub op: ConfigOp,
    /// The value or the items, which every operation but `Delete` needs.
    pub value: Option<String>,
}

/// What an edit does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigOp {
    /// Overrides the config.
    Set,
    /// Drops the override.
    Delete,
    /// Adds items to a list.
    Append,
    /// Takes items out of a list.
    Subtract,
}

impl ConfigOp {
    /// The operation with this number in IncrementalAlterConfigs.
    pub fn from_wire(op: i8) -> Result<ConfigOp, Rejection> {
        let all = [ConfigOp::Set, ConfigOp::Delete, ConfigOp::Append, ConfigOp::Subtract];
        let found = usize::try_from(op).ok().and_then(|at| all.get(at).copied());
        found.ok_or_else(|| rejection!(INVALID_REQUEST, "{op} is not a config operation"))
    }
}

impl Proposal for AlterConfigs {
    type Output = Each<Arc<Topic>>;
    const READS_IMAGE: bool = true;

    fn plan(self, image: &Image) -> Plan<Self::Output> {
        let alter = |image: &mut Image, (name, change): (String, ConfigChange)| {
            let topic = TopicRef::Name(name).find(image)?;
            let configs = change.result(topic, &self.defaults)?;
            let fixed = topic.durability.name();
            let kept = match configs.get(DURABILITY) {
                Some(durability) => durability == fixed,
                None => !topic.configs.contains_key(DURABILITY),
            };
            require!(kept, INVALID_CONFIG, "{DURABILITY} was fixed as {fixed} at creation");
            let min_insync_replicas =
                if configs.get(MIN_INSYNC_REPLICAS) == topic.configs.get(MIN_INSYNC_REPLICAS) {
                    topic.min_insync_replicas
                } else {
                    self.defaults.min_insync_for(&configs, topic.replication_factor())
                };
            TopicChange::Configure { id: topic.id, configs, min_insync_replicas }.tried_on(image)
        };
        Plan::each(image, self.topics, |(name, _)| name.clone(), alter)
    }
}

impl ConfigChange {
    fn result(self, topic: &Topic, defaults: &TopicDefaults) -> Result<Configs, Rejection> {
        match self {
            ConfigChange::Replace(mut configs) => {
                configs.retain(|(_, value)| value.is_some());
                let mut kept = topic.configs.clone();
                kept.retain(|name, _| name == DURABILITY);
                kept.extend(checked(configs)?);
                Ok(kept)
            }
            ConfigChange::Edit(edits) => {
                require_distinct(edits.iter().map(|edit| &edit.name))?;
                let mut configs = topic.configs.clone();
                edits.into_iter().try_for_each(|edit| edit.apply(&mut configs, defaults))?;
                Ok(configs)
            }
        }
    }
}

impl ConfigEdit {
    fn apply(self, configs: &mut Configs, defaults: &TopicDefaults) -> Result<(), Rejection> {
        let (ConfigEdit { name, op, value }, key) = (&self, Key::named(&self.name)?);
        if *op == ConfigOp::Delete {
            configs.remove(name);
            return Ok(());
        }
        let given = value.as_ref().ok_or_else(|| rejection!(INVALID_REQUEST, "{name} is null"))?;
        let value = if *op == ConfigOp::Set {
            key.check(given)?
        } else {
            require!(key.config_type() == ConfigType::List, INVALID_CONFIG, "{name} is not a list");
            let mut unlisted: BTreeSet<_> = list_items(given).collect();
            let mut items: Vec<_> = list_items(defaults.value(key, configs)).collect();
            if *op == ConfigOp::Subtract {
                items.retain(|item| !unlisted.contains(item));
            } else {
                unlisted = &unlisted - &items.iter().copied().collect();
                items.extend(list_items(given).filter(|item| unlisted.remove(item)));
            }
            key.check(&items.join(","))?
        };
        configs.insert(name.clone(), value);
        Ok(())
    }
}

/// Checks a whole set of overrides.
pub(super) fn checked(configs: Vec<(String, Option<String>)>) -> Result<Configs, Rejection> {
    require_distinct(configs.iter().map(|(name, _)| name))?;
    let check = |(name, value): (String, Option<String>)| {
        let key = Key::named(&name)?;
        let value = value.ok_or_else(|| rejection!(INVALID_CONFIG, "{name} is null"))?;
        Ok((name, key.check(&value)?))
    };
    configs.into_iter().map(check).collect()
}

fn require_distinct<'a>(names: impl Iterator<Item = &'a String>) -> Result<(), Rejection> {
    let mut seen = BTreeSet::new();
    for name in names {
        require!(seen.insert(name), INVALID_REQUEST, "the request names {name:.100} twice");
    }
    Ok(())
}
