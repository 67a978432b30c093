//! Topic configs: the catalogue, its page in the docs, and changes to a topic.

use std::time::Duration;

use larch_controller::topic_config::*;
use larch_protocol::compression::Codec;

use crate::*;

impl Cluster {
    fn alter(&mut self, change: ConfigChange) -> Result<Arc<Topic>, Rejection> {
        let topics = vec![("t".into(), change)];
        self.apply(AlterConfigs { topics, defaults: TopicDefaults::default() })?.remove(0)
    }

    fn edit(&mut self, name: &str, op: ConfigOp, value: &str) -> Result<Arc<Topic>, Rejection> {
        let edit = ConfigEdit { name: name.into(), op, value: Some(value.into()) };
        self.alter(ConfigChange::Edit(vec![edit]))
    }
}

fn created(
    replicas: u8,
    configs: &[(&str, &str)],
    defaults: &TopicDefaults,
) -> (Cluster, Arc<Topic>) {
    let mut cluster = Cluster::of(replicas);
    let topics = vec![NewTopic { configs: pairs(configs), ..topic("t", 1, replicas.into()) }];
    let results = cluster.apply(CreateTopics { topics, defaults: defaults.clone() });
    (cluster, results.unwrap().remove(0).unwrap())
}

#[test]
fn the_docs_list_the_catalogue() {
    let page = include_str!("../../../docs/topic-configs.md");
    for (heading, has_effect) in
        [("Configs that Larch acts on", true), ("Configs with no effect", false)]
    {
        let row = |key: &Key| {
            let default =
                if key.default.is_empty() { "empty".into() } else { format!("`{}`", key.default) };
            format!("| `{}` | {default} | {} | {} |", key.name, key.accepts(), key.doc)
        };
        let rows: Vec<_> =
            CATALOGUE.iter().filter(|key| key.has_effect == has_effect).map(row).collect();
        let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let listed: Vec<_> = section.lines().filter(|line| line.starts_with("| `")).collect();
        assert!(listed == rows, "the table under {heading:?} should be:\n{}\n", rows.join("\n"));
    }
}

#[test]
fn values_are_checked_and_an_unknown_name_gets_the_nearest() {
    assert!(CATALOGUE.is_sorted_by_key(|key| key.name));
    for key in CATALOGUE {
        assert_eq!(key.check(key.default).as_deref(), Ok(key.default));
        assert_eq!(code(&key.check("nonsense")), ErrorCode::INVALID_CONFIG, "{}", key.name);
    }
    let check = |name, value| Key::named(name).and_then(|key| key.check(value));
    assert_eq!(check("segment.bytes", " +1024 ").unwrap(), "1024");
    assert_eq!(check("cleanup.policy", "compact, delete").unwrap(), "compact,delete");
    assert_eq!(check("preallocate", "TRUE").unwrap(), "true");
    for (name, value, hint) in [
        ("retenton.ms", "1", "the nearest is retention.ms"),
        ("log.roll.ms", "1", "the nearest is segment.ms"),
        ("segment.bytes", "1023", "from 1024"),
        ("retention.ms", "9223372036854775808", "64-bit"),
        ("compression.gzip.level", "0", "from 1 to 9"),
        ("min.cleanable.dirty.ratio", "NaN", "from 0 to 1"),
        ("cleanup.policy", "delete, shred", "delete, compact, or both"),
        ("unclean.leader.election.enable", "True", "lose acknowledged records"),
        ("remote.storage.enable", "true", "no tiered storage"),
    ] {
        let rejection = check(name, value).unwrap_err();
        assert!(
            rejection.code == ErrorCode::INVALID_CONFIG && rejection.message.contains(hint),
            "{rejection}"
        );
    }
}

#[test]
fn a_topic_outranks_the_broker_which_outranks_the_catalogue() {
    let defaults =
        [("retention.ms", "5"), ("segment.bytes", "2048"), ("compression.zstd.level", "9")];
    let defaults = TopicDefaults::new(defaults).unwrap();
    let configs = [("retention.ms", "9223372036854775807"), ("compression.type", "zstd")];
    let (_, topic) = created(1, &configs, &defaults);

    let settings = TopicSettings::resolve(&topic, &defaults);
    assert_eq!(settings.retention, Some(Duration::from_millis(i64::MAX as u64)));
    assert_eq!((settings.segment_bytes, settings.retention_bytes), (2048, None));
    let rules = settings.batch_rules(1000);
    assert_eq!((rules.codec, rules.codec_level), (Some(Codec::Zstd), Some(9)));
    assert_eq!((rules.batch_bytes_max, rules.after_max_ms), (1_048_588, 3_600_000));

    let described = describe(&topic, &defaults);
    let sources = |name| {
        let found = described.iter().find(|it| it.key.name == name).unwrap();
        assert_eq!(
            (&found.value, found.source),
            (&found.synonyms[0].value, found.synonyms[0].source)
        );
        found.synonyms.iter().map(|it| (it.name, it.source as i8)).collect::<Vec<_>>()
    };
    assert_eq!(
        sources("retention.ms"),
        [("retention.ms", 1), ("log.retention.ms", 4), ("log.retention.ms", 5)]
    );
    assert_eq!(sources("segment.bytes"), [("log.segment.bytes", 4), ("log.segment.bytes", 5)]);
    assert_eq!(sources("larch.durability"), [("larch.durability", 5)]);
}

