//! `dir move`, `dir cancel` and `dir drain`.
//!
//! How a move ended is read from the broker's listing: where its replica is, and what has failed.

use std::time::Duration;

use larch_client::cli::Failure;
use larch_client::cli::output::counted;
use larch_client::{Client, DirReplica, LogDir, PartitionIndex};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Every, LOOK_EVERY, Site, condition, is_offline, show};
use crate::console::Console;

/// A draining broker looks for targets several times in this long.
const STALLED_AFTER: Duration = Duration::from_secs(3);
/// While Apache Kafka swaps a replica for its copy, one listing can miss either.
const LOOKS_TO_BE_SURE: u32 = 3;

pub(super) async fn move_to(
    site: &Site<'_>,
    topic: &str,
    partition: PartitionIndex,
) -> Result<(), Failure> {
    let (Site { admin, broker, path, console, .. }, name) = (site, format!("{topic}:{partition}"));
    admin.move_replica(*broker, topic, partition, path).await?;
    let (mut bar, mut doubts) = (None, 0);
    let arrived = loop {
        let dirs = site.dirs().await?;
        let target = site.among(&dirs)?;
        let is_it = |it: &&DirReplica| it.topic == topic && it.partition == partition;
        match dirs.iter().find_map(|dir| Some((dir, dir.replicas.iter().find(is_it)?))) {
            Some((home, _)) if home.path == *path && is_offline(home) => {
                return Err(Failure::Failed(format!("{name} is there, but {}", condition(home))));
            }
            Some((home, _)) if home.path == *path && !(site.wait && home.recovering) => break true,
            _ if !site.wait => break false,
            Some((home, it)) if home.path == *path || it.moving_to.as_ref() == Some(path) => {
                let bar = bar.get_or_insert_with(|| console.bar(format!("moving {name}")));
                bar.set_length(it.bytes);
                bar.set_position(if home.path == *path { it.bytes } else { it.moved_bytes });
                doubts = 0;
            }
            _ if doubts + 1 < LOOKS_TO_BE_SURE => doubts += 1,
            found => {
                let why = why_not_moved(found, target);
                return Err(Failure::Failed(format!("{name} was not moved to {path}: {why}")));
            }
        }
        sleep(LOOK_EVERY).await;
    };
    drop(bar);
    let json = json!({
        "broker": broker, "topic": topic, "partition": partition, "to": path, "done": arrived,
    });
    match arrived {
        true => console.done(json, format!("{name} is in {path}")),
        false => console.done(json, format!("moving {name} to {path}; see `larch-admin dir list`")),
    }
}

fn why_not_moved(found: Option<(&LogDir, &DirReplica)>, target: &LogDir) -> String {
    let Some((home, replica)) = found else { return "the broker no longer lists it".into() };
    match &replica.moving_to {
        Some(other) => format!("a move to {other} took its place"),
        None if is_offline(home) => format!("the move was given up, as {}", condition(home)),
        None if target.state != "online" => {
            format!("the move was given up, as {}", condition(target))
        }
        None => match &replica.move_failure {
            Some(why) => format!("the move was given up, as {why}; it stays in {}", home.path),
            None => format!("the move was cancelled; it stays in {}", home.path),
        },
    }
}

pub(super) async fn cancel(
    console: &Console,
    client: &Client,
    every: Every,
    only: Option<(String, PartitionIndex)>,
) -> Result<(), Failure> {
    if let Some((topic, partition)) = &only {
        client.topic(topic).await?.partition(*partition)?;
    }
    let named = |it: &DirReplica| {
        only.as_ref().is_none_or(|(topic, index)| it.topic == *topic && it.partition == *index)
    };
    let (dirs, complete) = show::survey(client, &every.brokers(client).await?).await?;
    let mut cancelled = Vec::new();
    for dir in &dirs {
        let before = cancelled.len();
        for it in dir.replicas.iter().filter(|it| it.moving_to.is_some() && named(it)) {
            client.admin().cancel_move(dir.broker, &it.topic, it.partition).await?;
            cancelled.push(json!({
                "broker": dir.broker, "topic": it.topic, "partition": it.partition,
                "to": it.moving_to,
            }));
        }
        if dir.state == "draining" && cancelled.len() > before {
            let path = &dir.path;
            console.note(format_args!(
                "{path} is draining, so its moves begin again; `larch-admin dir online` ends that"
            ));
        }
    }
    let note = format!("cancelled {}", counted(cancelled.len() as u64, "move"));
    console.done(cancelled.into(), note)?;
    complete
}

pub(super) async fn drain(site: &Site<'_>) -> Result<(), Failure> {
    site.admin.drain_dir(site.broker, &site.path).await?;
    let dirs = if site.wait { emptied(site).await? } else { site.dirs().await? };
    let dir = site.among(&dirs)?;
    let note = match dir.replicas.len() {
        0 => format!("{} is empty, and takes no replica until `larch-admin dir online`", dir.path),
        n => format!("draining {}, with {} to move", dir.path, counted(n as u64, "replica")),
    };
    site.console.done(show::object(dir), note)
}

/// The broker's directories, once this one holds no replica.
async fn emptied(site: &Site<'_>) -> Result<Vec<LogDir>, Failure> {
    let bar = site.console.bar(format!("draining {}", site.path));
    let (mut most_bytes, mut last_busy, mut last_count) = (0, Instant::now(), 0);
    loop {
        let dirs = site.dirs().await?;
        let dir = site.among(&dirs)?;
        let count = dir.replicas.len();
        let recovering = dirs.iter().any(|it| it.recovering && !is_offline(it));
        if count == 0 && !recovering {
            return Ok(dirs);
        }
        let stopped = |why: String| {
            let left = counted(count as u64, "replica");
            Err(Failure::Failed(format!("the drain has stopped with {left} left: {why}")))
        };
        if count > 0 && dir.state != "draining" {
            return stopped(condition(dir));
        }
        if recovering || count != last_count || dir.replicas.iter().any(|it| it.moving_to.is_some())
        {
            (last_busy, last_count) = (Instant::now(), count);
        } else if last_busy.elapsed() >= STALLED_AFTER {
            return stopped(format!(
                "no other directory of broker {} is online and has room, or what is left is \
                 missing from the disk (see the broker's log); it goes on by itself once it can",
                site.broker
            ));
        }
        let left = dir.replicas.iter().map(|it| it.bytes.saturating_sub(it.moved_bytes));
        most_bytes = most_bytes.max(show::held_bytes(dir));
        bar.set_length(most_bytes);
        bar.set_position(most_bytes - left.fold(0, u64::saturating_add));
        sleep(LOOK_EVERY).await;
    }
}
