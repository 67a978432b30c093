//! Every advertised request is denied without the rights that docs/acls.md names, and served with
//! them.

use std::collections::BTreeSet;

use larch_protocol::acl::{Operation, ResourceType};
use larch_protocol::admin::{Command, LarchAdminRequest};
use larch_protocol::versions::Api;
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, NodeId, Offset, PartitionIndex, message};
use larch_tests::raw::request;
use larch_tests::{Broker, Larch};

use super::attempts::{Cast, Scene, Visitor};
use super::security_requests::describe_acls;
use super::site::*;
use super::support::*;

/// The second column of a request's row in the manual.
fn needs(api: Api) -> Vec<(Operation, ResourceType)> {
    let rows = include_str!("../../../../docs/acls.md").lines();
    let mut rows = rows.filter_map(|line| line.strip_prefix("| ")?.split_once(" |"));
    let row = rows.find(|(requests, _)| requests.split(", ").any(|it| it == api.name()));
    let (_, rest) = row.unwrap_or_else(|| panic!("docs/acls.md has no row for {api:?}"));
    let rights = rest.split('|').next().unwrap().trim().split(", ").filter(|&it| it != "nothing");
    let parse = |right: &str| {
        let (operation, kind) = right.split_once(" on ").unwrap();
        (operation.parse().unwrap(), kind.parse().unwrap())
    };
    rights.map(parse).collect()
}

/// Each request in its lowest and its highest version.
fn requests() -> impl Iterator<Item = (Api, i16)> {
    Api::ALL.iter().flat_map(|&api| {
        let served = || api.versions().filter(move |&version| api.serves(version));
        let ends = BTreeSet::from_iter(served().min().into_iter().chain(served().max()));
        ends.into_iter().map(move |version| (api, version))
    })
}

/// What a request is answered with for lack of a right on this kind of resource.
fn denial(api: Api, version: i16, kind: ResourceType) -> Option<ErrorCode> {
    match (api, version, kind) {
        (Api::ListGroups | Api::ListTransactions, ..) | (Api::DescribeLogDirs, ..3, _) => None,
        (Api::InitProducerId, ..) | (.., ResourceType::Cluster) => Some(CLUSTER_DENIED),
        (.., ResourceType::Group) => Some(GROUP_DENIED),
        (.., ResourceType::TransactionalId) => {
            Some(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED)
        }
        _ => Some(TOPIC_DENIED),
    }
}

#[test]
fn a_user_with_no_rights_reads_nothing_and_changes_nothing_by_any_request() {
    let (larch, mut ann) = start();
    let casts = [
        ("hush-a", Cast::Nobody),
        ("hush-b", Cast::Classic),
        ("hush-c", Cast::Consumer),
        ("hush-d", Cast::Producer),
    ];
    let mut scenes = casts.map(|(name, cast)| Scene::new(&larch, name, cast));
    let secrets = Vec::from_iter(scenes.iter().flat_map(|scene| scene.secrets.clone()));
    scenes.iter_mut().for_each(|scene| scene.secrets = secrets.clone());
    let before = state(&larch, &scenes);

    for (api, version) in requests() {
        let scene = &scenes[Cast::for_request(api) as usize];
        let mut visitor = Visitor::new(&mut ann, scene, version);
        let expected = needs(api).first().map_or(Some(OK), |&(_, on)| denial(api, version, on));
        assert_eq!(visitor.attempt(api), expected, "{api:?} v{version}");
        try_other_ways(&larch, &mut visitor, api);
        assert_eq!(visitor.learned, BTreeSet::new(), "{api:?} v{version}");
    }
    assert_eq!(state(&larch, &scenes), before);
}

