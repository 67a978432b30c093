//! A report as Markdown that also lines up in a terminal.

use crate::contender::Side;
use crate::machine::Machine;
use crate::report::{Comparison, Report};
use crate::stats::Summary;

const WORK_HEADINGS: [&str; 8] =
    ["Work", "Durability", "Broker", "MiB/s", "CPU s/GiB", "p50 ms", "p99 ms", "Peak MiB"];
const FAILOVER_HEADINGS: [&str; 4] =
    ["Killed", "Broker", "Median s to next acknowledgement", "Worst s"];
const LINE_NAMES: [&str; 3] = ["Larch", "Kafka", "Larch/Kafka"];

pub fn markdown(report: &Report) -> String {
    let mut work = vec![WORK_HEADINGS.map(String::from).to_vec()];
    for row in &report.rows {
        let figures = [
            &row.mib_per_second,
            &row.cpu_seconds_per_gib,
            &row.p50_ms,
            &row.p99_ms,
            &row.peak_memory_mib,
        ];
        work.extend(lines(&[row.work.name(), row.durability.name()], &figures));
    }
    let mut start = vec![vec!["Broker".into(), "Start to first acknowledgement, ms".into()]];
    start.extend(report.start_ms.iter().flat_map(|figure| lines(&[], &[figure])));
    let mut failover = vec![FAILOVER_HEADINGS.map(String::from).to_vec()];
    for row in &report.failovers {
        let line = |killed: &str, side: Side, it: &Summary| {
            vec![killed.into(), side.name().into(), number(it.median), number(it.max)]
        };
        failover.push(line(row.killed.name(), Side::Larch, &row.seconds.larch));
        failover.push(line("", Side::Kafka, &row.seconds.kafka));
    }
    let tables = [(work, 3), (start, 1), (failover, 2)].into_iter();
    let tables = tables.filter(|(lines, _)| lines.len() > 1);
    let tables: String = tables.map(|(lines, labels)| layout(&lines, labels) + "\n").collect();

    let Report { size_mib, rounds, .. } = report;
    let Machine { cpu, cores, memory_mib, kernel, java, kafka, build } = &report.machine;
    format!(
        "{tables}\
         Rounds: {rounds}, of {size_mib} MiB each. Figures are medians; ± is the farthest round.\n\
         Larch ({build} build) and Apache Kafka {kafka} on Java {java}.\n\
         {cpu}, {cores} cores, {memory_mib} MiB of memory, Linux {kernel}.\n",
    )
}

/// A line for each broker and one for their ratio. Only the first carries the labels.
fn lines(labels: &[&str], figures: &[&Comparison]) -> [Vec<String>; 3] {
    let cells = |figure: &&Comparison| {
        [cell(&figure.larch), cell(&figure.kafka), format!("{}×", number(figure.ratio))]
    };
    let columns: Vec<_> = figures.iter().map(cells).collect();
    std::array::from_fn(|line| {
        let labels = labels.iter().map(|&label| if line == 0 { label } else { "" });
        let names = labels.chain([LINE_NAMES[line]]).map(String::from);
        names.chain(columns.iter().map(|column| column[line].clone())).collect()
    })
}

fn cell(summary: &Summary) -> String {
    match summary.rounds.len() {
        1 => number(summary.median),
        _ => format!("{} ±{:.0}%", number(summary.median), 100.0 * summary.spread()),
    }
}

/// Three significant digits, or all those before the point, and at most four after it.
fn number(value: f64) -> String {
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
    use crate::report::tests::{failover_report, report};

    #[test]
    fn each_row_has_a_line_for_either_broker_and_one_for_the_ratio() {
        let text = markdown(&report(|_| ()));
        let top = "\
| Work             | Durability | Broker      |     MiB/s |  CPU s/GiB |    p50 ms |    p99 ms | Peak MiB |
| ---------------- | ---------- | ----------- | --------: | ---------: | --------: | --------: | -------: |
| Produce          | page-cache | Larch       | 1024 ±20% | 0.250 ±25% | 2.00 ±25% | 20.0 ±25% | 80.0 ±0% |
|                  |            | Kafka       |  512 ±20% | 0.500 ±25% | 4.00 ±25% | 40.0 ±25% |  800 ±0% |
|                  |            | Larch/Kafka |     2.00× |     0.500× |    0.500× |    0.500× |   0.100× |
| Fetch, plaintext | page-cache | Larch       |";
        let start = "

| Broker      | Start to first acknowledgement, ms |
| ----------- | ---------------------------------: |
| Larch       |                          40.0 ±25% |
| Kafka       |                          80.0 ±25% |
| Larch/Kafka |                             0.500× |

Rounds: 3, of 512 MiB each.";
        assert!(text.starts_with(top) && text.contains(start), "{text}");
        assert_eq!(text.matches("| fsync ").count(), 3);
    }

    #[test]
    fn rows_that_were_not_measured_have_no_table() {
        let text = markdown(&failover_report([3000, 4200, 3100]));
        let all = "\
| Killed             | Broker | Median s to next acknowledgement | Worst s |
| ------------------ | ------ | -------------------------------: | ------: |
| Partition's leader | Larch  |                             3.10 |    4.20 |
|                    | Kafka  |                             10.0 |    10.0 |

Rounds: 3";
        assert!(text.starts_with(all), "{text}");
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
