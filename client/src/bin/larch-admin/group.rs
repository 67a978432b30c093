//! `larch-admin group`.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Args, Subcommand};
use larch_client::cli::output::counted;
use larch_client::cli::{Failure, parse};
use larch_client::{
    Client, Error, Group, GroupDescription, GroupMember, Isolation, Offset, Offsets,
    PartitionIndex, Start,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::console::{Consent, Console, or_dash};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List the groups
    List,
    /// Show a group's members, offsets and lag
    Describe {
        #[arg(value_parser = parse::group)]
        name: String,
    },
    /// Set where a group without members goes on reading
    Seek(Seek),
    /// Delete a group without members, and its offsets
    Delete {
        #[arg(value_parser = parse::group)]
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, Args)]
pub struct Seek {
    #[arg(value_parser = parse::group)]
    name: String,
    /// For each partition: start, end, an offset, -N for the last N, or @TIME
    #[arg(long, value_name = "START", allow_negative_numbers = true, value_parser = parse::start)]
    to: Start,
    /// Only this topic or partition. Repeats [default: each topic in which it has an offset]
    #[arg(short, long = "topic", value_name = "TOPIC[:P]", value_parser = scope)]
    topics: Vec<Scope>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

/// A topic, or one of its partitions.
type Scope = (String, Option<PartitionIndex>);

fn scope(text: &str) -> Result<Scope, String> {
    match text.contains(':') {
        true => parse::topic_partition(text).map(|(topic, index)| (topic, Some(index))),
        false => Ok((parse::topic(text)?, None)),
    }
}

/// Where a group stands in one partition.
#[derive(Serialize)]
struct Standing {
    topic: String,
    partition: PartitionIndex,
    committed: Option<Offset>,
    end_offset: Option<Offset>,
    lag: Option<u64>,
    member: Option<String>,
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        let client = console.connect().await?;
        match self {
            Command::List => list(console, &client).await,
            Command::Describe { name } => describe(console, &client, &name).await,
            Command::Seek(seek) => seek.run(console, &client).await,
            Command::Delete { name, consent } => delete(console, &client, &name, &consent).await,
        }
    }
}

async fn list(console: &Console, client: &Client) -> Result<(), Failure> {
    let groups = client.admin().groups().await?;
    let row = |it: &Group| {
        [it.name.clone(), it.state.clone(), it.protocol.to_string(), or_dash(it.coordinator)]
    };
    let header = ["GROUP", "STATE", "PROTOCOL", "COORDINATOR"];
    console.show(groups.iter().map(summary).collect(), header, groups.iter().map(row))
}

fn summary(group: &Group) -> Value {
    let Group { name, state, protocol, coordinator, .. } = group;
    let protocol = protocol.to_string();
    json!({"name": name, "state": state, "protocol": protocol, "coordinator": coordinator})
}

async fn describe(console: &Console, client: &Client, name: &str) -> Result<(), Failure> {
    let GroupDescription { group, assignor, members, .. } =
        client.admin().describe_group(name).await?;
    let (standings, trouble) = standings(client, name, &members).await?;
    let lag = standings.iter().filter_map(|it| it.lag).fold(0, u64::saturating_add);
    let mut json = summary(&group);
    json["assignor"] = json!(assignor);
    json["members"] = members.iter().map(member_json).collect();
    json["partitions"] = json!(standings);
    json["lag"] = lag.into();
    let header = ["GROUP", "STATE", "PROTOCOL", "ASSIGNOR", "COORDINATOR", "LAG"];
    let (protocol, coordinator) = (group.protocol.to_string(), or_dash(group.coordinator));
    let row = [group.name, group.state, protocol, or_dash(assignor), coordinator, lag.to_string()];
    console.show(json, header, [row])?;

    let rows = members.into_iter().map(|it| {
        let count = it.assignment.values().map(Vec::len).sum::<usize>().to_string();
        [it.id, or_dash(it.instance_id), it.client_id, it.host, count]
    });
    console.show_more(["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"], rows.collect())?;
    let rows = standings.into_iter().map(|it| {
        let [committed, end] = [it.committed, it.end_offset].map(or_dash);
        let partition = format!("{}:{}", it.topic, it.partition);
        [partition, committed, end, or_dash(it.lag), or_dash(it.member)]
    });
    console.show_more(["PARTITION", "COMMITTED", "END", "LAG", "MEMBER"], rows.collect())?;
    trouble.map_or(Ok(()), |cause| Err(Failure::Failed(format!("the lag is incomplete: {cause}"))))
}

