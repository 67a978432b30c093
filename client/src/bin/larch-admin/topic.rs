//! `larch-admin topic`.

use clap::{Args, Subcommand, value_parser};
use larch_client::cli::output::counted;
use larch_client::cli::{Failure, parse};
use larch_client::{
    Candidates, ConfigEntry, ConfigSource, Error, NewTopic, NodeId, Offset, PartitionIndex,
    Reassignment, Topic, TopicDescription,
};
use serde_json::{Value, json};

use crate::config_value::{self, Setting};
use crate::console::{Consent, Console, joined, or_dash};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Create a topic
    Create(Create),
    /// List the topics
    List,
    /// Show each partition's leader, replicas and offsets
    Describe {
        #[arg(value_parser = parse::topic)]
        name: String,
    },
    /// Show a topic's configs, or change some
    Config {
        #[arg(value_parser = parse::topic)]
        name: String,
        /// Configs to set; durations and sizes take units, such as 7d and 1GiB
        #[arg(value_name = "KEY=VALUE", value_parser = config_value::parse)]
        set: Vec<Setting>,
        /// Return a config to its default. Repeats
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
    },
    /// Delete a topic and all its records
    Delete {
        #[arg(value_parser = parse::topic)]
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Give a topic more partitions; keys then map to other partitions
    AddPartitions {
        #[arg(value_parser = parse::topic)]
        name: String,
        /// The new total
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        to: u32,
    },
    /// Delete a partition's records below an offset
    Trim {
        #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
        partition: (String, PartitionIndex),
        /// The first offset to keep
        #[arg(long, value_name = "OFFSET")]
        before: u64,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, Args)]
pub struct Create {
    #[arg(value_parser = parse::topic)]
    name: String,
    /// How many partitions it has [default: the cluster's]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    partitions: Option<u32>,
    /// How many brokers hold each partition [default: the cluster's]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    replication_factor: Option<u16>,
    /// Set a config; durations and sizes take units, such as 7d and 1GiB. Repeats
    #[arg(short, long = "config", value_name = "KEY=VALUE", value_parser = config_value::parse)]
    configs: Vec<Setting>,
    /// The brokers of one partition, its preferred leader first. Repeats for each partition
    #[arg(long, value_name = "ID,...", value_parser = replicas)]
    assign: Vec<Replicas>,
}

#[derive(Clone, Debug)]
pub struct Replicas(pub Vec<NodeId>);

pub fn replicas(text: &str) -> Result<Replicas, &'static str> {
    let ids = text.split(',').map(|id| parse::broker(id).ok());
    ids.collect::<Option<_>>()
        .map(Replicas)
        .ok_or("give broker ids with commas between, like 1,2,3")
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        match self {
            Command::Create(create) => create.run(console).await,
            Command::List => list(console).await,
            Command::Describe { name } => describe(console, &name).await,
            Command::Config { name, set, unset } => config(console, &name, &set, &unset).await,
            Command::Delete { name, consent } => delete(console, &name, &consent).await,
            Command::AddPartitions { name, to } => {
                console.connect().await?.admin().add_partitions(&name, to).await?;
                let note = format!("topic {name:?} now has {}", counted(to.into(), "partition"));
                console.done(json!({"name": name, "partitions": to}), note)
            }
            Command::Trim { partition: (name, index), before, consent } => {
                trim(console, &name, index, Offset(before), &consent).await
            }
        }
    }
}

impl Create {
    async fn run(self, console: &Console) -> Result<(), Failure> {
        refuse_silent_loss(&self.configs)?;
        let mut topic = self.placement()?;
        for Setting { name, value } in self.configs {
            topic = topic.config(name, value);
        }
        let client = console.connect().await?;
        client.admin().create_topic(&topic).await?;
        // The topic exists now, so a broker that is slow to show it must not fail the command.
        let Ok(created) = client.topic(&self.name).await else {
            return console
                .done(json!({"name": self.name}), format!("created topic {:?}", self.name));
        };
        let partitions = counted(created.partitions.len() as u64, "partition");
        let replicas = counted(replication_factor(&created) as u64, "replica");
        console.done(
            summary(&created),
            format!("created topic {:?}: {partitions}, {replicas} of each", self.name),
        )
    }

