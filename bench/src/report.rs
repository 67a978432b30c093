//! Figures, ratios and verdicts. Serialized, a [`Report`] is the `--json` output.
//!
//! Invariant: a ratio is Larch's median over the other's, and a target is about that ratio. A limit
//! is about Larch's own figure, and every round must keep it.

use std::fmt;

use serde::Serialize;

use crate::contender::Side;
use crate::groups::Group;
use crate::machine::Machine;
use crate::plan::Plan;
use crate::samples::Detail;
use crate::stats::Summary;
use crate::table::{name, number};

#[derive(Debug, Serialize)]
pub struct Report {
    pub machine: Machine,
    pub plan: Plan,
    pub groups: Vec<Section>,
    /// A sentence for each target that Larch missed.
    pub misses: Vec<String>,
    /// A sentence for each group that did not run to its end.
    pub failures: Vec<String>,
}

impl Report {
    pub fn new(machine: Machine, plan: Plan, groups: Vec<Section>) -> Report {
        let misses = groups.iter().flat_map(|it| &it.rows).flat_map(Row::misses).collect();
        let failure =
            |it: &Section| Some(format!("{} failed: {}", name(&it.group), it.failure.as_ref()?));
        let failures = groups.iter().filter_map(failure).collect();
        Report { machine, plan, groups, misses, failures }
    }
}

/// What one group gave.
#[derive(Debug, Serialize)]
pub struct Section {
    pub group: Group,
    pub seconds: f64,
    pub failure: Option<String>,
    pub rows: Vec<Row>,
    pub details: Vec<Detail>,
}

/// One figure of Larch's, and what it is held against.
#[derive(Debug, Serialize)]
pub struct Row {
    pub work: String,
    pub unit: &'static str,
    pub larch: Summary,
    pub limit: Option<Goal>,
    pub kafka: Option<Against>,
    pub bare: Option<Against>,
    /// Larch's own figure with less to do.
    pub baseline: Option<Against>,
    /// Why the figures prove nothing, if so. That counts as a miss.
    pub void: Option<String>,
}

impl Row {
    /// The figure of each side that has one, with a target against Kafka's. `None` if Larch has none.
    pub fn compare(
        work: &str,
        unit: &'static str,
        target: Option<Target>,
        figure: impl Fn(Side) -> Option<Summary>,
    ) -> Option<Row> {
        let larch = figure(Side::Larch)?;
        Some(Row {
            kafka: figure(Side::Kafka).map(|kafka| Against::new(&larch, kafka, target)),
            bare: figure(Side::Bare).map(|bare| Against::new(&larch, bare, None)),
            ..Row::alone(work, unit, larch)
        })
    }

    pub fn alone(work: &str, unit: &'static str, larch: Summary) -> Row {
        let work = work.into();
        Row { work, unit, larch, limit: None, kafka: None, bare: None, baseline: None, void: None }
    }

    pub fn against_bare(mut self, target: Option<Target>) -> Row {
        self.bare = self.bare.map(|bare| Against::new(&self.larch, bare.figure, target));
        self
    }

    pub fn against_baseline(self, baseline: Option<Summary>, target: Option<Target>) -> Row {
        Row { baseline: baseline.map(|figure| Against::new(&self.larch, figure, target)), ..self }
    }

    pub fn limited_to(self, most: f64) -> Row {
        Row { limit: Some(Target::AtMost(most).judge(self.larch.max)), ..self }
    }

    /// A sentence for each of its targets that Larch missed.
    pub fn misses(&self) -> Vec<String> {
        let Row { work, unit, .. } = self;
        let mut misses = Vec::from_iter(self.void.iter().map(|why| format!("{work}: {why}")));
        if let Some(Goal { target, holds: false }) = self.limit {
            let worst = number(self.larch.max);
            misses.push(format!("{work}: the worst round had {worst} {unit}, not {target}"));
        }
        let others = [
            (&self.kafka, "Kafka's"),
            (&self.bare, "the bare loop's"),
            (&self.baseline, "the baseline's"),
        ];
        for (other, whose) in others {
            if let Some(Against { ratio, goal: Some(Goal { target, holds: false }), .. }) = other {
                misses.push(format!("{work}: {}× {whose} {unit}, not {target}×", number(*ratio)));
            }
        }
        misses
    }
}

/// Another's figure for the same work.
#[derive(Debug, Serialize)]
pub struct Against {
    #[serde(flatten)]
    pub figure: Summary,
    pub ratio: f64,
    pub goal: Option<Goal>,
}

impl Against {
    fn new(larch: &Summary, figure: Summary, target: Option<Target>) -> Against {
        let ratio = larch.median / figure.median;
        Against { figure, ratio, goal: target.map(|target| target.judge(ratio)) }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Goal {
    #[serde(flatten)]
    pub target: Target,
    pub holds: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    fn judge(self, value: f64) -> Goal {
        let holds = match self {
            Target::AtLeast(least) => value >= least,
            Target::AtMost(most) => value <= most,
        };
        Goal { target: self, holds }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, bound) = match self {
            Target::AtLeast(bound) => ('≥', bound),
            Target::AtMost(bound) => ('≤', bound),
        };
        write!(f, "{sign} {}", (bound * 1e3).round() / 1e3)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Target::{AtLeast, AtMost};
    use super::*;

    /// Kafka's figure is 10.
    fn row(larch: &[f64], target: Target) -> Row {
        let figure = |side| match side {
            Side::Larch => Some(Summary::of(larch.into())),
            Side::Kafka => Some(Summary::of(vec![10.0])),
            Side::Bare => None,
        };
        Row::compare("Work", "s", Some(target), figure).unwrap()
    }

    #[test]
    fn a_target_is_about_the_medians_and_a_miss_names_its_row() {
        assert_eq!(row(&[1.0, 15.0, 16.0], AtLeast(1.5)).misses(), [""; 0]);
        assert_eq!(row(&[1.0, 1.0, 16.0], AtMost(0.1)).misses(), [""; 0]);
        assert_eq!(row(&[14.9], AtLeast(1.5)).misses(), ["Work: 1.49× Kafka's s, not ≥ 1.5×"]);
        assert_eq!(row(&[1.1], AtMost(0.1)).misses(), ["Work: 0.110× Kafka's s, not ≤ 0.1×"]);
    }

    #[test]
    fn one_round_over_a_limit_is_a_miss() {
        let misses = |worst| row(&[3.0, worst, 3.1], AtMost(1.0)).limited_to(5.0).misses();
        assert_eq!(misses(5.0), [""; 0]);
        assert_eq!(misses(5.01), ["Work: the worst round had 5.01 s, not ≤ 5"]);
    }

    #[test]
    fn the_json_has_every_round_and_the_verdict() {
        let json = serde_json::to_value(row(&[30.0, 10.0, 20.0], AtLeast(3.0))).unwrap();
        let larch = json!({"median": 20.0, "min": 10.0, "max": 30.0, "rounds": [30.0, 10.0, 20.0]});
        assert_eq!(json["larch"], larch);
        assert_eq!([&json["kafka"]["median"], &json["kafka"]["ratio"]], [10.0, 2.0]);
        assert_eq!(json["kafka"]["goal"], json!({"at_least": 3.0, "holds": false}));
    }
}
