//! Commands about a broker and its log directories.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use larch_protocol::{ClusterId, DirId, NodeId};
use serde::{Deserialize, Serialize};

use super::election::Epoch;
use super::{Sender, require_cluster};
use crate::error::{rejection, require};
use crate::{Broker, DirState, Image, Listener, LogDir, Rejection, Replica};

/// A log directory, as its broker finds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DirReport {
    /// The id in its identity file.
    pub id: DirId,
    /// Its absolute path.
    pub path: String,
    /// Its health.
    pub state: DirState,
}

/// Announces a broker's process. It gets a new broker epoch, and all that it leads gets a new
/// leader epoch. A directory that it no longer lists stays, offline, while replicas name it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegisterBroker {
    /// The cluster that it believes to be in.
    pub cluster: ClusterId,
    /// Its node id.
    pub node: NodeId,
    /// Its rack, if it has one.
    pub rack: Option<String>,
    /// Where clients reach it.
    pub listeners: Vec<Listener>,
    /// Where its followers reach it, unless it has no cluster listener.
    pub peer_address: Option<String>,
    /// The cluster format versions that it supports.
    pub formats: RangeInclusive<u16>,
    /// Its log directories.
    pub dirs: Vec<DirReport>,
}

impl RegisterBroker {
    pub(super) fn apply(&self, image: &mut Image) -> Result<Sender, Rejection> {
        let (node, format) = (self.node, image.format_version());
        require_cluster(image, self.cluster)?;
        require!(
            self.formats.contains(&format),
            UNSUPPORTED_VERSION,
            "the cluster has format version {format}, and broker {node} supports {} to {}",
            self.formats.start(),
            self.formats.end()
        );
        let known = image.broker(node).map_or(&[][..], |broker| &broker.dirs);
        let mut dirs: Vec<LogDir> = Vec::new();
        for report in &self.dirs {
            if let Some(twin) = dirs.iter().find(|dir| dir.id == report.id) {
                let (first, second) = (&twin.path, &report.path);
                return Err(rejection!(
                    INVALID_REQUEST,
                    "{first} and {second} have the same directory id; list only one of them"
                ));
            }
            dirs.push(report.admit(image, node)?);
        }
        let unlisted = known.iter().filter(|dir| self.dirs.iter().all(|it| it.id != dir.id));
        dirs.extend(unlisted.map(|dir| retired(dir, "the broker no longer finds it")));

        image.cluster.last_broker_epoch.0 = image.cluster.last_broker_epoch.0.saturating_add(1);
        let epoch = image.cluster.last_broker_epoch;
        let RegisterBroker { rack, listeners, peer_address, formats, .. } = self.clone();
        let (throttle, draining) =
            image.broker(node).map(|known| (known.throttle, known.draining)).unwrap_or_default();
        image.put_broker(Broker {
            id: node,
            epoch,
            fenced: false,
            rack,
            listeners,
            peer_address,
            throttle,
            draining,
            formats,
            dirs,
        });
        image.settle_all_on(node, |partition| Epoch::raise_if(partition.leader == Some(node)));
        image.drop_unused_dirs();
        Ok(Sender { node, epoch })
    }
}

impl DirReport {
    /// The directory as it is to be stored, with the flags that it had.
    fn admit(&self, image: &Image, node: NodeId) -> Result<LogDir, Rejection> {
        let DirReport { id, path, state } = self.clone();
        require!(path.starts_with('/'), INVALID_REQUEST, "{path} is not an absolute path");
        let known = image.brokers().find_map(|broker| Some((broker.id, broker.dir(id)?)));
        let (held_offline, draining) = match known {
            Some((owner, dir)) => {
                require!(owner == node, INVALID_REQUEST, "{path} belongs to broker {owner}");
                (dir.held_offline, dir.draining)
            }
            None => (false, false),
        };
        Ok(LogDir { id, path, state, held_offline, draining, listed: true })
    }
}

fn retired(dir: &LogDir, reason: &str) -> LogDir {
    LogDir { state: DirState::Offline { reason: reason.to_owned() }, listed: false, ..dir.clone() }
}

/// Adds a directory to a running broker, or reports a known one anew. Another directory that had
/// the same path counts as no longer listed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddDir {
    /// Its broker.
    pub sender: Sender,
    /// The directory.
    pub dir: DirReport,
}

impl AddDir {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let mut broker = self.sender.broker(image)?.clone();
        let added = self.dir.admit(image, broker.id)?;
        for dir in broker.dirs.iter_mut().filter(|dir| dir.path == added.path) {
            *dir = retired(dir, "another directory has taken its path");
        }
        match broker.dirs.iter_mut().find(|dir| dir.id == added.id) {
            Some(known) => *known = added,
            None => broker.dirs.push(added),
        }
        image.put_dirs(broker);
        Ok(())
    }
}

