//! `larch-admin partition`.

use clap::{Args, Subcommand};
use larch_client::cli::output::counted;
use larch_client::cli::{Failure, parse};
use larch_client::{Client, NodeId, Partition, PartitionIndex};
use serde_json::json;

use crate::console::{Consent, Console, joined, or_dash};
use crate::damage::Discard;
use crate::moves;
use crate::topic::{Replicas, replicas};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a broker lead a partition
    Elect(Elect),
    /// Give up damaged records of which no replica has a good copy, so that readers go on
    Discard(Discard),
    /// Move a partition to other brokers, or change how many have it
    Move {
        #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
        partition: (String, PartitionIndex),
        /// The brokers that it is to have, its preferred leader first
        #[arg(long, value_name = "ID,...", value_parser = replicas)]
        to: Replicas,
        /// Wait until it is there
        #[arg(long)]
        wait: bool,
    },
    /// Show the moves between brokers that are under way
    Moves,
    /// Cancel a partition's move, or all moves between brokers
    Cancel {
        #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
        partition: Option<(String, PartitionIndex)>,
    },
}

#[derive(Debug, Args)]
pub struct Elect {
    #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
    partition: (String, PartitionIndex),
    /// The broker that is to lead [default: the first replica; with --unclean, the best log]
    #[arg(long, value_name = "ID", value_parser = parse::broker)]
    leader: Option<NodeId>,
    /// If there is no leader, take a replica that may lack acknowledged records
    #[arg(long)]
    unclean: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        match self {
            Command::Elect(elect) => elect.run(console).await,
            Command::Discard(discard) => discard.run(console).await,
            Command::Move { partition: (name, index), to, wait } => {
                move_to(console, &name, index, &to.0, wait).await
            }
            Command::Moves => moves::list(console).await,
            Command::Cancel { partition } => cancel(console, partition).await,
        }
    }
}

impl Elect {
    async fn run(self, console: &Console) -> Result<(), Failure> {
        let ((name, index), client) = (&self.partition, console.connect().await?);
        let before = client.topic(name).await?.partition(*index)?.clone();
        let chosen = self.leader.or(before.replicas.first().copied());
        let Some(chosen) = chosen.filter(|id| before.replicas.contains(id)) else {
            let (chosen, replicas) = (or_dash(chosen), joined(&before.replicas));
            return Err(Failure::Failed(format!(
                "broker {chosen} has no replica of {name}:{index}; name one of {replicas}"
            )));
        };
        let Partition { leader, leader_epoch: epoch, .. } = match before.leader {
            None if self.unclean => {
                console.confirm(&self.consent, self.loss(&client).await?)?;
                client.admin().elect_unclean(name, *index, self.leader).await?
            }
            Some(_) if self.unclean && self.leader.is_none() => before,
            _ => client.admin().elect(name, *index, chosen).await?,
        };
        let (json, leader, epoch) = (
            json!({"topic": name, "partition": index, "leader": leader, "leader_epoch": epoch}),
            or_dash(leader),
            or_dash(epoch),
        );
        console.done(json, format!("broker {leader} leads {name}:{index} in leader epoch {epoch}"))
    }

    async fn loss(&self, client: &Client) -> Result<String, Failure> {
        let (name, index) = &self.partition;
        let new = self.leader.map_or("its new leader".into(), |id| format!("broker {id}"));
        let mut loss = format!(
            "an unclean election destroys every record of {name}:{index} that {new} lacks, \
             acknowledged or not"
        );
        let candidates = client.admin().candidates(name).await?.remove(index).unwrap_or_default();
        if !candidates.eligible.is_empty() {
            let eligible = joined(&candidates.eligible);
            loss += &format!(" (nothing is lost if one of {eligible} returns instead)");
        }
        Ok(loss)
    }
}

async fn move_to(
    console: &Console,
    name: &str,
    index: PartitionIndex,
    to: &[NodeId],
    wait: bool,
) -> Result<(), Failure> {
    let client = console.connect().await?;
    client.admin().reassign(name, index, to).await?;
    if wait {
        let (label, targets) = (format!("moving {name}:{index}"), [((name, index), to)].into());
        moves::wait(console, &client, label, &targets).await?;
    }
    let pending = client.admin().reassignments().await?;
    let done = wait || !pending.iter().any(|it| it.topic == name && it.partition == index);
    let note = match done {
        true => format!("{name}:{index} is on {}", joined(to)),
        false => {
            format!("moving {name}:{index} to {}; see `larch-admin partition moves`", joined(to))
        }
    };
    console.done(json!({"topic": name, "partition": index, "to": to, "done": done}), note)
}

async fn cancel(console: &Console, only: Option<(String, PartitionIndex)>) -> Result<(), Failure> {
    let client = console.connect().await?;
    let mut pending = client.admin().reassignments().await?;
    if let Some((name, index)) = only {
        client.topic(&name).await?.partition(index)?;
        pending.retain(|it| it.topic == name && it.partition == index);
    }
    let (mut cancelled, mut refusals) = (Vec::new(), Vec::new());
    for it in &pending {
        match client.admin().cancel_reassignment(&it.topic, it.partition).await {
            Ok(was_pending) => cancelled.extend(was_pending.then(|| moves::object(it))),
            Err(error) if error.is_retriable() => return Err(error.into()),
            Err(error) => refusals.push(error.to_string()),
        }
    }
    let note = format!("cancelled {}", counted(cancelled.len() as u64, "move"));
    console.done(cancelled.into(), note)?;
    if refusals.is_empty() { Ok(()) } else { Err(Failure::Failed(refusals.join("; "))) }
}
