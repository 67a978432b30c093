//! `larch-admin`: manages a cluster. Each family of commands has a file, with a `Command` and
//! its `run`.

mod acl;
mod brokers;
mod cluster;
mod config_value;
mod console;
mod damage;
mod dir;
mod group;
mod moves;
mod partition;
mod quota;
mod topic;
mod txn;
mod user;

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
    /// Choose a partition's leader, move it between brokers, and give up its lost records
    #[command(subcommand)]
    Partition(partition::Command),
    /// Inspect, scrub and manage log directories, and move replicas between them
    #[command(subcommand)]
    Dir(dir::Command),
    /// Inspect consumer groups and their lag, move their offsets, and delete them
    #[command(subcommand)]
    Group(group::Command),
    /// Inspect transactions and the producers of a partition, and abort a transaction
    #[command(subcommand)]
    Txn(txn::Command),
    /// Check the cluster's health, drain and remove brokers, rebalance, and change the voters
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Create, list and delete users, and change their passwords
    #[command(subcommand)]
    User(user::Command),
    /// Give, list and take away rights
    #[command(subcommand)]
    Acl(acl::Command),
    /// Limit how fast users and clients may produce and fetch
    #[command(subcommand)]
    Quota(quota::Command),
}

const EXAMPLES: &str = "Examples:
  larch-admin topic create orders -p 6 -c retention.ms=7d
  larch-admin topic describe orders --json
  larch-admin topic trim orders:0 --before 1000
  larch-admin partition move orders:0 --to 2,3,4 --wait
  larch-admin dir list
  larch-admin dir move orders:0 --broker 1 --to /data/b --wait
  larch-admin group describe billing
  larch-admin txn list --open
  larch-admin cluster status --wait
  larch-admin user create ann --new-password-file ann.pw
  larch-admin acl add --principal ann --consumer --topic orders --group billing
  larch-admin quota set --for-user ann --produce 10MiB";

fn main() -> ExitCode {
    cli::run(administer)
}

async fn administer(args: Args) -> Result<(), Failure> {
    let console = Console::new(args.common);
    match args.family {
        Family::Topic(command) => command.run(&console).await,
        Family::Partition(command) => command.run(&console).await,
        Family::Group(command) => command.run(&console).await,
        Family::Txn(command) => command.run(&console).await,
        Family::Cluster(command) => command.run(&console).await,
        Family::User(command) => command.run(&console).await,
        Family::Acl(command) => command.run(&console).await,
        Family::Quota(command) => command.run(&console).await,
        Family::Dir(command) => command.run(&console).await,
    }
}
