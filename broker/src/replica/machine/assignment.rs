//! What the metadata says of one partition, as one of its replicas needs it.

use larch_controller::{Image, LogTip, Sender};
use larch_protocol::{DirId, LeaderEpoch, NodeId, PartitionId};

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
    /// `None` unless the image records a replica of the partition in one of this broker's directories.
    pub fn of(image: &Image, id: PartitionId, broker: Sender) -> Option<Assignment> {
        let node = broker.node;
        let topic = image.topic(id.topic)?;
        let partition = topic.partition(id.index)?;
        let own = partition.replica(node).filter(|own| own.dir.is_some())?;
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

    /// Whether the partition has no leader, and this member could end the wait for the others.
    pub(super) fn may_be_awaited(&self) -> bool {
        let own = self.own();
        self.leader.is_none() && own.online && (own.in_sync || own.eligible)
    }
}
