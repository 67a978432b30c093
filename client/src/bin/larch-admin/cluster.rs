//! `larch-admin cluster`.
//!
//! Invariant: `status` exits with 0 only if [`problems`] finds none, since scripts take that as
//! leave to restart the next node.

use std::time::Duration;

use clap::Subcommand;
use larch_client::cli::{Failure, parse};
use larch_client::{Admin, ClusterNode, ClusterStatus, NodeId};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::brokers;
use crate::console::{Consent, Console, LOOK_EVERY, or_dash};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show the nodes, and exit with 0 only if all voters and partitions are well
    Status {
        /// Wait until they are, for at most --timeout
        #[arg(long)]
        wait: bool,
    },
    /// Keep new replicas off a broker, and move its own to the others
    Drain {
        /// The broker's id
        #[arg(value_parser = parse::broker)]
        id: NodeId,
        /// Wait until it has none
        #[arg(long)]
        wait: bool,
    },
    /// Let a drained broker take replicas again
    Undrain {
        /// The broker's id
        #[arg(value_parser = parse::broker)]
        id: NodeId,
    },
    /// Drain a broker, running or dead, and then drop it from the cluster
    Remove {
        /// The broker's id
        #[arg(value_parser = parse::broker)]
        id: NodeId,
        #[command(flatten)]
        consent: Consent,
    },
    /// Even out replicas and preferred leaders, keeping racks apart
    Rebalance {
        /// Only show the moves
        #[arg(long, conflicts_with = "wait")]
        dry_run: bool,
        /// Wait until the moves have ended
        #[arg(long)]
        wait: bool,
    },
    /// Raise the cluster's format version, after which older releases cannot run in it
    Upgrade {
        /// The version [default: the newest that a broker supports]
        #[arg(long, value_name = "VERSION")]
        to: Option<u16>,
    },
    /// Change which nodes vote on the metadata
    #[command(subcommand)]
    Voter(Voter),
}

#[derive(Debug, Subcommand)]
pub enum Voter {
    /// Make a learner a voter
    Add {
        /// The node's id
        #[arg(value_parser = parse::broker)]
        id: NodeId,
    },
    /// Make a voter a learner
    Remove {
        /// The node's id
        #[arg(value_parser = parse::broker)]
        id: NodeId,
    },
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        match self {
            Command::Status { wait: false } => {
                let status = console.connect().await?.admin().cluster_status().await?;
                report(console, &status, Failure::Failed)
            }
            Command::Status { wait: true } => {
                let (started, limit) = (Instant::now(), console.timeout());
                let spinner = console.spinner("waiting for the cluster");
                let admin = console.connect_patiently().await?.admin();
                let status = watch(&admin, limit.saturating_sub(started.elapsed())).await;
                drop(spinner);
                let late = |why| Failure::Unreachable(format!("timed out after {limit:?}: {why}"));
                report(console, &status?.map_err(late)?, late)
            }
            Command::Drain { id, wait } => brokers::drain(console, id, wait).await,
            Command::Undrain { id } => {
                console.connect().await?.admin().undrain_broker(id).await?;
                let note = format!("broker {id} takes replicas; `cluster rebalance` gives it some");
                console.done(json!({"id": id, "draining": false}), note)
            }
            Command::Remove { id, consent } => brokers::remove(console, id, &consent).await,
            Command::Rebalance { dry_run, wait } => {
                brokers::rebalance(console, dry_run, wait).await
            }
            Command::Upgrade { to } => {
                let version = console.connect().await?.admin().upgrade(to).await?;
                let note = format!("the cluster has format version {version}");
                console.done(json!({"format_version": version}), note)
            }
            Command::Voter(Voter::Add { id }) => {
                console.connect().await?.admin().add_voter(id).await?;
                console.done(json!({"id": id, "voter": true}), format!("node {id} is a voter"))
            }
            Command::Voter(Voter::Remove { id }) => {
                console.connect().await?.admin().remove_voter(id).await?;
                console.done(json!({"id": id, "voter": false}), format!("node {id} is a learner"))
            }
        }
    }
}

