//! One of each command, in an order in which all apply. They pin the format, and seed the fuzzer.

use larch_protocol::acl::{Acl, Operation, Pattern, Permission, ResourceType};
use larch_protocol::sasl::{Credential, Scram};
use larch_protocol::{DirId, LeaderEpoch, Offset, PartitionId, PartitionIndex, TopicId};

use super::security::Change;
use super::topics::TopicChange;
use super::*;
use crate::topic_config::Durability;
use crate::{DirState, EntityName, Listener, LogTip, MoveId, QuotaEntity, QuotaKind};

pub fn one_of_each() -> Vec<Command> {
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
    let credential = |bytes| Credential {
        salt: vec![1],
        iterations: 4096,
        stored_key: vec![2; bytes],
        server_key: vec![3; bytes],
    };
    let acl = Acl {
        resource_type: ResourceType::Group,
        pattern: Pattern::Prefixed,
        name: "g".into(),
        principal: "User:a".into(),
        host: "::1".into(),
        operation: Operation::Read,
        permission: Permission::Allow,
    };
    let entity = QuotaEntity {
        user: Some(EntityName::Named("a".into())),
        client_id: Some(EntityName::Default),
    };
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
                (partition, LeaderEpoch(4), Update::Rebuilt),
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
        Command::BootstrapUser(BootstrapUser {
            name: "a".into(),
            credentials: vec![(Scram::Sha512, credential(64))],
        }),
        Command::ChangeSecurity(ChangeSecurity(vec![
            Change::Credential("b".into(), Scram::Sha256, Some(credential(32))),
            Change::Acl(acl, true),
            Change::Quota(entity, QuotaKind::Fetch, Some(9)),
        ])),
        Command::RebuildReplicas(RebuildReplicas {
            sender,
            orders: vec![RebuildOrder { partition, seen: 9, target: Some((node, a)) }],
        }),
    ]
}