    fn placement(&self) -> Result<NewTopic, Failure> {
        let topic = NewTopic::new(&self.name);
        if self.assign.is_empty() {
            let topic = self.partitions.into_iter().fold(topic, NewTopic::partitions);
            return Ok(self
                .replication_factor
                .into_iter()
                .fold(topic, NewTopic::replication_factor));
        }
        let fits =
            |ids: &Replicas| self.replication_factor.is_none_or(|n| ids.0.len() == usize::from(n));
        if self.partitions.is_some_and(|n| n as usize != self.assign.len())
            || !self.assign.iter().all(fits)
        {
            let message = "-p or -r disagrees with --assign, which names one partition's brokers; leave them out";
            return Err(Failure::Usage(message.into()));
        }
        Ok(self.assign.iter().fold(topic, |topic, ids| topic.assign(ids.0.iter().copied())))
    }
}

async fn list(console: &Console) -> Result<(), Failure> {
    let topics = console.connect().await?.admin().topics().await?;
    let row = |topic: &Topic| {
        [
            topic.name.clone(),
            topic.partitions.len().to_string(),
            replication_factor(topic).to_string(),
        ]
    };
    let json = topics.iter().map(summary).collect();
    console.show(json, ["NAME", "PARTITIONS", "REPLICAS"], topics.iter().map(row))
}

async fn describe(console: &Console, name: &str) -> Result<(), Failure> {
    let admin = console.connect().await?.admin();
    let (TopicDescription { topic, offsets, .. }, mut candidates, mut moves) = tokio::try_join!(
        admin.describe_topic(name),
        admin.candidates(name),
        admin.reassignments()
    )?;
    moves.retain(|it| it.topic == name);
    let (mut objects, mut rows, mut remarks) = (Vec::new(), Vec::new(), Vec::new());
    for (partition, span) in topic.partitions.iter().zip(&offsets) {
        let (start, end) = span.as_ref().ok().map(|span| (span.start, span.end)).unzip();
        let candidates = candidates.remove(&partition.index).unwrap_or_default();
        let moving = moves.binary_search_by_key(&partition.index, |it| it.partition).ok();
        let moving = moving.map(|at| &moves[at]);
        let said = moving.map(remark_on_move).into_iter();
        let said = said.chain(partition.leader.is_none().then(|| remark_on_outage(&candidates)));
        remarks.extend(said.map(|remark| [partition.index.to_string(), remark]));
        objects.push(json!({
            "partition": partition.index, "leader": partition.leader,
            "leader_epoch": partition.leader_epoch, "replicas": partition.replicas,
            "isr": partition.isr, "start_offset": start, "end_offset": end,
            "eligible": candidates.eligible, "last_members": candidates.last_members,
            "moving_to": moving.map(Reassignment::target),
        }));
        rows.push([
            partition.index.to_string(),
            or_dash(partition.leader),
            or_dash(partition.leader_epoch),
            joined(&partition.replicas),
            joined(&partition.isr),
            or_dash(start),
            or_dash(end),
        ]);
    }
    let json =
        json!({"name": name, "id": topic.id, "internal": topic.internal, "partitions": objects});
    console.show(
        json,
        ["PARTITION", "LEADER", "EPOCH", "REPLICAS", "IN SYNC", "START", "END"],
        rows,
    )?;
    console.show_more(["PARTITION", "NOTE"], remarks)?;
    // Having no leader is a state to describe. A leader that does not answer is a failure.
    match offsets.into_iter().filter_map(Result::err).find(|e| !matches!(e, Error::NoLeader { .. }))
    {
        Some(error) => Err(Failure::Failed(format!("some offsets are missing: {error}"))),
        None => Ok(()),
    }
}

fn remark_on_move(it: &Reassignment) -> String {
    let (to, adding, removing) = (joined(&it.target()), joined(&it.adding), joined(&it.removing));
    format!("moving to {to} (adding {adding}; removing {removing} once those are in sync)")
}

