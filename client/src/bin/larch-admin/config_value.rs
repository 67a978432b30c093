//! Topic configs as people write them. The broker takes plain numbers, and a config's name tells
//! their unit.

use std::time::Duration;

use bytesize::ByteSize;

/// A config's name, and its value as the broker takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub name: String,
    pub value: String,
}

/// Reads `key=value`.
pub fn parse(text: &str) -> Result<Setting, String> {
    let pair = text.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
    let pair = pair.filter(|(name, _)| !name.is_empty());
    let (name, value) = pair.ok_or("write it as key=value, like retention.ms=7d")?;
    let has_unit = value.ends_with(char::is_alphabetic);
    let value = match name.rsplit('.').next() {
        _ if value.parse::<i64>().is_ok() => value.to_owned(),
        Some("ms") => humantime::parse_duration(value)
            .ok()
            .filter(|duration| duration.subsec_nanos() % 1_000_000 == 0)
            .ok_or_else(|| format!("{name} takes milliseconds, or a duration such as 90s or 7d"))?
            .as_millis()
            .to_string(),
        Some("bytes") => (value.parse::<ByteSize>().ok().filter(|_| has_unit))
            .ok_or_else(|| format!("{name} takes bytes, or a size such as 500MB or 1GiB"))?
            .as_u64()
            .to_string(),
        _ => value.to_owned(),
    };
    Ok(Setting { name: name.to_owned(), value })
}

impl Setting {
    /// Whether this would let a cluster drop acknowledged records without an operator's word.
    pub fn allows_silent_loss(&self) -> bool {
        self.name == "unclean.leader.election.enable" && self.value.eq_ignore_ascii_case("true")
    }
}

/// The value, followed by the same in a larger unit where one fits exactly.
pub fn with_unit(name: &str, value: &str) -> String {
    let seconds = |count| Duration::from_secs(count).as_millis() as u64;
    let units: &[(u64, &str)] = match name.rsplit('.').next() {
        Some("ms") => {
            &[(seconds(86_400), "d"), (seconds(3600), "h"), (seconds(60), "m"), (seconds(1), "s")]
        }
        Some("bytes") => &[(1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")],
        _ => &[],
    };
    let number = value.parse::<u64>().ok().filter(|&number| number > 0);
    let fit =
        number.and_then(|n| units.iter().find(|(size, _)| n % size == 0).map(|u| (n / u.0, u.1)));
    fit.map_or(value.to_owned(), |(count, unit)| format!("{value} ({count}{unit})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_read_by_the_name_of_its_config() {
        for (text, value) in [
            ("retention.ms=7d", "604800000"),
            ("retention.ms=-1", "-1"),
            ("segment.ms = 1h 30m", "5400000"),
            ("segment.bytes=1GiB", "1073741824"),
            ("retention.bytes=1.5 kB", "1500"),
            ("cleanup.policy=compact,delete", "compact,delete"),
        ] {
            assert_eq!(parse(text).unwrap().value, value, "{text}");
        }
        for bad in [
            "retention.ms=1GiB",
            "retention.ms=1us",
            "segment.bytes=7d",
            "segment.bytes=1.5",
            "a",
            "=1",
        ] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_larger_unit_is_shown_only_where_it_is_exact() {
        assert_eq!(with_unit("retention.ms", "604800000"), "604800000 (7d)");
        assert_eq!(with_unit("segment.bytes", "1048576"), "1048576 (1MiB)");
        assert_eq!(with_unit("max.message.bytes", "1048588"), "1048588");
        assert_eq!(with_unit("retention.ms", "-1"), "-1");
    }
}
