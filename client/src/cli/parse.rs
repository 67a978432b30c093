//! The values that flags take: names, partitions, durations, times and delimiters.

use std::ops::RangeInclusive;
use std::time::{Duration, UNIX_EPOCH};

use larch_protocol::topic_name;

use crate::{NodeId, Offset, PartitionIndex, Start};

/// A legal topic name.
pub fn topic(text: &str) -> Result<String, String> {
    topic_name::check(text).map(|()| text.to_owned()).map_err(|cause| cause.to_string())
}

/// A group's name.
pub fn group(text: &str) -> Result<String, String> {
    if text.is_empty() { Err("a group's name cannot be empty".into()) } else { Ok(text.to_owned()) }
}

/// A transactional id.
pub fn transactional_id(text: &str) -> Result<String, String> {
    if text.is_empty() { Err("a transactional id cannot be empty".into()) } else { Ok(text.into()) }
}

/// A user's name.
pub fn user(text: &str) -> Result<String, String> {
    match text.is_empty() || text.contains(char::is_control) {
        true => Err("a user's name cannot be empty, or hold a control character".into()),
        false => Ok(text.to_owned()),
    }
}

/// A partition's number.
pub fn partition(text: &str) -> Result<PartitionIndex, String> {
    let number = text.trim().parse().ok().and_then(PartitionIndex::from_wire);
    number.ok_or_else(|| format!("{text:?} is not a partition; give a number from 0 up"))
}

/// A broker's id.
pub fn broker(text: &str) -> Result<NodeId, String> {
    let number = text.trim().parse().ok().and_then(NodeId::from_wire);
    number.ok_or_else(|| format!("{text:?} is not a broker's id; give a number from 0 up"))
}

/// `TOPIC:P`.
pub fn topic_partition(text: &str) -> Result<(String, PartitionIndex), String> {
    let (name, number) =
        text.rsplit_once(':').ok_or("write it as TOPIC:PARTITION, like orders:0")?;
    Ok((topic(name)?, partition(number)?))
}

/// One offset.
pub fn offset(text: &str) -> Result<Offset, String> {
    let number = text.trim().parse().ok().and_then(Offset::from_wire);
    number.ok_or_else(|| format!("{text:?} is not an offset; give a number from 0 up"))
}

/// `A-B` with both included, or one offset.
pub fn offsets(text: &str) -> Result<RangeInclusive<Offset>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match offset(first).ok().zip(offset(last).ok()) {
        Some((first, last)) if first <= last => Ok(first..=last),
        Some((first, last)) => Err(format!("the lower offset comes first: {last}-{first}")),
        None => Err("write it as FIRST-LAST, like 200-399".into()),
    }
}

/// A duration with a unit, or a number of seconds.
pub fn timeout(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match seconds.or_else(|| humantime::parse_duration(text).ok()) {
        Some(duration) if !duration.is_zero() => Ok(duration.min(CENTURY)),
        _ => Err("give a duration above zero, such as 500ms, 10s or 2m".into()),
    }
}

/// `beginning`, `end`, `N`, `-N` or `@TIME`.
pub fn start(text: &str) -> Result<Start, String> {
    let number = |digits: &str| {
        let number = digits.parse::<i64>().ok().and_then(|number| u64::try_from(number).ok());
        number.ok_or("give beginning, end, an offset, -N for the last N, or @TIME")
    };
    Ok(match (text, text.split_at_checked(1)) {
        ("beginning" | "start", _) => Start::Beginning,
        ("end", _) => Start::End,
        (_, Some(("@", time))) => Start::Time(time_ms(time)?),
        (_, Some(("-", count))) => Start::Last(number(count)?),
        _ => Start::Offset(Offset(number(text)?)),
    })
}

