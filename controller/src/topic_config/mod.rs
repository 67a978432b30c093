//! Kafka's topic configs: which exist, what each accepts, and what a topic ends up with.
//!
//! A value comes from the topic's overrides, else from the broker's defaults, else from the
//! catalogue. Durability and the in-sync minimum are the exceptions: the topic holds them itself.

mod catalogue;
mod describe;
mod key;
mod settings;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Rejection;

pub use catalogue::CATALOGUE;
pub use describe::{Described, Source, Synonym, describe};
pub(crate) use key::list_items;
pub use key::{ConfigType, Key};
pub use settings::TopicSettings;

/// The name of the config that chooses a topic's [`Durability`].
pub const DURABILITY: &str = "larch.durability";
pub(crate) const MIN_INSYNC_REPLICAS: &str = "min.insync.replicas";

/// When a record counts as written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Durability {
    /// Once it is on disk.
    #[default]
    Fsync,
    /// Once the operating system has it.
    PageCache,
}

impl Durability {
    /// Its name in configs.
    pub fn name(self) -> &'static str {
        match self {
            Durability::Fsync => "fsync",
            Durability::PageCache => "page-cache",
        }
    }
}

/// A broker's defaults for topic configs, checked. Clones share them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicDefaults(Arc<BTreeMap<String, String>>);

impl TopicDefaults {
    /// Checks names and values.
    pub fn new<N: AsRef<str>, V: AsRef<str>>(
        configs: impl IntoIterator<Item = (N, V)>,
    ) -> Result<Self, Rejection> {
        let check = |(name, value): (N, V)| {
            let key = Key::named(name.as_ref())?;
            Ok((key.name.to_owned(), key.check(value.as_ref())?))
        };
        Ok(TopicDefaults(Arc::new(configs.into_iter().map(check).collect::<Result<_, _>>()?)))
    }

    /// Sets the durability of new topics.
    pub fn with_durability(mut self, durability: Durability) -> Self {
        Arc::make_mut(&mut self.0).insert(DURABILITY.to_owned(), durability.name().to_owned());
        self
    }

    /// The broker's default for a config, if it sets one.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn chosen<'a>(&'a self, name: &str, configs: &'a BTreeMap<String, String>) -> Option<&'a str> {
        configs.get(name).map(String::as_str).or(self.get(name))
    }

    pub(crate) fn value<'a>(&'a self, key: &Key, configs: &'a BTreeMap<String, String>) -> &'a str {
        self.chosen(key.name, configs).unwrap_or(key.default)
    }

    pub(crate) fn durability_for(&self, configs: &BTreeMap<String, String>) -> Durability {
        match self.chosen(DURABILITY, configs) == Some(Durability::PageCache.name()) {
            true => Durability::PageCache,
            false => Durability::Fsync,
        }
    }

    pub(crate) fn min_insync_for(
        &self,
        configs: &BTreeMap<String, String>,
        replicas: usize,
    ) -> u32 {
        let chosen =
            self.chosen(MIN_INSYNC_REPLICAS, configs).and_then(|it| u32::from_str(it).ok());
        chosen.unwrap_or(default_min_insync(replicas))
    }
}

/// Two where that still lets one replica fail.
fn default_min_insync(replicas: usize) -> u32 {
    if replicas >= 3 { 2 } else { 1 }
}
