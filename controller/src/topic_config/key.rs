//! One topic config, and the check of a value for it.

use super::CATALOGUE;
use crate::Rejection;
use crate::error::{rejection, require};

/// The longest string that every version of DescribeConfigs can carry.
const VALUE_BYTES_MAX: usize = i16::MAX as usize;

/// A topic config.
#[derive(Debug)]
#[non_exhaustive]
pub struct Key {
    /// Its name on a topic.
    pub name: &'static str,
    /// The name of the Kafka broker config that gives its default, if there is one.
    pub broker_name: Option<&'static str>,
    /// Its value where nothing sets it.
    pub default: &'static str,
    /// `false` if it is stored and reported, but changes nothing in Larch.
    pub has_effect: bool,
    /// What it means, in one line.
    pub doc: &'static str,
    pub(super) values: Values,
}

/// What a config accepts.
#[derive(Debug)]
pub(super) enum Values {
    Boolean,
    /// A boolean that must be false, and why.
    False(&'static str),
    Int {
        min: i32,
        max: i32,
    },
    /// 1 to 9, or -1.
    GzipLevel,
    Long {
        min: i64,
    },
    Ratio,
    OneOf(&'static [&'static str]),
    CleanupPolicy,
    Replicas,
}

/// A config's type. `as i8` gives its number in DescribeConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ConfigType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

impl Key {
    /// The config with this name. The error names the nearest spelling.
    pub fn named(name: &str) -> Result<&'static Key, Rejection> {
        CATALOGUE.iter().find(|key| key.name == name).ok_or_else(|| {
            // Cut first: the distance costs the product of the lengths.
            let name = format!("{name:.64}");
            let distance = |key: &&Key| {
                let names = [Some(key.name), key.broker_name].into_iter().flatten();
                names.map(|known| strsim::levenshtein(&name, known)).min()
            };
            let nearest = CATALOGUE.iter().min_by_key(distance).map_or("", |key| key.name);
            rejection!(INVALID_CONFIG, "unknown topic config {name:?}; the nearest is {nearest}")
        })
    }

    /// Its type.
    pub fn config_type(&self) -> ConfigType {
        match self.values {
            Values::Boolean | Values::False(_) => ConfigType::Boolean,
            Values::Int { .. } | Values::GzipLevel => ConfigType::Int,
            Values::Long { .. } => ConfigType::Long,
            Values::Ratio => ConfigType::Double,
            Values::OneOf(_) => ConfigType::String,
            Values::CleanupPolicy | Values::Replicas => ConfigType::List,
        }
    }

    /// What it accepts, in words.
    pub fn accepts(&self) -> String {
        match self.values {
            Values::Boolean => "true or false".into(),
            Values::False(_) => "false".into(),
            Values::Int { min, max } => format!("a whole number from {min} to {max}"),
            Values::GzipLevel => "a whole number from 1 to 9, or -1".into(),
            Values::Long { min: i64::MIN } => "a 64-bit whole number".into(),
            Values::Long { min } => format!("a 64-bit whole number from {min} up"),
            Values::Ratio => "a number from 0 to 1".into(),
            Values::OneOf(words) => format!("one of {}", words.join(", ")),
            Values::CleanupPolicy => "delete, compact, or both".into(),
            Values::Replicas => "a list of partition:broker, or *".into(),
        }
    }

    /// Checks a value, and gives it in the form that is stored.
    pub fn check(&self, value: &str) -> Result<String, Rejection> {
        let (name, value) = (self.name, value.trim());
        require!(
            value.len() <= VALUE_BYTES_MAX,
            INVALID_CONFIG,
            "the value of {name} is longer than {VALUE_BYTES_MAX} bytes"
        );
        let whole = value.parse::<i64>().ok();
        let within = |min, max| whole.filter(|n| (min..=max).contains(n)).map(|n| n.to_string());
        let boolean = value.to_ascii_lowercase().parse::<bool>().ok();
        let items: Vec<_> = list_items(value).collect();
        let checked = match self.values {
            Values::Boolean => boolean.map(|it| it.to_string()),
            Values::False(why) => {
                require!(boolean != Some(true), INVALID_CONFIG, "{name} cannot be true: {why}");
                boolean.map(|it| it.to_string())
            }
            Values::Int { min, max } => within(min.into(), max.into()),
            Values::GzipLevel => within(1, 9).or(within(-1, -1)),
            Values::Long { min } => within(min, i64::MAX),
            Values::Ratio => {
                value.parse().is_ok_and(|n: f64| (0.0..=1.0).contains(&n)).then(|| value.into())
            }
            Values::OneOf(words) => words.contains(&value).then(|| value.into()),
            Values::CleanupPolicy => {
                let known = |item: &&str| ["compact", "delete"].contains(item);
                let mut distinct = items.clone();
                distinct.dedup();
                (!items.is_empty() && items.iter().all(known)).then(|| distinct.join(","))
            }
            Values::Replicas => {
                (items == ["*"] || items.iter().all(|it| is_replica(it))).then(|| items.join(","))
            }
        };
        checked.ok_or_else(|| {
            let value = format!("{value:.100}");
            rejection!(INVALID_CONFIG, "{name} must be {}, not {value:?}", self.accepts())
        })
    }
}

fn is_replica(item: &str) -> bool {
    item.split_once(':').is_some_and(|(a, b)| a.parse::<u32>().is_ok() && b.parse::<u32>().is_ok())
}

/// The items of a list with commas.
pub(crate) fn list_items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
