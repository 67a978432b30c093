//! The command line, and the sizes and times that it comes to.

use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum, value_parser};
use serde::Serialize;

use crate::contender::Side;
use crate::groups::Group;
use crate::work::Work;
use crate::{MIB, bare};

const AFTER_HELP: &str = "\
Defaults are given as \"full / quick\".
The brokers keep their data under target/, or under $BENCH_DIR if that is set.

Exit 0: Larch met its targets; 1: it missed one; 2: usage; 3: a group failed.
docs/performance.md has the method.";

/// Runs the same load against Larch, Apache Kafka and bare loops, in turns, and prints tables.
#[derive(Parser)]
#[command(name = "bench/run", bin_name = "bench/run", after_help = AFTER_HELP)]
#[command(disable_help_subcommand = true)]
struct Args {
    /// The target table in a few minutes, with a colder Kafka and smaller sizes
    #[arg(long)]
    quick: bool,

    /// The groups of rows to measure, in this order [all / single,replicated,start]
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',')]
    rows: Vec<Group>,

    /// Of the groups single and replicated, only this work
    #[arg(long, value_name = "WORK,...", value_delimiter = ',')]
    work: Vec<Work>,

    /// Only these sides, of which Larch must be one
    #[arg(long, value_name = "SIDE,...", value_delimiter = ',')]
    only: Vec<Side>,

    /// Measured turns for each side and row [5 / 2; for starts, kills and Kafka's tools 3 / 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100))]
    rounds: Option<u32>,

    /// The length of a turn that is bounded by time [3 / 1]
    #[arg(long, value_name = "S", value_parser = seconds)]
    seconds: Option<f64>,

    /// The length of each part of Kafka's warm-up [10 / 2]
    #[arg(long, value_name = "S", value_parser = seconds)]
    warm_seconds: Option<f64>,

    /// The most that a turn of full batches writes; it must fit in the page cache [512 / 128]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(1..=65_536))]
    size_mib: Option<u64>,

    /// What a broker holds when it is killed and restarted [10240 / 512]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(10..=1 << 24))]
    restart_mib: Option<u64>,

    /// Requests a second where latency is measured [half of what the slower broker can, up to 2000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(10..=1_000_000))]
    rate: Option<u32>,

    /// Partitions in the scale group; the controller group has twenty times as many
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = value_parser!(i32).range(10..=10_000))]
    partitions: i32,

    /// Print JSON, with every round's figures; the tables then go to standard error
    #[arg(long)]
    json: bool,

    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    BareLoop(bare::Options),
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=600.0).contains(seconds));
    seconds.ok_or("it must be a number from 0.1 to 600")
}

/// What this process was started for.
pub enum Job {
    Measure(Plan),
    BareLoop(bare::Options),
}

impl Job {
    /// Exits with 2 on bad usage.
    pub fn from_command_line() -> Job {
        let mut args = Args::parse();
        match args.child.take() {
            Some(Child::BareLoop(options)) => Job::BareLoop(options),
            None => Job::Measure(Plan::of(args).unwrap_or_else(|usage| usage.exit())),
        }
    }
}

/// The options, with every default filled in.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub quick: bool,
    pub groups: Vec<Group>,
    pub works: Vec<Work>,
    pub sides: Vec<Side>,
    pub rounds: u32,
    /// Rounds of whatever starts a JVM or fills a disk each time.
    pub slow_rounds: u32,
    pub turn_seconds: f64,
    pub warm_seconds: f64,
    pub size_mib: u64,
    pub restart_mib: u64,
    pub rate: Option<u32>,
    pub partitions: i32,
    #[serde(skip)]
    pub json: bool,
}

impl Plan {
    fn of(args: Args) -> Result<Plan, clap::Error> {
        let sides = chosen(args.only, Side::value_variants());
        if !sides.contains(&Side::Larch) {
            let why = "--only must include larch, which every row is about";
            return Err(Args::command().error(ErrorKind::InvalidValue, why));
        }
        let quick = args.quick;
        let groups = if quick { &Group::TARGETS } else { Group::value_variants() };
        Ok(Plan {
            quick,
            groups: chosen(args.rows, groups),
            works: chosen(args.work, Work::value_variants()),
            sides,
            rounds: args.rounds.unwrap_or(if quick { 2 } else { 5 }),
            slow_rounds: args.rounds.unwrap_or(if quick { 1 } else { 3 }),
            turn_seconds: args.seconds.unwrap_or(if quick { 1.0 } else { 3.0 }),
            warm_seconds: args.warm_seconds.unwrap_or(if quick { 2.0 } else { 10.0 }),
            size_mib: args.size_mib.unwrap_or(if quick { 128 } else { 512 }),
            restart_mib: args.restart_mib.unwrap_or(if quick { 512 } else { 10_240 }),
            rate: args.rate,
            partitions: args.partitions,
            json: args.json,
        })
    }

    /// The sides that are brokers.
    pub fn brokers(&self) -> Vec<Side> {
        self.sides.iter().copied().filter(|&side| side != Side::Bare).collect()
    }

    pub fn turn_time(&self) -> Duration {
        Duration::from_secs_f64(self.turn_seconds)
    }

    pub fn warm_time(&self) -> Duration {
        Duration::from_secs_f64(self.warm_seconds)
    }

    pub fn turn_bytes(&self) -> u64 {
        self.size_mib * MIB
    }
}

/// Each of `given` once, or the default if there are none.
fn chosen<T: Copy + PartialEq>(given: Vec<T>, default: &[T]) -> Vec<T> {
    let first = |&(at, item): &(usize, &T)| !given[..at].contains(item);
    match given.is_empty() {
        true => default.into(),
        false => given.iter().enumerate().filter(first).map(|(_, &item)| item).collect(),
    }
}

/// Who goes first alternates, so that a machine that drifts favours nobody.
pub fn order<T>(round: u32, all: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut all = Vec::from_iter(all);
    if round.is_multiple_of(2) {
        all.reverse();
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(words: &str) -> Result<Plan, clap::Error> {
        Args::try_parse_from(["bench"].into_iter().chain(words.split_whitespace()))
            .and_then(Plan::of)
    }

    #[test]
    fn an_option_wins_over_the_quick_defaults() {
        let quick = plan("--quick --restart-mib 10240").unwrap();
        assert_eq!(quick.groups, Group::TARGETS);
        assert_eq!((quick.size_mib, quick.restart_mib), (128, 10_240));
        let chosen = plan("--quick --rows scale,single,scale --rounds 7").unwrap();
        assert_eq!(chosen.groups, [Group::Scale, Group::Single]);
        assert_eq!((chosen.rounds, chosen.slow_rounds), (7, 7));
    }

    #[test]
    fn a_run_without_larch_or_without_time_is_bad_usage() {
        assert_eq!(plan("--only larch,bare").unwrap().brokers(), [Side::Larch]);
        for words in ["--only kafka", "--seconds 0", "--seconds nan"] {
            assert_eq!(plan(words).unwrap_err().exit_code(), 2, "{words}");
        }
    }

    #[test]
    fn rounds_alternate() {
        assert_eq!([1, 2, 3].map(|round| order(round, [1, 2])), [[1, 2], [2, 1], [1, 2]]);
    }
}
