//! `larch-admin partition`.

use clap::Subcommand;
use larch_client::cli::{Failure, parse};
use larch_client::{NodeId, PartitionIndex};
use serde_json::json;

use crate::console::{Console, joined, or_dash};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a broker lead a partition under a new leader epoch
    Elect {
        #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
        partition: (String, PartitionIndex),
        /// The broker that is to lead [default: the leader, or else the first replica]
        #[arg(long, value_name = "ID", value_parser = parse::broker)]
        leader: Option<NodeId>,
    },
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        let Command::Elect { partition: (name, index), leader } = self;
        let client = console.connect().await?;
        let before = client.topic(&name).await?.partition(index)?.clone();
        let chosen = leader.or(before.leader).or(before.replicas.first().copied());
        let Some(leader) = chosen.filter(|id| before.replicas.contains(id)) else {
            let (chosen, replicas) = (or_dash(chosen), joined(&before.replicas));
            return Err(Failure::Failed(format!(
                "broker {chosen} has no replica of {name}:{index}; name one of {replicas}"
            )));
        };
        client.admin().elect(&name, index, leader).await?;
        let epoch = client.topic(&name).await?.partition(index)?.leader_epoch;
        console.done(
            json!({"topic": name, "partition": index, "leader": leader, "leader_epoch": epoch}),
            format!("broker {leader} leads {name}:{index} in leader epoch {}", or_dash(epoch)),
        )
    }
}
