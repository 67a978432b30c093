//! `larch-admin txn`.

use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use larch_client::cli::output::counted;
use larch_client::cli::{Failure, parse};
use larch_client::{
    Admin, Error, Offset, PartitionIndex, PartitionProducer, TransactionDescription,
    TransactionalId,
};
use larch_protocol::now_ms;
use serde_json::{Value, json};

use crate::console::{Consent, Console, joined, or_dash};

type TopicPartition = (String, PartitionIndex);

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List the transactional ids
    List {
        /// Only those whose transaction has not ended
        #[arg(long)]
        open: bool,
    },
    /// Show a transactional id's state, and the partitions of its open transaction
    Describe {
        #[arg(value_parser = parse::transactional_id)]
        id: String,
    },
    /// Show a partition's producers, and where their open transactions start
    Producers {
        #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
        partition: TopicPartition,
    },
    /// Abort a transactional id's open transaction, or one that hangs in a partition
    Abort(Abort),
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("target").required(true).args(["id", "partition"])))]
pub struct Abort {
    /// The transactional id. Its producer is fenced
    #[arg(value_parser = parse::transactional_id, conflicts_with_all = ["start_offset", "force"])]
    id: Option<String>,
    /// The partition in which a transaction hangs that no coordinator knows
    #[arg(long, value_name = "TOPIC:P", value_parser = parse::topic_partition)]
    #[arg(requires = "start_offset")]
    partition: Option<TopicPartition>,
    /// Where that transaction starts, as `txn producers` shows it
    #[arg(long, value_name = "OFFSET", value_parser = parse::offset)]
    start_offset: Option<Offset>,
    /// Do not ask the coordinators whether it hangs. If it does not, it may commit in part
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        let admin = console.connect().await?.admin();
        match self {
            Command::List { open } => list(console, &admin, open).await,
            Command::Describe { id } => describe(console, &admin, &id).await,
            Command::Producers { partition } => producers(console, &admin, &partition).await,
            Command::Abort(abort) => match (&abort.id, &abort.partition, abort.start_offset) {
                (Some(id), ..) => abort.by_id(console, &admin, id).await,
                (_, Some(place), Some(at)) => abort.hanging(console, &admin, place, at).await,
                _ => unreachable!("the command line has one or the other"),
            },
        }
    }
}

async fn list(console: &Console, admin: &Admin, only_open: bool) -> Result<(), Failure> {
    let mut all = admin.transactions().await?;
    all.retain(|it| it.is_open() || !only_open);
    let row = |it: &TransactionalId| {
        [it.id.clone(), it.state.clone(), or_dash(it.producer_id), or_dash(it.coordinator)]
    };
    let header = ["ID", "STATE", "PRODUCER", "COORDINATOR"];
    console.show(all.iter().map(summary_json).collect(), header, all.iter().map(row))
}

fn summary_json(summary: &TransactionalId) -> Value {
    let TransactionalId { id, state, producer_id, coordinator, .. } = summary;
    json!({"id": id, "state": state, "producer_id": producer_id, "coordinator": coordinator})
}

async fn describe(console: &Console, admin: &Admin, id: &str) -> Result<(), Failure> {
    let TransactionDescription { summary, producer_epoch, timeout, started_ms, partitions, .. } =
        admin.describe_transaction(id).await?;
    let mut json = summary_json(&summary);
    json["producer_epoch"] = json!(producer_epoch);
    json["timeout_ms"] = json!(timeout.as_millis());
    json["started_ms"] = json!(started_ms);
    json["partitions"] = json!(partitions);
    let header = ["ID", "STATE", "PRODUCER", "EPOCH", "COORDINATOR", "TIMEOUT", "OPEN FOR"];
    let row = [
        summary.id,
        summary.state,
        or_dash(summary.producer_id),
        or_dash(producer_epoch),
        or_dash(summary.coordinator),
        humantime::format_duration(timeout).to_string(),
        or_dash(started_ms.map(age)),
    ];
    console.show(json, header, [row])?;
    let rows = partitions.into_iter().map(|(topic, indexes)| [topic, joined(&indexes)]);
    console.show_more(["TOPIC", "PARTITIONS"], rows.collect())
}