/// Milliseconds since 1970, or an RFC 3339 date or time, in UTC unless it names its zone.
fn time_ms(text: &str) -> Result<u64, String> {
    let calendar = || {
        let zoned = text.len().checked_sub(6).filter(|&at| at > 10);
        let (local, east_ms) = match zoned.and_then(|at| text.split_at_checked(at)) {
            Some((local, zone)) if zone.starts_with(['+', '-']) => {
                let (hours, minutes) = zone[1..].split_once(':')?;
                let [hours, minutes] =
                    [hours, minutes].map(|part| part.parse::<u8>().map(i64::from));
                let ms = (hours.ok()? * 60 + minutes.ok()?) * 60_000;
                (local, if zone.starts_with('-') { -ms } else { ms })
            }
            _ => (text, 0),
        };
        let whole = if local.len() == 10 { format!("{local}T00:00:00") } else { local.to_owned() };
        let since = humantime::parse_rfc3339_weak(&whole).ok()?.duration_since(UNIX_EPOCH).ok()?;
        u64::try_from(since.as_millis()).ok()?.checked_add_signed(-east_ms)
    };
    text.parse().ok().or_else(calendar).ok_or_else(|| {
        "give a time as milliseconds since 1970, 2026-01-31 or 2026-01-31T09:30:00Z".into()
    })
}

/// Bytes that were typed with escapes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delimiter(pub Vec<u8>);

/// One or more bytes, as [`unescape`] reads them.
pub fn delimiter(text: &str) -> Result<Delimiter, String> {
    if text.is_empty() {
        Err("a delimiter cannot be empty".into())
    } else {
        unescape(text).map(Delimiter)
    }
}

/// Reads `\n`, `\r`, `\t`, `\0`, `\\` and `\xNN`.
pub fn unescape(text: &str) -> Result<Vec<u8>, String> {
    let bad = || String::from(r"a backslash starts one of \n, \r, \t, \0, \\ and \xNN");
    let (mut out, mut rest) = (Vec::new(), text.bytes());
    while let Some(byte) = rest.next() {
        out.push(match (byte == b'\\').then(|| rest.next()) {
            None => byte,
            Some(Some(b'n')) => b'\n',
            Some(Some(b'r')) => b'\r',
            Some(Some(b't')) => b'\t',
            Some(Some(b'0')) => 0,
            Some(Some(b'\\')) => b'\\',
            Some(Some(b'x')) => {
                let mut digit =
                    || rest.next().and_then(|d| char::from(d).to_digit(16)).ok_or_else(bad);
                (digit()? * 16 + digit()?) as u8
            }
            Some(_) => return Err(bad()),
        });
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_start_is_read() {
        assert_eq!(start("end"), Ok(Start::End));
        assert_eq!(start("7"), Ok(Start::Offset(Offset(7))));
        assert_eq!(start("-7"), Ok(Start::Last(7)));
        for time in
            ["@86400000", "@1970-01-02", "@1970-01-02 00:00:00", "@1970-01-02T01:30:00+01:30"]
        {
            assert_eq!(start(time), Ok(Start::Time(86_400_000)), "{time}");
        }
        assert_eq!(start("@1970-01-01T00:00:00.5-01:00"), Ok(Start::Time(3_600_500)));
        for bad in ["", "-", "--1", "1.5", "é", "@", "@yesterday", "9223372036854775808"] {
            assert!(start(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_range_of_offsets_includes_both_of_its_ends() {
        assert_eq!(offsets("200-399"), Ok(Offset(200)..=Offset(399)));
        assert_eq!(offsets("7"), Ok(Offset(7)..=Offset(7)));
        for bad in ["", "-", "-7", "7-", "9-3", "1-2-3", "1--2", "1..2", "0-9223372036854775808"] {
            assert!(offsets(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_timeout_without_a_unit_is_in_seconds() {
        assert_eq!(timeout("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(timeout("2m"), Ok(Duration::from_secs(120)));
        assert!(["0", "-1", "soon", "inf"].iter().all(|bad| timeout(bad).is_err()));
    }

    #[test]
    fn escapes_give_any_byte() {
        assert_eq!(unescape(r"a\t\0\xfF\\").unwrap(), b"a\t\0\xff\\");
        assert!([r"\", r"\q", r"\x1", r"\xzz"].iter().all(|bad| unescape(bad).is_err()));
    }
}
