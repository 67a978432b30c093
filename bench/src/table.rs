//! A report as Markdown that also lines up in a terminal.

use clap::ValueEnum;

use crate::groups::Group;
use crate::machine::Machine;
use crate::plan::Plan;
use crate::report::{Against, Report, Row, Section};
use crate::samples::Detail;
use crate::stats::Summary;

/// The headings of the three columns that each [`Against`] of a row fills.
const AGAINST_HEADINGS: [[&str; 3]; 3] = [
    ["Kafka", "Ratio", "Target"],
    ["Bare loop", "Ratio", "Target"],
    ["Baseline", "Ratio", "Target"],
];
const DETAIL_HEADINGS: [&str; 10] = [
    "Work",
    "Side",
    "MiB/s",
    "Requests/s",
    "CPU s/GiB",
    "p50 ms",
    "p99 ms",
    "Peak MiB",
    "Server cores",
    "Generator cores",
];

/// What is printed as soon as a group has ended.
pub fn section(section: &Section) -> String {
    let Section { group, seconds, failure, rows, details } = section;
    let ending = match failure {
        None => format!("This took {seconds:.0} s."),
        Some(cause) => format!("This FAILED after {seconds:.0} s, and lacks rounds: {cause}"),
    };
    let (rows, details) = (rows_table(rows.iter()), details_table(details));
    format!("### {}\n\n{rows}{details}{ending}\n\n", name(group))
}

/// The target table, if several groups make it up, and what the figures belong to.
pub fn ending(report: &Report) -> String {
    let parts =
        Vec::from_iter(report.groups.iter().filter(|it| Group::TARGETS.contains(&it.group)));
    let mut text = String::new();
    if parts.len() > 1 {
        text = format!("### Targets\n\n{}", rows_table(parts.iter().flat_map(|it| &it.rows)));
    }
    let Plan { rounds, slow_rounds, turn_seconds, warm_seconds, size_mib, .. } = &report.plan;
    text += &format!(
        "Figures are medians; ± is the farthest round. A ratio is Larch's figure over the other.\n\
         Rounds: {rounds}; of starts, kills and Kafka's tools, {slow_rounds}. \
         A turn is {turn_seconds} s, or {size_mib} MiB of full batches if that is sooner.\n"
    );
    let Machine { cpu, cores, memory_mib, kernel, java, kafka, build } = &report.machine;
    text += &format!("Larch is a {build} build.\n");
    if let (Some(kafka), Some(java)) = (kafka, java) {
        text += &format!(
            "Apache Kafka {kafka} ran on Java {java}, warmed for {warm_seconds} s a part.\n"
        );
    }
    if report.plan.quick {
        text += "A quick run has smaller sizes and a colder Kafka, which flatters Larch.\n";
    }
    text + &format!("{cpu}, {cores} cores, {memory_mib} MiB of memory, Linux {kernel}.\n")
}

/// Leaves out the columns that no row fills.
fn rows_table<'a>(rows: impl Iterator<Item = &'a Row>) -> String {
    let headings = ["Work", "Unit", "Larch", "Worst round"].iter();
    let headings = headings.chain(AGAINST_HEADINGS.as_flattened()).map(|it| it.to_string());
    let body = Vec::from_iter(rows.map(line));
    if body.is_empty() {
        return String::new();
    }
    let filled = |&(column, _): &(usize, String)| body.iter().any(|it| !it[column].is_empty());
    let trimmed = |line: Vec<String>| {
        Vec::from_iter(line.into_iter().enumerate().filter(filled).map(|(_, cell)| cell))
    };
    let lines = [headings.collect()].into_iter().chain(body.clone());
    layout(&Vec::from_iter(lines.map(trimmed)), 2) + "\n"
}

fn line(row: &Row) -> Vec<String> {
    let verdict = |holds: bool| match holds {
        _ if row.void.is_some() => "VOID",
        true => "holds",
        false => "MISSES",
    };
    let limit = row.limit.as_ref().map(|limit| {
        format!("{} {} {}", number(row.larch.max), limit.target, verdict(limit.holds))
    });
    let against = |against: &Option<Against>| match against {
        None => Default::default(),
        Some(Against { figure, ratio, goal }) => {
            let goal =
                goal.as_ref().map(|goal| format!("{}× {}", goal.target, verdict(goal.holds)));
            [cell(figure), format!("{}×", number(*ratio)), goal.unwrap_or_default()]
        }
    };
    let own = [row.work.clone(), row.unit.into(), cell(&row.larch), limit.unwrap_or_default()];
    own.into_iter().chain([&row.kafka, &row.bare, &row.baseline].map(against).concat()).collect()
}

