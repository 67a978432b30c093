//! `dir scrub`.
//!
//! Damage is often repaired before anyone can see it listed, so the repaired bytes are told too.

use std::time::Duration;

use bytesize::ByteSize;
use larch_client::cli::Failure;
use larch_client::cli::output::counted;
use larch_client::{LogDir, Outlook, Scrub};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{LOOK_EVERY, Site, condition};

/// How long a pass that is not running, or repairs that get no further, are waited for.
const STALLED_AFTER: Duration = Duration::from_secs(10);

pub(super) async fn scrub(site: &Site<'_>) -> Result<(), Failure> {
    let Site { admin, broker, path, console, .. } = site;
    let before = look(site).await?;
    admin.scrub_dir(*broker, path).await?;
    if !site.wait {
        let note = format!("scrubbing {path}; see `larch-admin dir list` and `dir damage`");
        return console.done(json!({"broker": broker, "path": path, "done": false}), note);
    }
    let total_bytes = passed(site, before.scrub.and_then(|it| it.finished_ms)).await?.total_bytes;
    let after = repaired(site).await?;
    // A broker that has restarted counts from zero.
    let repaired_bytes =
        after.repaired_bytes.checked_sub(before.repaired_bytes).unwrap_or(after.repaired_bytes);
    let left = counted(after.damage.len() as u64, "damaged range");
    let found = match (repaired_bytes, after.damage.len()) {
        (0, 0) => "no damage".to_owned(),
        (0, _) => left,
        (bytes, _) => format!("{} repaired from other replicas, and {left} left", ByteSize(bytes)),
    };
    let note = format!("scrubbed {} of {path}: {found}", ByteSize(total_bytes));
    let json = json!({
        "broker": broker, "path": path, "done": true, "total_bytes": total_bytes,
        "repaired_bytes": repaired_bytes, "damage": after.damage,
    });
    if after.damage.is_empty() {
        return console.done(json, note);
    }
    console.note(note);
    crate::damage::show(console, json, &Vec::from_iter(&after.damage))
}

async fn look(site: &Site<'_>) -> Result<LogDir, Failure> {
    site.among(&site.dirs().await?).cloned()
}

/// Waits for the end of a pass, other than the one that ended at `earlier_ms`.
async fn passed(site: &Site<'_>, earlier_ms: Option<i64>) -> Result<Scrub, Failure> {
    let bar = site.console.bar(format!("scrubbing {}", site.path));
    let mut last_busy = Instant::now();
    loop {
        let dir = look(site).await?;
        let stopped = |why: String| Err(Failure::Failed(format!("the scrub has stopped: {why}")));
        match dir.scrub {
            Some(it) if it.running => {
                bar.set_length(it.total_bytes);
                bar.set_position(it.read_bytes);
                last_busy = Instant::now();
            }
            Some(it) if it.finished_ms > earlier_ms => return Ok(it),
            // After a restart the broker takes a moment to find its place.
            _ if dir.recovering => last_busy = Instant::now(),
            Some(_) if last_busy.elapsed() < STALLED_AFTER => {}
            Some(_) => return stopped(format!("{} was opened anew; start it again", dir.path)),
            None => return stopped(condition(&dir)),
        }
        sleep(LOOK_EVERY).await;
    }
}

/// The directory, once none of its ranges is being repaired.
async fn repaired(site: &Site<'_>) -> Result<LogDir, Failure> {
    let spinner = site.console.spinner("repairing");
    let (mut bytes, mut since) = (0, Instant::now());
    loop {
        let dir = look(site).await?;
        if dir.repaired_bytes != bytes {
            (bytes, since) = (dir.repaired_bytes, Instant::now());
        }
        let is_settled =
            !dir.repairing && dir.damage.iter().all(|it| it.outlook != Outlook::Repairing);
        if is_settled || since.elapsed() >= STALLED_AFTER {
            return Ok(dir);
        }
        spinner.tick();
        sleep(LOOK_EVERY).await;
    }
}