fn member_json(member: &GroupMember) -> Value {
    let GroupMember { id, instance_id, client_id, host, assignment, .. } = member;
    json!({
        "id": id,
        "instance_id": instance_id,
        "client_id": client_id,
        "host": host,
        "assignment": assignment,
    })
}

/// Each partition that has an offset or a member, and why some ends are unknown, if any are.
async fn standings(
    client: &Client,
    name: &str,
    members: &[GroupMember],
) -> Result<(Vec<Standing>, Option<Error>), Failure> {
    let offsets = client.admin().group_offsets(name).await?;
    let mut owners = BTreeMap::from_iter(offsets.keys().map(|key| (key.clone(), None)));
    for member in members {
        for (topic, partitions) in &member.assignment {
            let owned = |&index| ((topic.clone(), index), Some(member.id.clone()));
            owners.extend(partitions.iter().map(owned));
        }
    }
    let mut spans = BTreeMap::new();
    for topic in BTreeSet::from_iter(owners.keys().map(|(topic, _)| topic.clone())) {
        match client.admin().describe_topic(&topic).await {
            // Its offsets are about to go too.
            Err(Error::NoSuchTopic { .. }) => {}
            described => drop(spans.insert(topic, described?.offsets)),
        }
    }
    let (mut standings, mut trouble) = (Vec::new(), None);
    for (key, member) in owners {
        let (committed, (topic, partition)) = (offsets.get(&key).copied(), key);
        let span = spans.get(&topic).and_then(|all| all.get(partition.0 as usize)).cloned();
        let end_offset =
            span.and_then(|it| it.map_err(|e| trouble = Some(e)).ok()).map(|it| it.end);
        let lag = end_offset.zip(committed).map(|(end, at)| end.0.saturating_sub(at.0));
        standings.push(Standing { topic, partition, committed, end_offset, lag, member });
    }
    Ok((standings, trouble))
}

impl Seek {
    async fn run(self, console: &Console, client: &Client) -> Result<(), Failure> {
        let (admin, name) = (client.admin(), &self.name);
        let before = admin.group_offsets(name).await?;
        let after = self.targets(client, &before).await?;
        if !self.dry_run {
            let partitions = counted(after.len() as u64, "partition");
            let effect = format!("group {name:?} will skip or repeat records of {partitions}");
            console.confirm_on_terminal(&self.consent, effect)?;
            admin.set_group_offsets(name, &after).await?;
        }
        let moves = after.iter().map(|(key, to)| (&key.0, key.1, before.get(key), to));
        let json = moves.clone().map(|(topic, partition, from, to)| {
            json!({"topic": topic, "partition": partition, "from": from, "to": to})
        });
        let rows = moves.map(|(topic, partition, from, to)| {
            [format!("{topic}:{partition}"), or_dash(from), to.to_string()]
        });
        console.show(json.collect(), ["PARTITION", "FROM", "TO"], rows)
    }

    async fn targets(&self, client: &Client, before: &Offsets) -> Result<Offsets, Failure> {
        let mut scopes = BTreeSet::from_iter(self.topics.iter().cloned());
        if scopes.is_empty() {
            scopes.extend(before.keys().map(|(topic, _)| (topic.clone(), None)));
        }
        if scopes.is_empty() {
            client.admin().describe_group(&self.name).await?;
            let message = format!("group {:?} has no offsets; name a topic with -t", self.name);
            return Err(Failure::Failed(message));
        }
        let mut targets = Offsets::new();
        for (topic, only) in scopes {
            let partitions = match only {
                Some(index) => vec![index],
                None => client.topic(&topic).await?.partitions.iter().map(|it| it.index).collect(),
            };
            let spans =
                client.spans_from(&topic, &partitions, self.to, Isolation::ReadCommitted).await?;
            let keys = partitions.into_iter().map(|index| (topic.clone(), index));
            targets.extend(keys.zip(spans.into_iter().map(|span| span.start)));
        }
        Ok(targets)
    }
}

async fn delete(
    console: &Console,
    client: &Client,
    name: &str,
    consent: &Consent,
) -> Result<(), Failure> {
    let admin = client.admin();
    if !admin.describe_group(name).await?.members.is_empty() {
        return Err(Error::GroupInUse { group: name.to_owned() }.into());
    }
    let partitions = counted(admin.group_offsets(name).await?.len() as u64, "partition");
    console
        .confirm(consent, format!("deleting group {name:?} forgets its place in {partitions}"))?;
    admin.delete_group(name).await?;
    console.done(json!({"name": name, "deleted": true}), format!("deleted group {name:?}"))
}