fn minimum(topic: &Topic) -> usize {
    topic.min_in_sync(&topic.partitions[0])
}

#[test]
fn durability_and_the_minimum_outlast_the_defaults_that_they_came_from() {
    let (plain, then) = (TopicDefaults::default(), [("min.insync.replicas", "5")]);
    let then = TopicDefaults::new(then).unwrap().with_durability(Durability::PageCache);
    let (mut cluster, _) = created(3, &[], &then);
    let topic = cluster.edit("retention.ms", ConfigOp::Set, "1").unwrap();
    let settings = TopicSettings::resolve(&topic, &plain);
    assert_eq!((settings.durability, minimum(&topic)), (Durability::PageCache, 3));
    let durability = |defaults| {
        let found = describe(&topic, defaults).into_iter().find(|it| it.read_only).unwrap();
        (found.value, found.source)
    };
    assert_eq!(durability(&then), ("page-cache".into(), Source::StaticBroker));
    assert_eq!(durability(&plain), ("page-cache".into(), Source::Topic));
    assert_eq!(
        [1, 2, 3].map(|replicas| created(replicas, &[], &plain).1.min_insync_replicas),
        [1, 1, 2]
    );
}

#[test]
fn a_new_minimum_raises_the_leader_epoch() {
    let (mut cluster, _) = created(3, &[], &TopicDefaults::default());
    let mut edit = |op, value| {
        let topic = cluster.edit("min.insync.replicas", op, value).unwrap();
        (minimum(&topic), topic.partitions[0].leader_epoch.0)
    };
    assert_eq!(edit(ConfigOp::Set, "2"), (2, 0));
    assert_eq!(edit(ConfigOp::Set, "9"), (3, 1));
    assert_eq!(edit(ConfigOp::Delete, ""), (2, 2));
}

#[test]
fn durability_cannot_change() {
    let configs = [(DURABILITY, "page-cache"), ("segment.ms", "9")];
    let (mut cluster, _) = created(1, &configs, &TopicDefaults::default());
    assert_eq!(code(&cluster.edit(DURABILITY, ConfigOp::Set, "fsync")), ErrorCode::INVALID_CONFIG);
    assert_eq!(code(&cluster.edit(DURABILITY, ConfigOp::Delete, "")), ErrorCode::INVALID_CONFIG);
    cluster.edit(DURABILITY, ConfigOp::Set, "page-cache").unwrap();
    let topic = cluster.alter(ConfigChange::Replace(pairs(&[("retention.ms", "1")]))).unwrap();
    assert_eq!(topic.configs.keys().collect::<Vec<_>>(), [DURABILITY, "retention.ms"]);
}

#[test]
fn lists_are_edited_and_a_bad_edit_changes_nothing() {
    let (mut cluster, _) = created(1, &[], &TopicDefaults::default());
    let list = "leader.replication.throttled.replicas";
    let mut edit = |op, value| cluster.edit(list, op, value).unwrap().configs[list].clone();
    assert_eq!(edit(ConfigOp::Append, "1:1, 0:1"), "1:1,0:1");
    assert_eq!(edit(ConfigOp::Append, "0:1,2:1,2:1"), "1:1,0:1,2:1");
    assert_eq!(edit(ConfigOp::Subtract, "0:1,7:7"), "1:1,2:1");

    let before = cluster.image.clone();
    for (name, op, value) in [
        ("cleanup.policy", ConfigOp::Append, "shred"),
        ("retention.ms", ConfigOp::Append, "1"),
        ("no.such", ConfigOp::Delete, ""),
    ] {
        assert_eq!(code(&cluster.edit(name, op, value)), ErrorCode::INVALID_CONFIG);
    }
    let twice = ConfigChange::Replace(pairs(&[("segment.ms", "1"), ("segment.ms", "2")]));
    assert_eq!(code(&cluster.alter(twice)), ErrorCode::INVALID_REQUEST);
    assert_eq!(code(&ConfigOp::from_wire(4)), ErrorCode::INVALID_REQUEST);
    assert_eq!(cluster.image, before);
}
