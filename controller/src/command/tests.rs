//! Holds the stored formats still. If a checksum here changes, directories that an earlier release
//! wrote would be misread, or would replay to another image.

use std::sync::Arc;

use larch_protocol::{DirId, LeaderEpoch, Offset, PartitionId, PartitionIndex, TopicId};
use larch_storage::files::{decode, encode};

use super::topics::TopicChange;
use super::*;
use crate::store::format::{Change, Entry, EntryId, Payload, Position, Record, Snapshot};
use crate::topic_config::Durability;
use crate::{DirState, Listener, LogTip, MoveId};

fn one_of_each() -> Vec<Command> {
    let (cluster, node) = (ClusterId([1; 16]), NodeId(2));
    let sender = Sender { node, epoch: BrokerEpoch(1) };
    let [a, b, c] = [3, 4, 5].map(|n| DirId([n; 16]));
    let report = |id: DirId| DirReport { id, path: format!("/{}", id.0[0]), state: DirState::Full };
    let [id, gone] = [6, 7].map(|n| TopicId([n; 16]));
    let partition = PartitionId { topic: id, index: PartitionIndex(0) };
    let create = |id, name: &str| TopicChange::Create {
        id,
        name: name.into(),
        configs: BTreeMap::new(),
        durability: Durability::PageCache,
        min_insync_replicas: 1,
        partitions: vec![vec![node]],
    };
    let configs = [("no.such.config".into(), "x".into())].into();
    let tip = LogTip { epoch: Some(LeaderEpoch(1)), end: Offset(9) };
    vec![
        Command::FormCluster(FormCluster { cluster, format_version: 1 }),
        Command::RegisterBroker(RegisterBroker {
            cluster,
            node,
            rack: Some("r".into()),
            listeners: vec![Listener { name: "n".into(), host: "h".into(), port: 9 }],
            peer_address: Some("h:8".into()),
            formats: 1..=2,
            dirs: vec![report(a), report(b)],
        }),
        Command::ChangeTopics(vec![
            create(id, "t"),
            create(gone, "u"),
            TopicChange::Grow { id, from: 1, partitions: vec![vec![node]] },
            TopicChange::Configure { id, configs, min_insync_replicas: 1 },
            TopicChange::Delete { id: gone },
        ]),
        Command::AddDir(AddDir { sender, dir: report(c) }),
        Command::SetDirState(SetDirState {
            sender,
            dir: c,
            state: DirState::Offline { reason: "r".into() },
        }),
        Command::SetDirFlags(SetDirFlags {
            sender,
            dir: a,
            held_offline: None,
            draining: Some(true),
        }),
        Command::ForgetDir(ForgetDir { sender, dir: c }),
        Command::RecordReplicaDirs(RecordReplicaDirs { sender, replicas: vec![(partition, a)] }),
        Command::BeginMove(BeginMove { sender, partition, id: MoveId(8), target: b }),
        Command::CommitMove(CommitMove { sender, partition, id: MoveId(8) }),
        Command::BeginMove(BeginMove { sender, partition, id: MoveId(9), target: a }),
        Command::CancelMove(CancelMove { sender, partition, id: MoveId(1) }),
        Command::UpdatePartitions(UpdatePartitions {
            sender,
            updates: vec![
                (
                    partition,
                    LeaderEpoch(0),
                    Update::InSync { seen: 4, lagging: vec![node], caught_up: vec![sender] },
                ),
                (partition, LeaderEpoch(0), Update::Reopened),
                (partition, LeaderEpoch(1), Update::Doubt(1)),
                (partition, LeaderEpoch(2), Update::Wiped(b)),
                (partition, LeaderEpoch(3), Update::Report { tip, waited_enough: true }),
                (partition, LeaderEpoch(3), Update::Found),
            ],
        }),
        Command::ElectLeaders(ElectLeaders {
            partitions: [Election::Preferred, Election::Of(node), Election::Unclean(None)]
                .map(|how| (partition, how))
                .into(),
        }),
        Command::Reassign(Reassign {
            partitions: vec![(partition, Some(vec![2])), (partition, None)],
        }),
        Command::ConfirmDeleted(ConfirmDeleted { sender, topics: vec![id] }),
        Command::AllocateProducerIds(AllocateProducerIds { sender, count: 10 }),
        Command::ChangeTopicsAt(0, vec![create(TopicId([8; 16]), "v")]),
        Command::ChangeTopicsAt(0, vec![TopicChange::Delete { id }]),
        Command::SetFenced(SetFenced { sender, fenced: true }),
        Command::RecoverQuorum(RecoverQuorum { survivor: node }),
        Command::SetThrottle(SetThrottle { node, leader: Some(Some(7)), follower: Some(None) }),
        Command::SetDraining(SetDraining { node, draining: true }),
        Command::UnregisterBroker(UnregisterBroker { node: NodeId(3) }),
        Command::RaiseFormat(RaiseFormat { version: 2 }),
    ]
}

/// The checksum of the body, from an envelope's header.
fn checksum(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(bytes[14..18].try_into().unwrap())
}

#[test]
fn version_1_is_written_and_replayed_as_it_always_was() {
    let commands = one_of_each();
    let image = commands.iter().fold(Image::default(), |image, it| it.apply_to(&image).unwrap().0);
    let snapshot = Snapshot { image: Arc::new(image), ..Snapshot::default() };
    let entry = |(command, index)| Entry {
        id: EntryId { term: 1, leader: 2, index },
        payload: Payload::Command(Arc::new(command)),
    };
    let changes = vec![Change::Append(commands.into_iter().zip(0..).map(entry).collect())];
    let record = Record { position: Position::default(), changes };

    assert_eq!(decode::<Snapshot>(&encode(&snapshot)).unwrap().0, snapshot);
    assert_eq!(
        [checksum(&encode(&record)), checksum(&encode(&snapshot))],
        [3_323_192_500, 1_731_935_545]
    );
}