/// The forms of a request that name no topic, or a new one, or one by its id.
fn try_other_ways(larch: &Larch, ann: &mut Visitor<'_>, api: Api) {
    let (name, version) = (ann.scene.group.name, ann.version);
    let topic_id = describe(&mut larch.connect(), name).topic_id;
    match api {
        Api::Metadata => {
            let all = message!(MetadataRequest { topics: (version == 0).then(Vec::new) });
            assert_eq!(ann.call(all).topics, []);
            let reply = ann.call(request::metadata(&["new"], true));
            assert_eq!(
                Vec::from_iter(reply.topics.iter().map(|it| it.error_code)),
                [TOPIC_DENIED.0]
            );
            if version >= 12 {
                let by_id =
                    message!(metadata_request::MetadataRequestTopic { topic_id, name: None });
                let reply = ann.call(message!(MetadataRequest { topics: Some(vec![by_id]) }));
                assert_eq!(reply.topics[0].error_code, TOPIC_DENIED.0);
            }
        }
        Api::DescribeTopicPartitions => {
            let reply =
                ann.call(message!(DescribeTopicPartitionsRequest { response_partition_limit: 1 }));
            assert_eq!((reply.topics, reply.next_cursor), (vec![], None));
        }
        Api::CreateTopics => {
            let reply = ann.call(request::create_topic("new", 1, &[]));
            assert_eq!(reply.topics[0].error_code, TOPIC_DENIED.0);
        }
        Api::DeleteTopics if version >= 6 => {
            let topics =
                vec![message!(delete_topics_request::DeleteTopicState { name: None, topic_id })];
            let reply = ann.call(message!(DeleteTopicsRequest { topics }));
            assert_eq!(reply.responses[0].error_code, TOPIC_DENIED.0);
        }
        Api::DescribeConfigs => {
            let reply = ann.call(describe_configs(BROKER, "1"));
            assert_eq!(reply.results[0].error_code, CLUSTER_DENIED.0);
        }
        Api::IncrementalAlterConfigs => {
            let mut request =
                alter_config("1", "leader.replication.throttled.rate", SET, Some("9"));
            request.resources[0].resource_type = BROKER;
            assert_eq!(ann.call(request).responses[0].error_code, CLUSTER_DENIED.0);
        }
        Api::ElectLeaders => {
            let reply = ann.call(message!(ElectLeadersRequest { topic_partitions: None }));
            assert_eq!(reply.replica_election_results, []);
        }
        Api::LarchAdmin => {
            for command in changing_commands(larch, name) {
                assert_eq!(ann.command(&command), CLUSTER_DENIED, "{command:?}");
            }
        }
        _ => {}
    }
}

fn changing_commands(larch: &Larch, topic: &str) -> Vec<Command> {
    let (path, node) = (|| larch.log_dirs()[0].display().to_string(), NodeId(1));
    let (topic, partition) = (|| topic.to_owned(), PartitionIndex(0));
    vec![
        Command::OnlineDir { path: path(), new: true },
        Command::OfflineDir { path: path() },
        Command::DrainDir { path: path() },
        Command::ForgetDir { path: path() },
        Command::ScrubDir { path: path() },
        Command::Discard {
            topic: topic(),
            partition,
            first_offset: Offset(0),
            last_offset: Offset(9),
        },
        Command::MoveReplica { topic: topic(), partition, path: path() },
        Command::CancelMove { topic: topic(), partition },
        Command::Elect { topic: topic(), partition, leader: None, unclean: false },
        Command::AddVoter { node },
        Command::RemoveVoter { node },
        Command::DrainBroker { node },
        Command::UndrainBroker { node },
        Command::RemoveBroker { node },
        Command::Rebalance { dry_run: false },
        Command::Upgrade { version: None },
    ]
}

