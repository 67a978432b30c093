//! `larch-admin`: manages a cluster. Each family of commands has a file, with a `Command` and
//! its `run`.

mod config_value;
mod console;
mod topic;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use larch_client::cli::{self, Common, Failure};

use crate::console::Console;

/// Manages a Larch or Apache Kafka cluster.
#[derive(Debug, Parser)]
#[command(name = "larch-admin", version, after_help = EXAMPLES)]
struct Args {
    #[command(subcommand)]
    family: Family,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, Subcommand)]
enum Family {
    /// Create, inspect, change and delete topics
    #[command(subcommand)]
    Topic(topic::Command),
}

const EXAMPLES: &str = "Examples:
  larch-admin topic create orders -p 6 -c retention.ms=7d
  larch-admin topic describe orders --json
  larch-admin topic trim orders:0 --before 1000";

fn main() -> ExitCode {
    cli::run(administer)
}

async fn administer(args: Args) -> Result<(), Failure> {
    let console = Console::new(args.common);
    match args.family {
        Family::Topic(command) => command.run(&console).await,
    }
}
