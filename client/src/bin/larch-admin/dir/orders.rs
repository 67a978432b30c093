//! `dir online`, `dir offline` and `dir forget`.

use std::time::Duration;

use larch_client::LogDir;
use larch_client::cli::Failure;
use larch_client::cli::output::counted;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{LOOK_EVERY, Site, condition, is_offline, show};
use crate::console::Consent;

/// Long enough for a disk that is still bad to say so, and for most recoveries.
const BRIEF_WAIT: Duration = Duration::from_secs(5);

/// With `replace`, an empty disk takes the directory's place.
pub(super) async fn online(site: &Site<'_>, replace: Option<&Consent>) -> Result<(), Failure> {
    let Site { admin, broker, path, .. } = site;
    match replace {
        Some(consent) => {
            confirm_loss(site, site.among(&site.dirs().await?)?, "replacing", consent)?;
            admin.replace_dir(*broker, path).await?;
        }
        None => admin.online_dir(*broker, path).await?,
    }
    let mut dirs = recovered(site, BRIEF_WAIT, |dir| dir.path == *path).await?;
    // Recovering logs takes as long as it takes, but a hung call may never return.
    let deadline = Instant::now() + admin.timeout();
    while site.wait && site.among(&dirs)?.recovering {
        if is_offline(site.among(&dirs)?) && Instant::now() >= deadline {
            return Err(Failure::Unreachable(not_open_yet(site.among(&dirs)?)));
        }
        dirs = recovered(site, LOOK_EVERY, |dir| dir.path == *path).await?;
    }
    let dir = site.among(&dirs)?;
    let note = match (dir.recovering, is_offline(dir)) {
        (true, true) => not_open_yet(dir),
        (true, false) => {
            format!("{path} is still recovering; follow it with `larch-admin dir list`")
        }
        (false, true) => return Err(Failure::Failed(condition(dir))),
        (false, false) => condition(dir),
    };
    site.console.done(show::object(dir), note)
}

fn not_open_yet(dir: &LogDir) -> String {
    let LogDir { path, reason, .. } = dir;
    let reason = reason.as_deref().unwrap_or_default();
    format!(
        "{path} is still recovering, until every call to its disk has returned; its last failure: {reason}"
    )
}

/// The broker answers once it is done, so there is never more to wait for.
pub(super) async fn offline(site: &Site<'_>) -> Result<(), Failure> {
    site.admin.offline_dir(site.broker, &site.path).await?;
    let dirs = site.dirs().await?;
    let dir = site.among(&dirs)?;
    let replicas = counted(dir.replicas.len() as u64, "replica");
    let note = format!("{} is offline, with {replicas}, until `larch-admin dir online`", dir.path);
    site.console.done(show::object(dir), note)
}

pub(super) async fn forget(site: &Site<'_>, consent: &Consent) -> Result<(), Failure> {
    let Site { admin, broker, path, .. } = site;
    let dirs = site.dirs().await?;
    // Where the path has had two disks, the broker forgets the one that is no longer in use.
    let in_use = site.among(&dirs)?;
    let dead = dirs.iter().rfind(|dir| dir.path == *path).unwrap_or(in_use);
    confirm_loss(site, dead, "forgetting", consent)?;
    admin.forget_dir(*broker, path).await?;
    if site.wait {
        recovered(site, Duration::MAX, |dir| !is_offline(dir)).await?;
    }
    if std::ptr::eq(dead, in_use) {
        site.console.note(format_args!(
            "take {path} out of log_dirs on broker {broker}, or its next start opens it as a new one"
        ));
    }
    let json = json!({"broker": broker, "path": path, "forgotten": true});
    site.console.done(json, format!("forgot {path}"))
}

fn confirm_loss(
    site: &Site<'_>,
    dir: &LogDir,
    doing: &str,
    consent: &Consent,
) -> Result<(), Failure> {
    let LogDir { path, broker, state, replicas, .. } = dir;
    if !is_offline(dir) {
        return Err(Failure::Failed(format!(
            "{path} is {state}, and only an offline directory is given up; \
             `larch-admin dir drain` it, then take it offline"
        )));
    }
    let names: Vec<_> =
        replicas.iter().map(|it| format!("{}:{}", it.topic, it.partition)).collect();
    let lost = match names.len() {
        0 => "the old disk, which holds no replica".into(),
        n => format!("every record of {}: {}", counted(n as u64, "replica"), names.join(", ")),
    };
    site.console.confirm(consent, format!("{doing} {path} on broker {broker} gives up {lost}"))
}

/// The broker's directories, once none that is `watched` is recovering, or after `limit`.
async fn recovered(
    site: &Site<'_>,
    limit: Duration,
    watched: impl Fn(&LogDir) -> bool,
) -> Result<Vec<LogDir>, Failure> {
    let (started, spinner) = (Instant::now(), site.console.spinner("recovering"));
    loop {
        let dirs = site.dirs().await?;
        if started.elapsed() >= limit || !dirs.iter().any(|dir| dir.recovering && watched(dir)) {
            return Ok(dirs);
        }
        spinner.tick();
        sleep(LOOK_EVERY).await;
    }
}
