//! Numbers, as people read them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use maud::{Markup, html};

pub fn number(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

pub fn latency(span: Duration) -> String {
    match span.as_micros() {
        micros @ ..1000 => format!("{micros} µs"),
        1000..1_000_000 => format!("{:.1} ms", span.as_secs_f64() * 1e3),
        _ => format!("{:.1} s", span.as_secs_f64()),
    }
}

/// In the largest unit of which it has at least two.
pub fn age(span: Duration) -> String {
    let mut units = [(86_400, "days"), (3600, "h"), (60, "min")].into_iter();
    let (size, name) = units.find(|(size, _)| span.as_secs() >= 2 * size).unwrap_or((1, "s"));
    format!("{} {name}", span.as_secs() / size)
}

pub fn time(at: SystemTime) -> Markup {
    let stamp = humantime::format_rfc3339_seconds(at.max(UNIX_EPOCH)).to_string();
    html! { time datetime=(stamp) { (stamp.trim_end_matches('Z').replace('T', " ")) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_spans_get_their_separators_and_units() {
        assert_eq!([999, 1000, 12_003_040].map(number), ["999", "1,000", "12,003,040"]);
        let latencies = [999, 1240, 2_500_000].map(|it| latency(Duration::from_micros(it)));
        assert_eq!(latencies, ["999 µs", "1.2 ms", "2.5 s"]);
        let ages = [119, 120, 7200, 200_000].map(|it| age(Duration::from_secs(it)));
        assert_eq!(ages, ["119 s", "2 min", "2 h", "2 days"]);
    }
}