fn details_table(details: &[Detail]) -> String {
    let line = |it: &Detail| {
        let figures = [
            &it.mib_per_second,
            &it.requests_per_second,
            &it.cpu_seconds_per_gib,
            &it.p50_ms,
            &it.p99_ms,
            &it.peak_memory_mib,
        ];
        let cores = [&it.server_cores, &it.generator_cores].map(|it| format!("{:.2}", it.median));
        let labels = [name(&it.work), it.side.name().into()];
        labels.into_iter().chain(figures.map(cell)).chain(cores).collect()
    };
    let mut lines = vec![DETAIL_HEADINGS.map(String::from).to_vec()];
    lines.extend(details.iter().map(line));
    if details.is_empty() { String::new() } else { layout(&lines, 2) + "\n" }
}

/// What a value is called on the command line.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().into()
}

fn cell(summary: &Summary) -> String {
    match summary.rounds.len() {
        1 => number(summary.median),
        _ => format!("{} ±{:.0}%", number(summary.median), 100.0 * summary.spread()),
    }
}

/// Three significant digits, or all those before the point, and at most four after it.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

/// The first line holds the headings. Columns after the first `labels` are aligned right.
fn layout(lines: &[Vec<String>], labels: usize) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..lines[0].len()).filter_map(width).collect();
    let rule = widths
        .iter()
        .enumerate()
        .map(|(column, width)| "-".repeat(width - 1) + if column < labels { "-" } else { ":" });
    let rule: Vec<_> = rule.collect();

    let mut text = String::new();
    for line in [&lines[0], &rule].into_iter().chain(&lines[1..]) {
        for (column, (cell, &width)) in line.iter().zip(&widths).enumerate() {
            text += &match column < labels {
                true => format!("| {cell:<width$} "),
                false => format!("| {cell:>width$} "),
            };
        }
        text += "|\n";
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contender::Side;
    use crate::report::Target::AtLeast;

    fn row(sides: &[Side]) -> Row {
        let figure = |side| {
            let rounds = match side {
                Side::Larch => vec![90.0, 100.0, 125.0],
                Side::Kafka => vec![50.0],
                Side::Bare => vec![200.0],
            };
            sides.contains(&side).then(|| Summary::of(rounds))
        };
        Row::compare("Synced", "MiB/s", Some(AtLeast(1.0)), figure).unwrap()
    }

    #[test]
    fn a_row_has_each_figure_with_its_ratio_and_verdict() {
        let row = row(Side::value_variants()).against_bare(Some(AtLeast(0.85)));
        let text = "\
| Work   | Unit  |    Larch | Kafka | Ratio |     Target | Bare loop |  Ratio |         Target |
| ------ | ----- | -------: | ----: | ----: | ---------: | --------: | -----: | -------------: |
| Synced | MiB/s | 100 ±25% |  50.0 | 2.00× | ≥ 1× holds |       200 | 0.500× | ≥ 0.85× MISSES |

";
        assert_eq!(rows_table([&row].into_iter()), text);
    }

    #[test]
    fn larch_alone_has_no_ratio_and_no_verdict() {
        let text = rows_table([&row(&[Side::Larch])].into_iter());
        assert!(text.starts_with("| Work   | Unit  |    Larch |\n"), "{text}");
    }

    #[test]
    fn a_failed_group_keeps_its_figures_and_says_that_it_failed() {
        let (rows, failure) = (vec![row(&[Side::Larch])], Some("no reply".into()));
        let failed = Section { group: Group::Single, seconds: 7.0, failure, rows, details: vec![] };
        let text = section(&failed);
        assert!(text.contains("100 ±25%") && text.contains("FAILED after 7 s"), "{text}");
    }

    #[test]
    fn numbers_keep_three_significant_digits() {
        let shown = [12_345.6, 123.4, 12.34, 1.234, 0.012_34, 0.0].map(number);
        assert_eq!(shown, ["12346", "123", "12.3", "1.23", "0.0123", "0.0000"]);
    }

    #[test]
    fn a_single_round_claims_no_spread() {
        assert_eq!(cell(&Summary::of(vec![2.0])), "2.00");
    }
}