async fn producers(
    console: &Console,
    admin: &Admin,
    (topic, partition): &TopicPartition,
) -> Result<(), Failure> {
    let all = admin.producers(topic, *partition).await?;
    let json = all.iter().map(|it| {
        json!({
            "producer_id": it.producer_id,
            "producer_epoch": it.producer_epoch,
            "last_sequence": it.last_sequence,
            "last_timestamp": it.last_timestamp,
            "start_offset": it.transaction_start,
        })
    });
    let row = |it: &PartitionProducer| {
        [
            it.producer_id.to_string(),
            it.producer_epoch.to_string(),
            or_dash(it.last_sequence),
            or_dash(it.last_timestamp.map(age)),
            or_dash(it.transaction_start),
        ]
    };
    let header = ["PRODUCER", "EPOCH", "SEQUENCE", "IDLE FOR", "OPEN FROM"];
    console.show(json.collect(), header, all.iter().map(row))
}

/// The time since `ms`, in whole seconds.
fn age(ms: i64) -> String {
    let seconds = u64::try_from(now_ms().saturating_sub(ms) / 1000).unwrap_or(0);
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

impl Abort {
    async fn by_id(&self, console: &Console, admin: &Admin, id: &str) -> Result<(), Failure> {
        let TransactionDescription { summary, partitions, .. } =
            admin.describe_transaction(id).await?;
        if !summary.is_undecided() {
            return Err(Failure::Failed(format!(
                "transactional id {id:?} has no transaction to abort: its state is {}; \
                 see `larch-admin txn list --open`",
                summary.state
            )));
        }
        let count = counted(partitions.values().map(Vec::len).sum::<usize>() as u64, "partition");
        let loss = format!(
            "aborting discards what transactional id {id:?} has written to {count} since its last \
             commit, and fences its producer"
        );
        console.confirm(&self.consent, loss)?;
        admin.fence_producer(id).await?;
        let note = format!("transactional id {id:?} is fenced, and has no open transaction");
        console.done(json!({"id": id, "fenced": true}), note)
    }

    async fn hanging(
        &self,
        console: &Console,
        admin: &Admin,
        place: &TopicPartition,
        offset: Offset,
    ) -> Result<(), Failure> {
        let (topic, partition) = (&place.0, place.1);
        let producers = admin.producers(topic, partition).await?;
        let Some(producer) = producers.iter().find(|it| it.transaction_start == Some(offset))
        else {
            return Err(Error::NoSuchTransaction { topic: topic.clone(), partition, offset }.into());
        };
        let name = format!("the transaction at offset {offset} of {topic}:{partition}");
        if !self.force
            && let Some(id) = owner(admin, place, producer).await?
        {
            return Err(Failure::Failed(format!(
                "{name} does not hang: transactional id {id:?} has it open, and could commit the \
                 rest; abort all of it with `larch-admin txn abort ID`, or add --force"
            )));
        }
        let producer_id = producer.producer_id;
        let loss = format!("aborting {name} discards its records, of producer {producer_id}");
        console.confirm(&self.consent, loss)?;
        admin.abort_in_partition(topic, partition, offset).await?;
        let json = json!({
            "topic": topic, "partition": partition, "start_offset": offset,
            "producer_id": producer_id, "aborted": true,
        });
        console.done(json, format!("aborted {name}"))
    }
}

/// The transactional id whose coordinator will end this producer's transaction in the partition.
async fn owner(
    admin: &Admin,
    (topic, partition): &TopicPartition,
    producer: &PartitionProducer,
) -> Result<Option<String>, Error> {
    let all = admin.transactions().await?;
    let Some(listed) = all.into_iter().find(|it| it.producer_id == Some(producer.producer_id))
    else {
        return Ok(None);
    };
    let partitions = admin.describe_transaction(&listed.id).await?.partitions;
    Ok(partitions.get(topic).is_some_and(|it| it.contains(partition)).then_some(listed.id))
}
