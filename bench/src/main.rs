//! Larch beside Apache Kafka, and beside the machine's limit. `bench/run` builds and starts this.
//!
//! Invariant: every ratio compares turns of one run, only one side works at a time, and a group
//! that fails takes no other group's figures with it.

mod arena;
mod bare;
mod cache;
mod contender;
mod frames;
mod groups;
mod load;
mod machine;
mod plan;
mod process;
mod report;
mod samples;
mod server;
mod stats;
mod table;
mod topic;
mod work;

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, anyhow};

use crate::groups::Group;
use crate::machine::Machine;
use crate::plan::{Job, Plan};
use crate::report::{Report, Section};
use crate::samples::Samples;

const MIB: u64 = 1 << 20;
const MISSED: u8 = 1;
const FAILED: u8 = 3;

fn main() -> ExitCode {
    let outcome = match Job::from_command_line() {
        Job::Measure(plan) => caught(|| run(plan)),
        Job::BareLoop(options) => bare::serve(&options).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|cause| {
        eprintln!("bench: {cause:#}");
        ExitCode::from(FAILED)
    })
}

fn run(plan: Plan) -> Result<ExitCode> {
    let machine = Machine::inspect(&plan)?;
    machine.check_room(&plan)?;
    let mut sections = Vec::new();
    for &group in &plan.groups {
        let section = measure(group, &plan);
        let text = table::section(&section);
        match plan.json {
            true => io::stderr().write_all(text.as_bytes())?,
            false => io::stdout().write_all(text.as_bytes())?,
        }
        sections.push(section);
    }

    let report = Report::new(machine, plan, sections);
    let text = match report.plan.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => table::ending(&report),
    };
    io::stdout().write_all(text.as_bytes())?;
    for complaint in report.misses.iter().chain(&report.failures) {
        eprintln!("bench: {complaint}");
    }
    Ok(match (report.failures.is_empty(), report.misses.is_empty()) {
        (false, _) => ExitCode::from(FAILED),
        (true, false) => ExitCode::from(MISSED),
        (true, true) => ExitCode::SUCCESS,
    })
}

/// Runs a group. If it fails, the section has the figures that had passed their checks by then.
fn measure(group: Group, plan: &Plan) -> Section {
    let (began, mut samples) = (Instant::now(), Samples::default());
    let failure = caught(|| group.run(plan, &mut samples)).err();
    Section {
        group,
        seconds: began.elapsed().as_secs_f64(),
        failure: failure.map(|cause| format!("{cause:#}")),
        rows: group.rows(plan, &samples),
        details: samples.details(),
    }
}

/// The harness reports a failure by panicking, which also prints the brokers' logs.
fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("a check failed; standard error has it, with the logs")))
}
