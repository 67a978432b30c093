//! Moves between brokers: showing them, and waiting for them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytesize::ByteSize;
use larch_client::cli::Failure;
use larch_client::cli::output::counted;
use larch_client::{Client, Error, NodeId, PartitionIndex, PartitionMove, Reassignment};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::console::{Console, LOOK_EVERY, joined};

/// How long a broker may go on showing the replicas from before a move's end.
const STALE_MAX: Duration = Duration::from_secs(3);

pub fn object(it: &Reassignment) -> Value {
    json!({
        "topic": it.topic, "partition": it.partition, "to": it.target(),
        "adding": it.adding, "removing": it.removing,
    })
}

pub async fn list(console: &Console) -> Result<(), Failure> {
    let admin = console.connect().await?.admin();
    let pending = admin.reassignments().await?;
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    for (it, progress) in pending.iter().zip(admin.progress(&pending).await) {
        let mut object = object(it);
        object["copied_bytes"] = progress.copied_bytes.into();
        object["total_bytes"] = progress.total_bytes.into();
        object["away"] = json!(progress.away);
        objects.push(object);
        rows.push([
            format!("{}:{}", it.topic, it.partition),
            joined(&it.target()),
            joined(&it.adding),
            joined(&it.removing),
            format!("{} of {}", ByteSize(progress.copied_bytes), ByteSize(progress.total_bytes)),
            joined(&progress.away),
        ]);
    }
    console.show(objects.into(), ["PARTITION", "TO", "ADDING", "REMOVING", "COPIED", "AWAY"], rows)
}

/// The brokers that partitions are to have.
pub type Targets<'a> = BTreeMap<(&'a str, PartitionIndex), &'a [NodeId]>;

pub fn targets(plan: &[PartitionMove]) -> Targets<'_> {
    plan.iter().map(|it| ((it.topic.as_str(), it.partition), &it.to[..])).collect()
}

/// Waits until none of these partitions is moving, and fails unless each has arrived. It gives up
/// when nothing has moved for the timeout, and one of them has no leader.
pub async fn wait(
    console: &Console,
    client: &Client,
    label: String,
    targets: &Targets<'_>,
) -> Result<(), Failure> {
    let (admin, bar) = (client.admin(), console.bar(label));
    let (mut most_bytes, mut missed) = (0, BTreeSet::new());
    let (mut last_left, mut last_change) = (None, Instant::now());
    loop {
        let mut pending = admin.reassignments().await?;
        pending.retain(|it| targets.contains_key(&(it.topic.as_str(), it.partition)));
        if pending.is_empty() {
            break;
        }
        let (started, mut left_bytes) = (Instant::now(), 0u64);
        for progress in admin.progress(&pending).await {
            let left = progress.total_bytes.saturating_sub(progress.copied_bytes);
            left_bytes = left_bytes.saturating_add(left);
            for id in progress.away.into_iter().filter(|&id| missed.insert(id)) {
                bar.suspend(|| {
                    console.note(format_args!("waiting for broker {id}, which is away"))
                });
            }
        }
        if last_left.replace((pending.len(), left_bytes)) != last_left {
            last_change = Instant::now();
        } else if last_change.elapsed() >= console.timeout() {
            require_leaders(client, &pending).await?;
            last_change = Instant::now();
        }
        most_bytes = left_bytes.max(most_bytes);
        bar.set_length(most_bytes);
        bar.set_position(most_bytes - left_bytes);
        // Many moves make a look dear, and then there are fewer looks.
        sleep(LOOK_EVERY.max(started.elapsed().min(Duration::from_secs(1)) * 4)).await;
    }
    drop(bar);
    let ended = Instant::now();
    loop {
        match &strays(client, targets).await?[..] {
            [] => return Ok(()),
            all @ [first, ..] if ended.elapsed() >= STALE_MAX => {
                let moves = counted(all.len() as u64, "move");
                return Err(Failure::Failed(format!("{moves} cancelled or replaced: {first}")));
            }
            _ => sleep(LOOK_EVERY).await,
        }
    }
}

async fn require_leaders(client: &Client, pending: &[Reassignment]) -> Result<(), Failure> {
    let topics = client.admin().topics().await?;
    for Reassignment { topic: name, partition, .. } in pending {
        let topic = topics.binary_search_by_key(&name, |it| &it.name).ok().map(|at| &topics[at]);
        if topic.is_some_and(|topic| topic.leader(*partition).is_err()) {
            return Err(Failure::Failed(format!(
                "{name}:{partition} has no leader to copy from, and its move goes on once it has \
                 one; see `larch-admin topic describe {name}`"
            )));
        }
    }
    Ok(())
}

/// Says of each partition that is not on its brokers where it is. A deleted one is not missed.
async fn strays(client: &Client, targets: &Targets<'_>) -> Result<Vec<String>, Error> {
    let mut strays = Vec::new();
    for topic in client.admin().topics().await? {
        for it in &topic.partitions {
            let target = targets.get(&(topic.name.as_str(), it.index));
            if let Some(target) = target.filter(|&&target| target != it.replicas) {
                let (name, index, now) = (&topic.name, it.index, joined(&it.replicas));
                strays.push(format!("{name}:{index} is on {now}, not {}", joined(target)));
            }
        }
    }
    Ok(strays)
}