/// Reports a directory's health. Its replicas stop or start leading to match.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetDirState {
    /// Its broker.
    pub sender: Sender,
    /// The directory.
    pub dir: DirId,
    /// Its health.
    pub state: DirState,
}

impl SetDirState {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        image.edit_dir(self.sender, self.dir, |dir| {
            dir.state = self.state.clone();
            dir.listed |= !matches!(dir.state, DirState::Offline { .. });
        })
    }
}

/// Sets an operator's flags on a directory. `None` leaves a flag as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetDirFlags {
    /// Its broker.
    pub sender: Sender,
    /// The directory.
    pub dir: DirId,
    /// See [`LogDir::held_offline`].
    pub held_offline: Option<bool>,
    /// See [`LogDir::draining`].
    pub draining: Option<bool>,
}

impl SetDirFlags {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        image.edit_dir(self.sender, self.dir, |dir| {
            dir.held_offline = self.held_offline.unwrap_or(dir.held_offline);
            dir.draining = self.draining.unwrap_or(dir.draining);
        })
    }
}

/// Gives up an offline directory and its data. Its replicas count as wiped. One that is its
/// partition's only replica starts again empty: this is the operator's word for that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForgetDir {
    /// Its broker.
    pub sender: Sender,
    /// The directory.
    pub dir: DirId,
}

impl ForgetDir {
    pub(super) fn apply(&self, image: &mut Image) -> Result<(), Rejection> {
        let mut broker = self.sender.broker(image)?.clone();
        let (node, dir) = (broker.id, known_dir(&broker, self.dir)?);
        require!(
            dir.is_offline(),
            INVALID_REQUEST,
            "{} is in service; take it offline before forgetting it",
            dir.path
        );
        broker.dirs.retain(|dir| dir.id != self.dir);
        image.put_broker(broker);
        image.settle_all_on(node, |partition| {
            let Some(replica) = partition.replica_mut(node) else { return Epoch::Keep };
            replica.moving.take_if(|pending| pending.target == self.dir);
            if replica.former().is_some_and(|former| former.dir == self.dir) {
                replica.rebuild = None;
            }
            if replica.dir != Some(self.dir) {
                return Epoch::Keep;
            }
            let Replica { rebuild, filling, .. } = *replica;
            *replica = Replica { wiped: true, rebuild, filling, ..Replica::on(node) };
            partition.expel(node);
            if partition.replicas.len() == 1 {
                partition.start_over_from(node);
            }
            Epoch::Raise
        });
        Ok(())
    }
}

pub(super) fn known_dir(broker: &Broker, id: DirId) -> Result<&LogDir, Rejection> {
    let missing = || rejection!(LOG_DIR_NOT_FOUND, "broker {} has no directory {id}", broker.id);
    broker.dir(id).ok_or_else(missing)
}

impl Image {
    fn edit_dir(
        &mut self,
        sender: Sender,
        id: DirId,
        edit: impl FnMut(&mut LogDir),
    ) -> Result<(), Rejection> {
        let mut broker = sender.broker(self)?.clone();
        known_dir(&broker, id)?;
        broker.dirs.iter_mut().filter(|dir| dir.id == id).for_each(edit);
        self.put_dirs(broker);
        Ok(())
    }

    /// Stores a broker whose directories have changed.
    fn put_dirs(&mut self, mut broker: Broker) {
        let node = broker.id;
        broker.dirs.sort_by_key(|dir| !dir.listed);
        self.put_broker(broker);
        self.settle_all_on(node, |_| Epoch::Keep);
        self.drop_unused_dirs();
    }

    /// Drops the directories that neither their broker nor any replica names.
    pub(super) fn drop_unused_dirs(&mut self) {
        let dirs = self.brokers().flat_map(|broker| &broker.dirs);
        let mut unused: BTreeSet<_> = dirs.filter(|dir| !dir.listed).map(|dir| dir.id).collect();
        for replica in self.topics().flat_map(|topic| topic.replicas()) {
            if unused.is_empty() {
                return;
            }
            let (target, former) = (replica.moving.map(|it| it.target), replica.former());
            for dir in [replica.home(), target, former.map(|it| it.dir)].into_iter().flatten() {
                unused.remove(&dir);
            }
        }
        for broker in self.brokers.clone().values() {
            let mut broker = Broker::clone(broker);
            broker.dirs.retain(|dir| !unused.contains(&dir.id));
            self.put_broker(broker);
        }
    }
}
