//! Reading and changing a topic's configs.

use larch_protocol::message;
use larch_protocol::wire::describe_configs_request::DescribeConfigsResource;
use larch_protocol::wire::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use larch_protocol::wire::{
    DescribeConfigsRequest, DescribeConfigsResponse, IncrementalAlterConfigsRequest,
};

use super::Admin;
use super::topics::verdict;
use crate::Result;
use crate::metadata::check_name;

const TOPIC_RESOURCE: i8 = 2;
const SET: i8 = 0;
const DELETE: i8 = 1;

/// One config and the value in force.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigEntry {
    /// Kafka's name for it.
    pub name: String,
    /// Its value, unless it has none or is secret.
    pub value: Option<String>,
    /// Where the value comes from.
    pub source: ConfigSource,
}

/// Where a config's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigSource {
    /// It is set on the topic.
    Topic,
    /// It is set on the broker or the cluster.
    Broker,
    /// Nobody has set it.
    Default,
}

impl Admin {
    /// Every config of a topic, by name.
    pub async fn topic_config(&self, topic: &str) -> Result<Vec<ConfigEntry>> {
        check_name(topic)?;
        self.ask_any(&describe(topic), |from, reply| entries(from, topic, &reply)).await
    }

    /// Sets the configs that have a value, and returns the others to their defaults. Either all
    /// changes are made or none.
    pub async fn alter_topic_config(
        &self,
        topic: &str,
        changes: &[(&str, Option<&str>)],
    ) -> Result<()> {
        check_name(topic)?;
        let change = |&(name, value): &(&str, Option<&str>)| {
            message!(AlterableConfig {
                name: name.into(),
                config_operation: if value.is_some() { SET } else { DELETE },
                value: value.map(Into::into),
            })
        };
        let resource = message!(AlterConfigsResource {
            resource_type: TOPIC_RESOURCE,
            resource_name: topic.into(),
            configs: changes.iter().map(change).collect(),
        });
        let request = message!(IncrementalAlterConfigsRequest { resources: vec![resource] });
        self.ask_controller(&request, |from, reply| {
            verdict(from, topic, reply.responses.first().map(|r| (r.error_code, &r.error_message)))
        })
        .await?;

        let request = &describe(topic);
        self.settle(|broker| async move {
            let now = entries(broker.address(), topic, &broker.send(request).await?)?;
            let own = |name| now.iter().find(|e| e.name == name && e.source == ConfigSource::Topic);
            Ok(changes.iter().all(|&(name, to)| own(name).and_then(|e| e.value.as_deref()) == to))
        })
        .await;
        Ok(())
    }
}

fn describe(topic: &str) -> DescribeConfigsRequest {
    let resource = message!(DescribeConfigsResource {
        resource_type: TOPIC_RESOURCE,
        resource_name: topic.into(),
        configuration_keys: None,
    });
    message!(DescribeConfigsRequest { resources: vec![resource] })
}

fn entries(from: &str, topic: &str, reply: &DescribeConfigsResponse) -> Result<Vec<ConfigEntry>> {
    let result = reply.results.first();
    verdict(from, topic, result.map(|result| (result.error_code, &result.error_message)))?;
    let listed = result.into_iter().flat_map(|result| &result.configs);
    let mut entries: Vec<_> = listed
        .map(|config| ConfigEntry {
            name: config.name.to_string(),
            value: config.value.as_ref().map(ToString::to_string),
            source: match config.config_source {
                1 => ConfigSource::Topic,
                2..=4 => ConfigSource::Broker,
                _ => ConfigSource::Default,
            },
        })
        .collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}
