//! `larch-admin dir`: the command line, and finding the brokers and directories that it names.

mod moves;
mod orders;
mod scrub;
mod show;

use std::path::{Component, Path, PathBuf};

use clap::{Args, Subcommand};
use larch_client::cli::{Failure, parse};
use larch_client::{Admin, Client, LogDir, NodeId, PartitionIndex};

use crate::console::{Consent, Console, LOOK_EVERY, joined};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show each log directory's state, space, replicas and moves
    List(Every),
    /// Show the ranges of records that cannot be served, and whether they can be repaired
    Damage(Every),
    /// Read back and check every record of a directory now
    Scrub(Target),
    /// Move a replica to another directory of its broker
    Move {
        #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
        partition: (String, PartitionIndex),
        /// The directory to move it to
        #[arg(long, value_name = "DIR", value_parser = absolute)]
        to: String,
        #[command(flatten)]
        how: How,
    },
    /// Cancel a replica's move between directories, or all moves
    Cancel {
        #[arg(value_name = "TOPIC:P", value_parser = parse::topic_partition)]
        partition: Option<(String, PartitionIndex)>,
        #[command(flatten)]
        brokers: Every,
    },
    /// Bring a directory back, or end its drain
    #[command(mut_arg("yes", |yes| yes.requires("new")))]
    Online {
        #[command(flatten)]
        target: Target,
        /// Take in an empty replacement disk, and give up the old one's records
        #[arg(long)]
        new: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Take a directory offline until `dir online`, across restarts too
    Offline(Target),
    /// Move every replica to the broker's other directories, and keep new ones away
    Drain(Target),
    /// Drop an offline directory, and give up its records
    Forget {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, Args)]
pub struct Every {
    /// Only this broker [default: all]
    #[arg(long, value_name = "ID", value_parser = parse::broker)]
    broker: Option<NodeId>,
}

#[derive(Debug, Args)]
pub struct How {
    /// The directory's broker; needed unless the cluster has only one
    #[arg(long, value_name = "ID", value_parser = parse::broker)]
    broker: Option<NodeId>,
    /// Wait until it is done, and fail if it is not
    #[arg(long)]
    wait: bool,
}

#[derive(Debug, Args)]
pub struct Target {
    /// The log directory
    #[arg(value_parser = absolute)]
    dir: String,
    #[command(flatten)]
    how: How,
}

impl Command {
    pub async fn run(self, console: &Console) -> Result<(), Failure> {
        let client = console.connect().await?;
        let own = async |Target { dir, how }| {
            let broker = how.broker(&client).await?;
            client.admin().require_larch(broker).await?;
            Site::find(console, &client, broker, &dir, how.wait).await
        };
        match self {
            Command::List(every) => show::list(console, &client, every).await,
            Command::Damage(every) => show::damage(console, &client, every).await,
            Command::Scrub(target) => scrub::scrub(&own(target).await?).await,
            Command::Move { partition: (topic, index), to, how } => {
                client.topic(&topic).await?.partition(index)?;
                let broker = how.broker(&client).await?;
                let site = Site::find(console, &client, broker, &to, how.wait).await?;
                moves::move_to(&site, &topic, index).await
            }
            Command::Cancel { partition, brokers } => {
                moves::cancel(console, &client, brokers, partition).await
            }
            Command::Online { target, new, consent } => {
                orders::online(&own(target).await?, new.then_some(&consent)).await
            }
            Command::Offline(target) => orders::offline(&own(target).await?).await,
            Command::Drain(target) => moves::drain(&own(target).await?).await,
            Command::Forget { target, consent } => {
                orders::forget(&own(target).await?, &consent).await
            }
        }
    }
}

impl Every {
    async fn brokers(&self, client: &Client) -> Result<Vec<NodeId>, Failure> {
        let live: Vec<_> = client.admin().cluster().await?.brokers.iter().map(|b| b.id).collect();
        match self.broker {
            None => Ok(live),
            Some(id) if live.contains(&id) => Ok(vec![id]),
            Some(id) => Err(Failure::Failed(format!(
                "the cluster has no live broker {id}; name one of {}",
                joined(&live)
            ))),
        }
    }
}

impl How {
    async fn broker(&self, client: &Client) -> Result<NodeId, Failure> {
        match (Every { broker: self.broker }).brokers(client).await?[..] {
            [id] => Ok(id),
            ref all => Err(Failure::Usage(format!("add --broker with one of {}", joined(all)))),
        }
    }
}

/// The directory that a command is about.
struct Site<'a> {
    console: &'a Console,
    admin: Admin,
    broker: NodeId,
    /// As the broker spells it.
    path: String,
    wait: bool,
}

impl<'a> Site<'a> {
    async fn find(
        console: &'a Console,
        client: &Client,
        broker: NodeId,
        path: &str,
        wait: bool,
    ) -> Result<Site<'a>, Failure> {
        let mut site = Site { console, admin: client.admin(), broker, path: path.into(), wait };
        site.path = site.among(&site.dirs().await?)?.path.clone();
        Ok(site)
    }

    /// All of its broker's directories, as they are now.
    async fn dirs(&self) -> Result<Vec<LogDir>, Failure> {
        Ok(self.admin.log_dirs(self.broker).await?)
    }

    /// Where a path has had two disks, this is the one in use.
    fn among<'d>(&self, dirs: &'d [LogDir]) -> Result<&'d LogDir, Failure> {
        let Site { broker, path, .. } = self;
        let same = dirs.iter().find(|dir| dir.path == *path);
        let alike = || dirs.iter().find(|dir| plain(&dir.path) == plain(path));
        same.or_else(alike).ok_or_else(|| {
            let paths = dirs.iter().map(|dir| &*dir.path).collect::<Vec<_>>().join(", ");
            Failure::Failed(format!("broker {broker} has no log directory {path}; it has {paths}"))
        })
    }
}

/// A directory's state with its reason, as a clause.
fn condition(dir: &LogDir) -> String {
    let reason = dir.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    format!("{} is {}{reason}", dir.path, dir.state)
}

fn is_offline(dir: &LogDir) -> bool {
    dir.state == "offline"
}

/// No link is followed, since the directory may be on another machine, or hang.
fn absolute(text: &str) -> Result<String, String> {
    let path = std::path::absolute(text).map_err(|cause| cause.to_string())?;
    path.into_os_string().into_string().map_err(|_| "the working directory is not UTF-8".into())
}

/// `path` without `.`, `..` or a slash at its end.
fn plain(path: &str) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in Path::new(path).components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    plain
}
