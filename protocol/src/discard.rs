//! Which damaged ranges an operator's `partition discard` names. A leader decides by this, and
//! `larch-admin` asks its user to confirm the same.

use std::ops::Range;

use crate::Offset;

/// Those of a log's damaged ranges that `offsets` touch, or why they cannot be given up. Each must
/// be named whole, but for what lies before `log_start`.
pub fn choose<T>(
    partition: impl std::fmt::Display,
    offsets: &Range<Offset>,
    log_start: Offset,
    damage: Vec<T>,
    span: impl Fn(&T) -> Range<Offset>,
) -> Result<Vec<T>, String> {
    let touches = |it: &T| span(it).start < offsets.end && offsets.start < span(it).end;
    let (touched, others): (Vec<_>, Vec<_>) = damage.into_iter().partition(touches);
    let is_cut =
        |it: &Range<Offset>| it.start.max(log_start) < offsets.start || offsets.end < it.end;
    let why = match touched.iter().map(&span).find(is_cut) {
        Some(cut) => format!("cut the damaged range {}; name all of it", words(&cut)),
        None if !touched.is_empty() => return Ok(touched),
        None if others.is_empty() => {
            "hold no damage that its leader knows of; see `larch-admin dir damage`".into()
        }
        None => {
            let others = Vec::from_iter(others.iter().map(|it| words(&span(it))));
            format!("hold no damage; its leader has some at {}", others.join(", "))
        }
    };
    Err(format!("offsets {} of {partition} {why}", words(offsets)))
}

fn words(offsets: &Range<Offset>) -> String {
    format!("{}-{}", offsets.start, offsets.end.0.saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_named_whole_from_the_logs_start_on() {
        let chosen = |offsets: Range<u64>, log_start| {
            let span = |it: &Range<u64>| Offset(it.start)..Offset(it.end);
            choose("t:0", &span(&offsets), Offset(log_start), vec![10..20, 30..40], span)
        };
        assert_eq!(chosen(10..40, 0), Ok(vec![10..20, 30..40]));
        assert_eq!(chosen(15..40, 15), Ok(vec![10..20, 30..40]));
        for (offsets, log_start) in [(15..40, 14), (10..19, 15)] {
            assert!(
                chosen(offsets, log_start).unwrap_err().contains("cut the damaged range 10-19")
            );
        }
        assert!(chosen(20..30, 0).unwrap_err().ends_with("has some at 10-19, 30-39"));
    }
}
