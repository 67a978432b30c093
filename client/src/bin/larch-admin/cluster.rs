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

use crate::console::{Console, LOOK_EVERY, or_dash};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show the nodes, and exit with 0 only if all voters and partitions are well
    Status {
        /// Wait until they are, for at most --timeout
        #[arg(long)]
        wait: bool,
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
        [
            node.id.to_string(),
            or_dash((!node.address.is_empty()).then_some(&node.address)),
            if node.id == status.controller { "controller" } else { role }.into(),
            if node.fenced { "fenced" } else { "live" }.into(),
            if node.caught_up { "current" } else { "behind" }.into(),
        ]
    };
    let header = ["NODE", "ADDRESS", "ROLE", "BROKER", "METADATA"];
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
    let of_voters = voters.filter_map(|ClusterNode { id, fenced, caught_up, .. }| {
        let fenced = fenced.then(|| format!("voter {id} is fenced"));
        fenced.or_else(|| (!caught_up).then(|| format!("voter {id} has not caught up")))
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
        ]});
        let expected = [
            "voter 2 is fenced",
            "voter 3 has not caught up",
            "1 partition has no leader",
            "2 partitions have a replica that is out of sync",
        ];
        assert_eq!(problems(&serde_json::from_value(status).unwrap()), expected);
    }
}
