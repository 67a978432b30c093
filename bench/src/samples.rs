//! What a group has measured so far.
//!
//! Invariant: a figure comes here only after the work behind it has passed its checks.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::contender::Side;
use crate::stats::Summary;
use crate::work::Work;

#[derive(Debug, Default)]
pub struct Samples {
    pub turns: Vec<Turn>,
    /// The requests a second of paced work, once that is settled.
    pub rate: Option<u32>,
    /// Figures that come singly, by name.
    notes: Vec<(String, Side, f64)>,
}

/// One kind of work, done once by one side.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub work: Work,
    pub side: Side,
    pub round: u32,
    pub mib: f64,
    pub requests: f64,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub generator_cpu_seconds: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub peak_memory_mib: f64,
}

/// A figure that a turn gives.
#[derive(Clone, Copy)]
pub struct Figure {
    pub unit: &'static str,
    of: fn(&Turn) -> f64,
}

impl Figure {
    pub const MIB: Figure = Figure { unit: "MiB/s", of: |it| it.mib / it.seconds };
    pub const MIB_PER_CPU: Figure = Figure { unit: "MiB/CPU s", of: |it| it.mib / it.cpu_seconds };
    pub const REQUESTS: Figure = Figure { unit: "requests/s", of: |it| it.requests / it.seconds };
    pub const REQUESTS_PER_CPU: Figure =
        Figure { unit: "requests/CPU s", of: |it| it.requests / it.cpu_seconds };
    pub const P99: Figure = Figure { unit: "p99 ms", of: |it| it.p99_ms };
}

/// All the figures of one side at one kind of work.
#[derive(Debug, Serialize)]
pub struct Detail {
    pub work: Work,
    pub side: Side,
    pub mib_per_second: Summary,
    pub requests_per_second: Summary,
    pub cpu_seconds_per_gib: Summary,
    pub p50_ms: Summary,
    pub p99_ms: Summary,
    pub peak_memory_mib: Summary,
    pub server_cores: Summary,
    pub generator_cores: Summary,
}

impl Samples {
    pub fn note(&mut self, name: &str, side: Side, value: f64) {
        self.notes.push((name.into(), side, value));
    }

    pub fn noted(&self, name: &str, side: Side) -> Option<Summary> {
        summary(self.notes.iter().filter(|it| it.0 == name && it.1 == side).map(|it| it.2))
    }

    pub fn figure(&self, work: Work, side: Side, figure: Figure) -> Option<Summary> {
        self.over_rounds(work, side, figure.of)
    }

    /// For each round, the highest peak of any work.
    pub fn peak_memory_mib(&self, side: Side) -> Option<Summary> {
        let mut peaks = BTreeMap::new();
        for turn in self.turns.iter().filter(|turn| turn.side == side) {
            let peak = peaks.entry(turn.round).or_insert(0.0);
            *peak = turn.peak_memory_mib.max(*peak);
        }
        summary(peaks.into_values())
    }

    pub fn details(&self) -> Vec<Detail> {
        let detail = |&Turn { work, side, .. }: &Turn| {
            let of = |figure| self.over_rounds(work, side, figure);
            Some(Detail {
                work,
                side,
                mib_per_second: of(Figure::MIB.of)?,
                requests_per_second: of(Figure::REQUESTS.of)?,
                cpu_seconds_per_gib: of(|it| it.cpu_seconds / (it.mib / 1024.0))?,
                p50_ms: of(|it| it.p50_ms)?,
                p99_ms: of(Figure::P99.of)?,
                peak_memory_mib: of(|it| it.peak_memory_mib)?,
                server_cores: of(|it| it.cpu_seconds / it.seconds)?,
                generator_cores: of(|it| it.generator_cpu_seconds / it.seconds)?,
            })
        };
        let firsts = self.turns.iter().filter(|turn| turn.round == 1);
        let mut details = Vec::from_iter(firsts.filter_map(detail));
        details.sort_by_key(|detail| detail.work as u8);
        details
    }

    fn over_rounds(&self, work: Work, side: Side, figure: fn(&Turn) -> f64) -> Option<Summary> {
        summary(self.turns.iter().filter(|it| (it.work, it.side) == (work, side)).map(figure))
    }
}

fn summary(rounds: impl Iterator<Item = f64>) -> Option<Summary> {
    Some(Vec::from_iter(rounds)).filter(|rounds| !rounds.is_empty()).map(Summary::of)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// 512 MiB in 1,000 requests, in two seconds.
    pub fn turn(work: Work, side: Side) -> Turn {
        Turn {
            work,
            side,
            round: 1,
            mib: 512.0,
            requests: 1000.0,
            seconds: 2.0,
            cpu_seconds: 1.0,
            generator_cpu_seconds: 0.5,
            p50_ms: 2.0,
            p99_ms: 20.0,
            peak_memory_mib: 80.0,
        }
    }

    pub fn samples(turns: impl IntoIterator<Item = Turn>) -> Samples {
        Samples { turns: turns.into_iter().collect(), ..Samples::default() }
    }

    #[test]
    fn each_figure_is_in_the_unit_of_its_name() {
        let it = samples([turn(Work::Batches, Side::Larch)]).details().remove(0);
        let rates = [it.mib_per_second, it.requests_per_second, it.cpu_seconds_per_gib];
        assert_eq!(rates.map(|it| it.median), [256.0, 500.0, 2.0]);
        assert_eq!([it.server_cores.median, it.generator_cores.median], [0.5, 0.25]);
    }

    #[test]
    fn a_round_has_the_peak_of_its_hungriest_work() {
        let peak = |work, round, peak_memory_mib| Turn {
            round,
            peak_memory_mib,
            ..turn(work, Side::Larch)
        };
        let (a, b) = (Work::Batches, Work::FetchTls);
        let all = samples([peak(a, 1, 5.0), peak(a, 2, 9.0), peak(b, 1, 7.0), peak(b, 2, 6.0)]);
        assert_eq!(all.peak_memory_mib(Side::Larch).unwrap().rounds, [7.0, 9.0]);
        assert_eq!(all.peak_memory_mib(Side::Kafka), None);
    }
}
