//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.

use std::collections::HashSet;
use std::sync::Arc;

use larch_controller::topic_config::{self, CATALOGUE, ConfigType, Described, Source};
use larch_controller::{
    AlterConfigs, ConfigChange, ConfigEdit, ConfigOp, Each, Rejection, TopicRef,
};
use larch_protocol::wire::describe_configs_request::DescribeConfigsResource;
use larch_protocol::wire::describe_configs_response::{
    DescribeConfigsResourceResult as Entry, DescribeConfigsResult, DescribeConfigsSynonym,
};
use larch_protocol::wire::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, StrBytes,
    alter_configs_response, incremental_alter_configs_request, incremental_alter_configs_response,
};
use larch_protocol::{ErrorCode, message, topic_name};

use super::topics::{Plan, owned};
use super::{Client, throttle, verdict};
use crate::broker::Broker;

pub(super) const TOPIC: i8 = 2;
const BROKER: i8 = 4;
/// Tools take a broker's abilities from this. It is the first release with all that Larch serves.
const KAFKA_RELEASE: &str = "3.9";

fn invalid<T>(problem: impl Into<String>) -> Result<T, Rejection> {
    Err(Rejection::new(ErrorCode::INVALID_REQUEST, problem))
}

pub async fn describe(
    client: Arc<Client>,
    request: DescribeConfigsRequest,
    _version: i16,
) -> DescribeConfigsResponse {
    let mut seen = HashSet::new();
    let fresh =
        |it: &&DescribeConfigsResource| seen.insert((it.resource_type, it.resource_name.clone()));
    let results = request.resources.iter().filter(fresh).map(|resource| {
        let outcome = entries(&client.broker, resource);
        let (error_code, error_message) = verdict(&outcome);
        let mut configs = outcome.unwrap_or_default();
        if let Some(keys) = resource.configuration_keys.as_ref().filter(|keys| !keys.is_empty()) {
            configs.retain(|entry| keys.contains(&entry.name));
        }
        for entry in &mut configs {
            entry.synonyms.retain(|_| request.include_synonyms);
            entry.documentation.take_if(|_| !request.include_documentation);
        }
        let (resource_type, resource_name) =
            (resource.resource_type, resource.resource_name.clone());
        message!(DescribeConfigsResult {
            error_code,
            error_message,
            resource_type,
            resource_name,
            configs
        })
    });
    message!(DescribeConfigsResponse { results: results.collect() })
}

fn entries(broker: &Broker, resource: &DescribeConfigsResource) -> Result<Vec<Entry>, Rejection> {
    match (resource.resource_type, resource.resource_name.as_str()) {
        (TOPIC, name) => {
            topic_name::check(name).map_err(|bad| {
                Rejection::new(ErrorCode::INVALID_TOPIC_EXCEPTION, bad.to_string())
            })?;
            let (image, topic) = (broker.image(), TopicRef::Name(name.to_owned()));
            let described = topic_config::describe(topic.find(&image)?, &broker.topic_defaults);
            Ok(described.into_iter().map(topic_entry).collect())
        }
        // The defaults that were set for all brokers at run time, of which there are none.
        (BROKER, "") => Ok(Vec::new()),
        (BROKER, id) => {
            let image = broker.image();
            let Some(named) = image.brokers().find(|it| it.id.to_string() == id) else {
                return invalid(format!("no broker has the id {id:.100}"));
            };
            let mut entries = Vec::from(throttle::rates(named.throttle).map(rate_entry));
            // Only a broker itself knows its file.
            if named.id == broker.node() {
                entries.extend(broker_entries(broker));
            }
            Ok(entries)
        }
        (other, _) => invalid(format!("resources of type {other} have no configs here")),
    }
}

fn synonym(name: &str, value: String, source: Source) -> DescribeConfigsSynonym {
    message!(DescribeConfigsSynonym {
        name: name.into(),
        value: Some(value.into()),
        source: source as i8
    })
}

