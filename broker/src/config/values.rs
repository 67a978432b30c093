//! The kinds of value in a configuration, read the way people write them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::Deserialize;
use toml::Value;

/// A host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn is_wildcard(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    /// Whether it could be connected to.
    pub fn is_reachable(&self) -> bool {
        !self.is_wildcard() && self.port != 0
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Address, String> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let host = match host.strip_prefix('[') {
                Some(v6) => v6.strip_suffix(']').filter(|v6| v6.parse::<IpAddr>().is_ok())?,
                None => Some(host).filter(|name| {
                    let legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
                    (1..=253).contains(&name.len()) && name.chars().all(legal)
                })?,
            };
            Some(Address { host: host.to_owned(), port: port.parse().ok()? })
        };
        parse()
            .ok_or_else(|| format!("{text:?} is not a host and port, such as \"127.0.0.1:9092\""))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// A number of bytes, with or without a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size(pub u64);

impl TryFrom<Value> for Size {
    type Error = String;

    fn try_from(value: Value) -> Result<Size, String> {
        let bytes = match &value {
            Value::Integer(bytes) => u64::try_from(*bytes).ok(),
            Value::String(text) => text.parse::<bytesize::ByteSize>().ok().map(|size| size.0),
            _ => None,
        };
        bytes.map(Size).ok_or_else(|| format!("{value} is not a size, such as \"256MiB\""))
    }
}

/// A length of time above zero. It needs a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Span(pub Duration);

impl TryFrom<Value> for Span {
    type Error = String;

    fn try_from(value: Value) -> Result<Span, String> {
        let span = Delay::try_from(value.clone()).ok().map(|delay| delay.0);
        let problem = || format!("{value} is not a length of time above zero, such as \"30s\"");
        span.filter(|span| !span.is_zero()).map(Span).ok_or_else(problem)
    }
}

/// A length of time that may be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Delay(pub Duration);

impl TryFrom<Value> for Delay {
    type Error = String;

    fn try_from(value: Value) -> Result<Delay, String> {
        let delay = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
        delay.map(Delay).ok_or_else(|| format!("{value} is not a length of time, such as \"3s\""))
    }
}

/// A [`Span`], or `"never"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Patience(pub Option<Duration>);

impl TryFrom<Value> for Patience {
    type Error = String;

    fn try_from(value: Value) -> Result<Patience, String> {
        if value.as_str() == Some("never") {
            return Ok(Patience(None));
        }
        let span = Span::try_from(value).map_err(|problem| format!("{problem}, nor \"never\""))?;
        Ok(Patience(Some(span.0)))
    }
}

/// Kafka's topic configs by name. A name's dots may be left unquoted, which nests it in TOML.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "toml::Table")]
pub struct TopicDefaults(pub BTreeMap<String, String>);

impl From<toml::Table> for TopicDefaults {
    fn from(table: toml::Table) -> TopicDefaults {
        fn text(value: &Value) -> String {
            match value {
                Value::String(text) => text.clone(),
                Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
                other => other.to_string(),
            }
        }
        let mut flat = BTreeMap::new();
        for (name, value) in table {
            match value {
                Value::Table(nested) => {
                    let inner = TopicDefaults::from(nested).0.into_iter();
                    flat.extend(inner.map(|(rest, value)| (format!("{name}.{rest}"), value)));
                }
                value => drop(flat.insert(name, text(&value))),
            }
        }
        TopicDefaults(flat)
    }
}