/// Looks until all is well or `limit` has passed. Gives the last status, or why there was none.
async fn watch(admin: &Admin, limit: Duration) -> Result<Result<ClusterStatus, String>, Failure> {
    let mut last = Err("no broker has described the cluster; allow more time".to_owned());
    let looking = async {
        loop {
            last = match admin.cluster_status().await {
                Ok(status) => Ok(status),
                Err(error) if error.is_retriable() => Err(error.to_string()),
                Err(error) => return Err(error),
            };
            if last.as_ref().is_ok_and(|status| problems(status).is_empty()) {
                return Ok(());
            }
            sleep(LOOK_EVERY).await;
        }
    };
    timeout(limit, looking).await.unwrap_or(Ok(()))?;
    Ok(last)
}

/// Prints the status, and turns its problems, if it has any, into a `failure`.
fn report(
    console: &Console,
    status: &ClusterStatus,
    failure: impl FnOnce(String) -> Failure,
) -> Result<(), Failure> {
    let problems = problems(status);
    let shown = show(console, status, &problems);
    // The verdict comes first: a closed pipe must not turn it into exit code 0.
    match problems.is_empty() {
        true => shown,
        false => Err(failure(format!("the cluster is not healthy: {}", problems.join("; ")))),
    }
}

fn show(console: &Console, status: &ClusterStatus, problems: &[String]) -> Result<(), Failure> {
    let mut object = json!(status);
    object["healthy"] = problems.is_empty().into();
    object["problems"] = problems.into();
    let row = |node: &ClusterNode| {
        let role = if node.voter { "voter" } else { "learner" };
        let currency = if node.caught_up { "current" } else { "behind" };
        [
            node.id.to_string(),
            or_dash((!node.address.is_empty()).then_some(&node.address)),
            if node.id == status.controller { "controller" } else { role }.into(),
            String::from(if node.fenced { "fenced" } else { "live" })
                + if node.draining { ",draining" } else { "" },
            if node.metadata_full { "full" } else { currency }.into(),
            node.replicas.to_string(),
            node.leads.to_string(),
        ]
    };
    let header = ["NODE", "ADDRESS", "ROLE", "BROKER", "METADATA", "REPLICAS", "LEADS"];
    console.show(object, header, status.nodes.iter().map(row))?;
    let totals = [
        status.id.clone(),
        status.format_version.to_string(),
        status.partitions.to_string(),
        status.leaderless.to_string(),
        status.under_replicated.to_string(),
    ];
    let header = ["CLUSTER", "FORMAT", "PARTITIONS", "LEADERLESS", "UNDER-REPLICATED"];
    console.show_more(header, vec![totals])
}

fn problems(status: &ClusterStatus) -> Vec<String> {
    let voters = status.nodes.iter().filter(|node| node.voter);
    let of_voters = voters.filter_map(|node| {
        let troubles = [
            (node.fenced, "is fenced"),
            (node.metadata_full, "has a full metadata volume"),
            (!node.caught_up, "has not caught up"),
        ];
        let (_, worst) = troubles.into_iter().find(|&(has, _)| has)?;
        Some(format!("voter {} {worst}", node.id))
    });
    let counts = [
        (status.leaderless, "no leader"),
        (status.under_replicated, "a replica that is out of sync"),
    ];
    let of_partitions = counts.into_iter().filter_map(|(count, what)| match count {
        0 => None,
        1 => Some(format!("1 partition has {what}")),
        _ => Some(format!("{count} partitions have {what}")),
    });
    of_voters.chain(of_partitions).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn voters_and_partitions_count_towards_health_and_learners_do_not() {
        let status = json!({"leaderless": 1, "under_replicated": 2, "nodes": [
            {"id": 1, "voter": true, "fenced": false, "caught_up": true},
            {"id": 2, "voter": true, "fenced": true, "caught_up": true},
            {"id": 3, "voter": true, "fenced": false, "caught_up": false},
            {"id": 4, "voter": false, "fenced": true, "caught_up": false},
            {"id": 5, "voter": true, "fenced": false, "caught_up": true, "metadata_full": true},
        ]});
        let expected = [
            "voter 2 is fenced",
            "voter 3 has not caught up",
            "voter 5 has a full metadata volume",
            "1 partition has no leader",
            "2 partitions have a replica that is out of sync",
        ];
        assert_eq!(problems(&serde_json::from_value(status).unwrap()), expected);
    }
}