fn topic_entry(config: Described) -> Entry {
    message!(Entry {
        name: config.key.name.into(),
        value: Some(config.value.into()),
        read_only: config.read_only,
        config_source: config.source as i8,
        synonyms: config
            .synonyms
            .into_iter()
            .map(|it| synonym(it.name, it.value, it.source))
            .collect(),
        config_type: config.key.config_type() as i8,
        documentation: Some(config.key.doc.into()),
    })
}

fn rate_entry((name, rate): (&str, Option<u64>)) -> Entry {
    let set = rate.map(|rate| synonym(name, rate.to_string(), Source::DynamicBroker));
    let unlimited = synonym(name, i64::MAX.to_string(), Source::Default);
    let synonyms: Vec<_> = set.into_iter().chain([unlimited]).collect();
    message!(Entry {
        name: name.into(),
        value: synonyms[0].value.clone(),
        config_source: synonyms[0].source,
        synonyms,
        config_type: ConfigType::Long as i8,
        documentation: None,
    })
}

/// The broker's settings under Kafka's names. A value that equals Larch's default counts as one.
fn broker_entries(broker: &Broker) -> Vec<Entry> {
    use ConfigType::{Boolean, Int, List};
    let facts = |config: &crate::config::Config| {
        let dirs: Vec<_> = config.log_dirs.iter().map(|dir| dir.to_string_lossy()).collect();
        [
            ("auto.create.topics.enable", Boolean, config.topics.auto_create.to_string()),
            ("broker.id", Int, config.node_id.to_string()),
            ("default.replication.factor", Int, broker.default_replication_factor().to_string()),
            ("delete.topic.enable", Boolean, true.to_string()),
            ("inter.broker.protocol.version", ConfigType::String, KAFKA_RELEASE.to_owned()),
            ("log.dirs", List, dirs.join(",")),
            ("max.connections", Int, config.limits.connections.to_string()),
            ("node.id", Int, config.node_id.to_string()),
            ("num.partitions", Int, config.topics.partitions.to_string()),
            ("socket.request.max.bytes", Int, config.limits.request_bytes().to_string()),
        ]
    };
    let own = facts(&broker.config).into_iter().zip(facts(&Default::default()));
    let own = own.map(|((name, kind, value), (.., default))| (name, kind, value != default, value));
    let for_topics = CATALOGUE.iter().filter_map(|key| {
        let set = broker.topic_defaults.get(key.name);
        Some((
            key.broker_name?,
            key.config_type(),
            set.is_some(),
            set.unwrap_or(key.default).to_owned(),
        ))
    });
    let entry = |(name, kind, is_set, value): (&str, ConfigType, bool, String)| {
        let source = if is_set { Source::StaticBroker } else { Source::Default };
        message!(Entry {
            name: name.into(),
            value: Some(value.as_str().into()),
            read_only: true,
            config_source: source as i8,
            synonyms: vec![synonym(name, value, source)],
            config_type: kind as i8,
            documentation: None,
        })
    };
    own.chain(for_topics).map(entry).collect()
}

/// One resource of a request, and the change that it asks for.
type Asked = (i8, StrBytes, Result<ConfigChange, Rejection>);

