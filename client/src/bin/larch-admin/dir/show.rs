//! `dir list` and `dir damage`, and how a directory is shown.

use bytesize::ByteSize;
use futures_util::future::join_all;
use larch_client::cli::Failure;
use larch_client::{Client, LogDir, NodeId};
use serde_json::{Value, json};

use super::Every;
use crate::console::{Console, or_dash};

/// The directories of the brokers that answered, and whether all did.
pub(super) async fn survey(
    client: &Client,
    brokers: &[NodeId],
) -> Result<(Vec<LogDir>, Result<(), Failure>), Failure> {
    let admin = client.admin();
    let (mut dirs, mut errors) = (Vec::new(), Vec::new());
    for answer in join_all(brokers.iter().map(|&id| admin.log_dirs(id))).await {
        match answer {
            Ok(some) => dirs.extend(some),
            Err(error) => errors.push(error),
        }
    }
    let causes = errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
    match errors.first() {
        None => Ok((dirs, Ok(()))),
        Some(first) if errors.len() == brokers.len() => Err(Failure::caused_by(first, causes)),
        Some(_) => Ok((dirs, Err(Failure::Failed(format!("not every broker answered: {causes}"))))),
    }
}

pub(super) async fn list(console: &Console, client: &Client, every: Every) -> Result<(), Failure> {
    let (dirs, complete) = survey(client, &every.brokers(client).await?).await?;
    let row = |dir: &LogDir| {
        [
            dir.broker.to_string(),
            dir.path.clone(),
            dir.state.clone() + if dir.recovering { " (recovering)" } else { "" },
            or_dash(dir.total_bytes.map(ByteSize)),
            or_dash(dir.free_bytes.map(ByteSize)),
            dir.replicas.len().to_string(),
            or_dash((!super::is_offline(dir)).then(|| ByteSize(held_bytes(dir)))),
            or_dash(dir.reason.as_ref()),
        ]
    };
    let header = ["BROKER", "PATH", "STATE", "SIZE", "FREE", "REPLICAS", "HELD", "REASON"];
    console.show(dirs.iter().map(object).collect(), header, dirs.iter().map(row))?;

    let moves = dirs.iter().flat_map(|dir| {
        dir.replicas.iter().filter_map(|it| {
            Some([
                dir.broker.to_string(),
                format!("{}:{}", it.topic, it.partition),
                dir.path.clone(),
                it.moving_to.clone()?,
                format!("{} of {}", ByteSize(it.moved_bytes), ByteSize(it.bytes)),
            ])
        })
    });
    console.show_more(["BROKER", "MOVING", "FROM", "TO", "COPIED"], moves.collect())?;

    let rebuilds = dirs.iter().flat_map(|dir| {
        dir.replicas.iter().filter_map(|it| {
            let name = format!("{}:{}", it.topic, it.partition);
            Some([dir.broker.to_string(), name, dir.path.clone(), it.rebuilding_to.clone()?])
        })
    });
    console.show_more(["BROKER", "REBUILDING", "FROM", "TO"], rebuilds.collect())?;

    let scrubs = dirs.iter().filter_map(|dir| {
        let it = dir.scrub.filter(|it| it.running)?;
        let read = format!("{} of {}", ByteSize(it.read_bytes), ByteSize(it.total_bytes));
        Some([dir.broker.to_string(), dir.path.clone(), read])
    });
    console.show_more(["BROKER", "SCRUBBING", "READ"], scrubs.collect())?;
    complete
}

pub(super) async fn damage(
    console: &Console,
    client: &Client,
    every: Every,
) -> Result<(), Failure> {
    let brokers = every.brokers(client).await?;
    let (dirs, complete) = survey(client, &brokers).await?;
    for broker in brokers.into_iter().filter(|&id| dirs.iter().any(|dir| dir.broker == id)) {
        client.admin().require_larch(broker).await?;
    }
    for dir in dirs.iter().filter(|dir| super::is_offline(dir) && !dir.replicas.is_empty()) {
        let LogDir { path, broker, .. } = dir;
        console.note(format_args!("{path} on broker {broker} is offline, and is left out"));
    }
    let ranges: Vec<_> = dirs.iter().flat_map(|dir| &dir.damage).collect();
    crate::damage::show(console, json!(ranges), &ranges)?;
    complete
}

pub(super) fn object(dir: &LogDir) -> Value {
    json!({
        "broker": dir.broker, "path": dir.path, "state": dir.state, "reason": dir.reason,
        "recovering": dir.recovering, "total_bytes": dir.total_bytes,
        "free_bytes": dir.free_bytes, "replicas": dir.replicas, "scrub": dir.scrub,
    })
}

pub(super) fn held_bytes(dir: &LogDir) -> u64 {
    dir.replicas.iter().map(|it| it.bytes).fold(0, u64::saturating_add)
}
