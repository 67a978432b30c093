//! What the metadata says of one partition, as one of its replicas needs it.

use larch_controller::{Image, LogTip, Sender};
use larch_protocol::{DirId, LeaderEpoch, NodeId};
use larch_storage::log::Log;

/// Where a follower fetches from. Each of a leader's directories has its own connection, so that
/// a slow one holds up only its own partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source {
    /// The leader.
    pub node: NodeId,
    /// The directory of its replica.
    pub dir: DirId,
}

/// One replica's view of its partition.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub(super) leader: Option<NodeId>,
    pub(super) leader_epoch: LeaderEpoch,
    pub(super) partition_epoch: u32,
    pub(super) min_in_sync: usize,
    pub(super) wiped: bool,
    /// The last doubt of this process that the controller has recorded.
    pub(super) recorded_doubt: Option<u64>,
    pub(super) report: Option<LogTip>,
    /// Whether this replica is a rebuild's new copy, and the minimum can spare the old one.
    is_rebuilt: bool,
    /// Whether some broker keeps an old copy, which follows nothing and may yet serve again.
    pub(super) has_former_copy: bool,
    /// This replica comes first.
    replicas: Vec<Peer>,
}

/// A replica, this one or another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Peer {
    /// Its broker's present process.
    pub broker: Sender,
    pub dir: Option<DirId>,
    pub online: bool,
    /// Whether it takes no records. The broker's own topics go on in the reserve.
    pub full: bool,
    pub in_sync: bool,
    pub eligible: bool,
    pub doubted: bool,
    pub filling: bool,
}

impl Peer {
    pub fn is_trusted(&self) -> bool {
        self.in_sync && !self.doubted
    }
}

impl Assignment {
    /// `None` unless this log, in this directory, is the copy that the image records for the broker,
    /// or has been frozen to be moved there. A rebuild gives a broker two that are not alike.
    pub fn of(image: &Image, broker: Sender, dir: DirId, log: &Log) -> Option<Assignment> {
        let (node, id) = (broker.node, log.name().id);
        let topic = image.topic(id.topic)?;
        let partition = topic.partition(id.index)?;
        let own = partition
            .replica(node)
            .filter(|own| own.dir == Some(dir) || (own.moved_by.is_some() && log.is_frozen()))?;
        let peer = |replica: &larch_controller::Replica| {
            let epoch = image.broker(replica.node).map(|broker| broker.epoch).unwrap_or_default();
            Peer {
                broker: Sender { node: replica.node, epoch },
                dir: replica.dir,
                online: !image.is_offline(replica),
                full: image.is_full(replica) && !topic.is_internal(),
                in_sync: partition.isr.contains(&replica.node),
                eligible: partition.eligible.contains(&replica.node),
                doubted: replica.doubted,
                filling: replica.filling,
            }
        };
        let others = partition.replicas.iter().filter(|replica| replica.node != node);
        Some(Assignment {
            leader: partition.leader,
            leader_epoch: partition.leader_epoch,
            partition_epoch: partition.partition_epoch,
            min_in_sync: topic.min_in_sync(partition),
            wiped: own.wiped,
            recorded_doubt: own.last_doubt.filter(|it| it.0 == broker.epoch).map(|it| it.1),
            report: own.report,
            is_rebuilt: partition.may_end_rebuild(node, topic.min_in_sync(partition)),
            has_former_copy: partition.has_former_copy(),
            replicas: [own].into_iter().chain(others).map(peer).collect(),
        })
    }

    pub(super) fn own(&self) -> &Peer {
        &self.replicas[0]
    }

    pub(super) fn others(&self) -> &[Peer] {
        &self.replicas[1..]
    }

    pub(super) fn other(&self, node: NodeId) -> Option<&Peer> {
        self.others().iter().find(|peer| peer.broker.node == node)
    }

    pub(super) fn in_sync(&self) -> impl Iterator<Item = &Peer> {
        self.replicas.iter().filter(|peer| peer.in_sync)
    }

    pub(super) fn leads(&self) -> bool {
        self.leader == Some(self.own().broker.node)
    }

    /// `None` if no other replica leads, or that one has yet to be created.
    pub(super) fn source(&self) -> Option<Source> {
        let leader = self.other(self.leader?)?;
        Some(Source { node: leader.broker.node, dir: leader.dir? })
    }

    /// Whether this is a new copy that has every committed record, so that the old one may go. A
    /// range that the leader could not send is a hole in it, and the old copy may be the last to
    /// have that.
    pub(super) fn ends_a_rebuild(&self, log: &Log) -> bool {
        self.is_rebuilt
            && self.own().is_trusted()
            && log.check_open().is_ok()
            && log.damage().is_empty()
    }

    /// Whether the partition has no leader, and this member could end the wait for the others.
    pub(super) fn may_be_awaited(&self) -> bool {
        let own = self.own();
        self.leader.is_none() && own.online && (own.in_sync || own.eligible)
    }
}
