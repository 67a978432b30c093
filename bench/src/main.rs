//! Larch beside Apache Kafka, under the same load. `bench/run` builds and starts this program.
//!
//! Invariant: every ratio compares turns of one run, and only one side works at a time.

mod contender;
mod failover;
mod load;
mod machine;
mod process;
mod report;
mod schedule;
mod stats;
mod table;
mod topic;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, value_parser};

use crate::contender::CLUSTER_NODES;
use crate::machine::Machine;
use crate::report::Report;
use crate::schedule::Rows;

const MIB: u64 = 1 << 20;
const MISSED: u8 = 1;
const FAILED: u8 = 3;

const AFTER_HELP: &str = "\
The brokers keep their data under target/, or under $BENCH_DIR if that is set.

Exit 0: Larch met its targets; 1: it missed one; 2: usage; 3: the run failed.
docs/performance.md has the method.";

/// Runs the same load against Larch and Apache Kafka, in turns, and prints a table.
#[derive(Parser)]
#[command(name = "bench/run", bin_name = "bench/run", after_help = AFTER_HELP)]
struct Args {
    /// The groups of rows to measure
    #[arg(
        long,
        value_name = "GROUP,...",
        value_delimiter = ',',
        default_value = "single,replicated,failover"
    )]
    rows: Vec<Rows>,

    /// MiB to produce in each turn; it must fit in the page cache
    #[arg(long, value_name = "MIB", default_value_t = 512, value_parser = value_parser!(u64).range(1..=65_536))]
    size_mib: u64,

    /// Measured turns for each side and row
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,

    /// Print JSON, with every round's figures, in place of Markdown
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    // The harness reports a failure by panicking, which also prints the brokers' logs.
    match std::panic::catch_unwind(|| run(&args)) {
        Ok(Ok(code)) => code,
        Ok(Err(cause)) => {
            eprintln!("bench: {cause:#}");
            ExitCode::from(FAILED)
        }
        Err(_) => ExitCode::from(FAILED),
    }
}

fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let machine = Machine::inspect()?;
    let nodes = if args.rows.iter().all(|&rows| rows == Rows::Single) { 1 } else { CLUSTER_NODES };
    machine.check_room(args.size_mib * MIB, nodes as u64)?;
    let samples = schedule::run(&args.rows, args.size_mib * MIB, args.rounds)?;
    let report = Report::new(machine, args.size_mib, args.rounds, &samples);

    let text = match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => table::markdown(&report),
    };
    for miss in &report.misses {
        eprintln!("bench: {miss}");
    }
    io::stdout().write_all(text.as_bytes())?;
    Ok(if report.misses.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(MISSED) })
}