fn remark_on_outage(Candidates { eligible, last_members, .. }: &Candidates) -> String {
    let why = match (&eligible[..], &last_members[..]) {
        ([], []) => "no replica that is sure to hold every record is online".into(),
        ([], last) => format!(
            "its last in-sync replicas ({}) may have lost records, so the best log leads once all \
             are back; if none has one, only `partition elect --unclean` helps",
            joined(last)
        ),
        (some, _) => format!("it waits for a replica that has every record: {}", joined(some)),
    };
    format!("no leader: {why}")
}

async fn config(
    console: &Console,
    name: &str,
    set: &[Setting],
    unset: &[String],
) -> Result<(), Failure> {
    refuse_silent_loss(set)?;
    let admin = console.connect().await?.admin();
    let changes = set.iter().map(|setting| (setting.name.as_str(), Some(setting.value.as_str())));
    let changes: Vec<_> = changes.chain(unset.iter().map(|key| (key.as_str(), None))).collect();
    if !changes.is_empty() {
        admin.alter_topic_config(name, &changes).await?;
    }
    let mut entries = admin.topic_config(name).await?;
    entries.retain(|entry| changes.is_empty() || changes.iter().any(|(key, _)| *key == entry.name));
    let source = |entry: &ConfigEntry| match entry.source {
        ConfigSource::Topic => "topic",
        ConfigSource::Broker => "broker",
        _ => "default",
    };
    let object = |e: &ConfigEntry| json!({"name": e.name, "value": e.value, "source": source(e)});
    let row = |entry: &ConfigEntry| {
        let value = entry.value.as_ref().map(|value| config_value::with_unit(&entry.name, value));
        [entry.name.clone(), or_dash(value), source(entry).to_owned()]
    };
    console.show(
        entries.iter().map(object).collect(),
        ["NAME", "VALUE", "SOURCE"],
        entries.iter().map(row),
    )
}

async fn delete(console: &Console, name: &str, consent: &Consent) -> Result<(), Failure> {
    let admin = console.connect().await?.admin();
    let offsets = admin.describe_topic(name).await?.offsets;
    let records =
        match offsets.iter().map(|span| span.as_ref().map(|span| span.end - span.start)).sum() {
            Ok(count) => format!("up to {}", counted(count, "record")),
            Err(_) => "an unknown number of records".into(),
        };
    let partitions = counted(offsets.len() as u64, "partition");
    console
        .confirm(consent, format!("deleting topic {name:?} destroys {records} in {partitions}"))?;
    admin.delete_topic(name).await?;
    console.done(json!({"name": name, "deleted": true}), format!("deleted topic {name:?}"))
}

async fn trim(
    console: &Console,
    name: &str,
    partition: PartitionIndex,
    before: Offset,
    consent: &Consent,
) -> Result<(), Failure> {
    let admin = console.connect().await?.admin();
    let described = admin.describe_topic(name).await?;
    described.topic.partition(partition)?;
    let log = described.offsets[partition.0 as usize].clone()?;
    if before > log.end {
        let topic = name.to_owned();
        return Err(
            Error::OffsetOutOfRange { topic, partition, offset: before, log: Some(log) }.into()
        );
    }
    let mut start = log.start;
    if before > start {
        let (records, last) = (counted(before - start, "record"), before.0 - 1);
        let loss = format!(
            "trimming {name}:{partition} destroys up to {records}, offsets {start} to {last}"
        );
        console.confirm(consent, loss)?;
        start = admin.trim(name, partition, before).await?;
    }
    let json = json!({"topic": name, "partition": partition, "start_offset": start});
    console.done(json, format!("{name}:{partition} starts at offset {start}"))
}

fn refuse_silent_loss(settings: &[Setting]) -> Result<(), Failure> {
    match settings.iter().find(|setting| setting.allows_silent_loss()) {
        Some(Setting { name, .. }) => Err(Failure::Failed(format!(
            "{name}=true is refused: it lets a failover drop acknowledged records unasked; leave it off"
        ))),
        None => Ok(()),
    }
}

fn replication_factor(topic: &Topic) -> usize {
    topic.partitions.first().map_or(0, |partition| partition.replicas.len())
}

fn summary(topic: &Topic) -> Value {
    json!({
        "name": topic.name, "partitions": topic.partitions.len(),
        "replication_factor": replication_factor(topic), "internal": topic.internal,
    })
}