/// All that a super user can see, and only a request can change.
fn state(larch: &Larch, scenes: &[Scene<'_>]) -> Vec<String> {
    let mut root = larch.connect();
    let topics = root.call(&message!(MetadataRequest { topics: None }), 12).topics;
    let topics = topics.into_iter().map(|it| (it.name, it.topic_id, it.partitions.len()));
    let mut outcome = |it| root.call(&LarchAdminRequest::new(&it), 0).content().unwrap();
    let (dirs, cluster) =
        (outcome(Command::ListDirs).dirs, outcome(Command::DescribeCluster).cluster);
    let nodes = cluster.unwrap().nodes.into_iter().map(|it| (it.voter, it.draining));
    let mut state = vec![
        format!("{:?}", Vec::from_iter(topics)),
        format!("{:?}", Vec::from_iter(dirs.into_iter().map(|it| (it.state, it.replicas.len())))),
        format!("{:?}", Vec::from_iter(nodes)),
        format!("{:?}", root.call(&describe_configs(BROKER, "1"), 4)),
        format!("{:?}", root.call(&describe_acls(), 3)),
        format!("{:?}", root.call(&DescribeClientQuotasRequest::default(), 1)),
        format!(
            "{:?}",
            root.call(&message!(DescribeUserScramCredentialsRequest { users: None }), 0)
        ),
    ];
    for Scene { group, producer, .. } in scenes {
        state.extend([
            format!("{:?}", producer.as_ref().map(|it| it.describe(larch))),
            format!("{:?} {:?}", root.offsets(group.name, 0), root.read_values(group.name, 0)),
            format!("{:?}", root.call(&describe_configs(TOPIC, group.name), 4)),
            format!("{:?}", group.fetch(None, -1)),
            format!("{:?} {:?}", group.describe_classic(6), group.describe_consumer(1)),
        ]);
    }
    state
}

#[test]
fn the_rights_in_the_manual_are_enough_for_each_request_and_no_less_will_do() {
    let (larch, mut ann) = start();
    let (mut secrets, mut learned) = (BTreeSet::new(), BTreeSet::new());
    for (api, version) in requests() {
        let (name, needs) = (format!("hush-{}-{version}", api.key()), needs(api));
        let scene = Scene::new(&larch, &name, Cast::for_request(api));
        if api == Api::CreateTopics {
            delete_topic(&mut larch.connect(), &name, 6);
        }
        let mut visitor = Visitor::new(&mut ann, &scene, version);
        let enough = Vec::from_iter(needs.iter().map(|&(it, on)| allow(it, on, &name)));
        for (index, &(needed, on)) in needs.iter().enumerate() {
            let mut less = enough.clone();
            less.remove(index);
            // The manual names this other way to have it.
            let brings = |&it: &_| api == Api::WriteTxnMarkers && it == Operation::ClusterAction;
            less.extend(all_but(needed).filter(|it| !brings(it)).map(|it| allow(it, on, &name)));
            give(&larch, &less);
            let expected = denial(api, version, on);
            assert_eq!(visitor.attempt(api), expected, "{api:?} v{version} without {needed}");
        }
        give(&larch, &enough);
        assert_eq!(visitor.attempt(api), Some(OK), "{api:?} v{version}");
        learned.append(&mut visitor.learned);
        secrets.extend(scene.secrets.iter().map(|&(kind, _)| kind));
    }
    // So the test of a user with no rights would notice each of them.
    assert_eq!(learned, secrets);
}

/// The operations that neither are `needed` nor bring it with them.
fn all_but(needed: Operation) -> impl Iterator<Item = Operation> {
    use Operation::*;
    Operation::ALL.iter().copied().filter(move |&it| {
        let brings = matches!(
            (it, needed),
            (All, _) | (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        it != needed && !brings
    })
}

#[test]
fn larchs_own_commands_need_describe_to_look_and_alter_to_change() {
    let (larch, mut ann) = start();
    let scene = Scene::new(&larch, "t", Cast::Nobody);
    let mut ann = Visitor::new(&mut ann, &scene, 0);
    give(&larch, &[allow(Operation::Describe, ResourceType::Cluster, "")]);
    for command in [Command::DescribeCluster, Command::Rebalance { dry_run: true }] {
        assert_eq!(ann.command(&command), OK, "{command:?}");
    }
    for command in changing_commands(&larch, "t") {
        assert_eq!(ann.command(&command), CLUSTER_DENIED, "{command:?}");
    }
    give(&larch, &[allow(Operation::Alter, ResourceType::Cluster, "")]);
    let (topic, partition) = ("t".into(), PartitionIndex(0));
    assert_eq!(ann.command(&Command::Elect { topic, partition, leader: None, unclean: false }), OK);
}