/// Returns each resource's type, name, error code and message.
async fn alter(
    broker: &Broker,
    asked: Vec<Asked>,
    validate_only: bool,
) -> impl Iterator<Item = ((i8, StrBytes), (i16, Option<StrBytes>))> + use<> {
    let (mut resources, mut topics, mut brokers) = (Vec::new(), Each::new(), HashSet::new());
    for (kind, name, change) in asked {
        let outcome = match kind {
            TOPIC => {
                let change = change.and_then(|change| spare_internal(&name, change));
                topics.push(change.map(|change| (name.to_string(), change)));
                None
            }
            BROKER if !brokers.insert(name.clone()) => {
                Some(invalid(format!("the request names broker {name:.100} twice")))
            }
            BROKER => Some(alter_broker(broker, &name, change, validate_only).await),
            other => Some(invalid(format!("resources of type {other} have no configs here"))),
        };
        resources.push(((kind, name), outcome));
    }
    let (plan, defaults) = (Plan::of(0, validate_only), broker.topic_defaults.clone());
    let propose = |topics| AlterConfigs { topics, defaults };
    let mut of_topics = plan.carry_out(broker, topics, propose).await.into_iter();
    resources.into_iter().map(move |(resource, outcome)| {
        let of_topic = || of_topics.next().expect("one for each topic").map(drop);
        (resource, verdict(&outcome.unwrap_or_else(of_topic)))
    })
}

/// Another cleanup policy or retention for a coordinator's topic would lose commits.
fn spare_internal(topic: &str, change: ConfigChange) -> Result<ConfigChange, Rejection> {
    const HARMLESS: [&str; 5] = [
        "segment.bytes",
        "segment.ms",
        "min.insync.replicas",
        "leader.replication.throttled.replicas",
        "follower.replication.throttled.replicas",
    ];
    match &change {
        _ if !larch_protocol::topic_name::is_internal(topic) => Ok(change),
        ConfigChange::Edit(edits) if edits.iter().all(|it| HARMLESS.contains(&&*it.name)) => {
            Ok(change)
        }
        _ => invalid(format!(
            "the topic is the broker's own; IncrementalAlterConfigs may change only {}",
            HARMLESS.join(", ")
        )),
    }
}

async fn alter_broker(
    broker: &Broker,
    name: &str,
    change: Result<ConfigChange, Rejection>,
    validate_only: bool,
) -> Result<(), Rejection> {
    let proposal = throttle::proposal(name, change?)?;
    broker.controller.dry_run(proposal.clone())?;
    if validate_only { Ok(()) } else { broker.propose(proposal).await }
}

pub async fn replace(
    client: Arc<Client>,
    request: AlterConfigsRequest,
    _version: i16,
) -> AlterConfigsResponse {
    use alter_configs_response::AlterConfigsResourceResponse as Outcome;
    let asked = request.resources.into_iter().map(|resource| {
        let configs = resource.configs.iter().map(|it| (it.name.to_string(), owned(&it.value)));
        (
            resource.resource_type,
            resource.resource_name,
            Ok(ConfigChange::Replace(configs.collect())),
        )
    });
    let outcomes = alter(&client.broker, asked.collect(), request.validate_only).await;
    let responses =
        outcomes.map(|((resource_type, resource_name), (error_code, error_message))| {
            message!(Outcome { resource_type, resource_name, error_code, error_message })
        });
    message!(AlterConfigsResponse { responses: responses.collect() })
}

pub async fn edit(
    client: Arc<Client>,
    request: IncrementalAlterConfigsRequest,
    _version: i16,
) -> IncrementalAlterConfigsResponse {
    use incremental_alter_configs_response::AlterConfigsResourceResponse as Outcome;
    let edit = |it: &incremental_alter_configs_request::AlterableConfig| {
        let op = ConfigOp::from_wire(it.config_operation)?;
        Ok(ConfigEdit { name: it.name.to_string(), op, value: owned(&it.value) })
    };
    let asked = request.resources.into_iter().map(|resource| {
        let edits: Result<_, _> = resource.configs.iter().map(edit).collect();
        (resource.resource_type, resource.resource_name, edits.map(ConfigChange::Edit))
    });
    let outcomes = alter(&client.broker, asked.collect(), request.validate_only).await;
    let responses =
        outcomes.map(|((resource_type, resource_name), (error_code, error_message))| {
            message!(Outcome { resource_type, resource_name, error_code, error_message })
        });
    message!(IncrementalAlterConfigsResponse { responses: responses.collect() })
}
