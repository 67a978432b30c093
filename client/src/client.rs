//! The handle on a cluster: its brokers' addresses, and the connections that look-ups share.
//!
//! Invariant: no one broker can hold up a look-up, and the one that answered the last is asked last,
//! so a hung or cut-off broker cannot hide a new leader. Records never travel on these connections.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use larch_protocol::wire::metadata_request::MetadataRequestTopic;
use larch_protocol::wire::{MetadataRequest, RequestResponsePair};
use larch_protocol::{ErrorCode, NodeId, message};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::config::split_address;
use crate::connection::required_login;
use crate::metadata::{Metadata, Newest, check_name};
use crate::retry::retry;
use crate::{
    Admin, ClientConfig, Connection, Consumer, ConsumerConfig, Error, GroupConfig, GroupConsumer,
    Producer, ProducerConfig, Result, Topic, TransactionConfig, TransactionalProducer,
};

/// How long one broker has a look-up to itself before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(300);

/// A handle on one cluster. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    config: ClientConfig,
    /// The configured addresses, as messages name them.
    label: String,
    addresses: Mutex<HashMap<NodeId, String>>,
    connections: Mutex<HashMap<String, Connection>>,
    newest: Mutex<Newest>,
    /// The address that answered the last look-up.
    answered: Mutex<String>,
}

impl Client {
    /// Makes the first contact with the cluster, retrying for the config's `connect_timeout`.
    pub async fn connect(config: ClientConfig) -> Result<Client> {
        if config.brokers.is_empty() {
            return Err(Error::Invalid("no broker is named; give at least one host:port".into()));
        }
        config.brokers.iter().try_for_each(|address| split_address(address).map(drop))?;
        let (label, limit) = (config.brokers.join(", "), config.connect_timeout);
        let (addresses, connections, newest, answered) = Default::default();
        let inner = Inner { config, label, addresses, connections, newest, answered };
        let client = Client(Arc::new(inner));
        retry(limit, client.label(), || client.first_contact()).await?;
        Ok(client)
    }

    /// A broker that wants a login hangs up on any other request, and does not say why.
    async fn first_contact(&self) -> Result<()> {
        let outcome = self.metadata(Some(&[]), false).await;
        if let (Err(Error::Disconnected { address, .. }), None) = (&outcome, &self.0.config.login)
            && let Some(mechanisms) = required_login(address, &self.0.config).await
        {
            return Err(Error::LoginRequired { address: address.clone(), mechanisms });
        }
        outcome.map(drop)
    }

    /// Starts a producer. With `acks=all` this waits for the cluster to give it an id.
    pub async fn producer(&self, config: ProducerConfig) -> Result<Producer> {
        Producer::start(self.clone(), config).await
    }

    /// Starts a producer of transactions. This fences every earlier producer with the same
    /// transactional id, and ends the transaction that it left.
    pub async fn transactional_producer(
        &self,
        config: TransactionConfig,
    ) -> Result<TransactionalProducer> {
        TransactionalProducer::start(self, config).await
    }

    /// A consumer with no partitions assigned yet.
    pub fn consumer(&self, config: ConsumerConfig) -> Consumer {
        Consumer::new(self.clone(), config)
    }

    /// Starts a member of a group, which begins to join at once. Its topics must exist.
    pub async fn group_consumer(&self, config: GroupConfig) -> Result<GroupConsumer> {
        GroupConsumer::start(self, config).await
    }

    /// The calls that manage topics, groups, log directories and voters, and describe the cluster.
    pub fn admin(&self) -> Admin {
        Admin::new(self.clone())
    }

    /// Looks a topic up afresh. This never creates it.
    pub async fn topic(&self, name: &str) -> Result<Topic> {
        self.retry(|| self.topic_once(name)).await
    }

    /// A shared connection to one broker, for requests that this crate has no call for.
    pub async fn broker(&self, id: NodeId) -> Result<Connection> {
        self.shared(&self.address(id)?).await
    }

    /// A connection to one broker that nobody else uses.
    pub(crate) async fn dedicated(&self, id: NodeId, config: &ClientConfig) -> Result<Connection> {
        Connection::connect(&self.address(id)?, config).await
    }

    pub(crate) fn config(&self) -> &ClientConfig {
        &self.0.config
    }

    pub(crate) fn label(&self) -> &str {
        &self.0.label
    }

    pub(crate) fn address(&self, id: NodeId) -> Result<String> {
        self.0.addresses.lock().get(&id).cloned().ok_or_else(|| Error::Unreachable {
            address: format!("broker {id}"),
            cause: "the cluster does not list it".into(),
        })
    }

    /// The error for a broker, or for the whole cluster, that has said nothing.
    pub(crate) fn silence(&self, id: Option<NodeId>) -> Error {
        let address = id.and_then(|id| self.address(id).ok());
        Error::NoAnswer { address: address.unwrap_or_else(|| self.label().to_owned()) }
    }

    pub(crate) async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Result<T> {
        retry(self.0.config.timeout, self.label(), attempt).await
    }

    pub(crate) async fn topic_once(&self, name: &str) -> Result<Topic> {
        check_name(name)?;
        let metadata = self.metadata(Some(&[name.to_owned()]), false).await?;
        metadata.topic(name).map_err(|error| missing_is_final(error, name))
    }

    /// Asks about the named topics, or about all of them.
    pub(crate) async fn metadata(
        &self,
        topics: Option<&[String]>,
        create: bool,
    ) -> Result<Metadata> {
        let (from, reply) = self.ask_any(&metadata_request(topics, create)).await?;
        let mut metadata = Metadata::from_wire(&from, reply);
        if topics.is_some() {
            let mut newest = self.0.newest.lock();
            metadata.topics.iter_mut().flat_map(|(_, it)| it).for_each(|it| newest.merge(it));
        }
        *self.0.answered.lock() = from;
        let listed = metadata.cluster.brokers.iter().map(|b| (b.id, b.address.clone()));
        self.0.addresses.lock().extend(listed);
        Ok(metadata)
    }

    /// The first answer to a request that is safe to repeat, with the address that gave it.
    pub(crate) async fn ask_any<R: RequestResponsePair + Sync>(
        &self,
        request: &R,
    ) -> Result<(String, R::Response)> {
        self.ask_any_up_to(request, i16::MAX).await
    }

    /// As [`Client::ask_any`], at no version above `newest`.
    pub(crate) async fn ask_any_up_to<R: RequestResponsePair + Sync>(
        &self,
        request: &R,
        newest: i16,
    ) -> Result<(String, R::Response)> {
        let mut candidates = self.candidates().into_iter();
        let mut asked = FuturesUnordered::new();
        let mut failure: Option<Error> = None;
        loop {
            asked.extend(candidates.next().map(|address| async move {
                let reply = self.shared(&address).await?.send_up_to(request, newest);
                Ok::<_, Error>((address, reply.await?))
            }));
            match timeout(HEAD_START, asked.next()).await {
                Ok(Some(Ok(answer))) => return Ok(answer),
                // An error that a retry cannot cure says more than an absent broker does.
                Ok(Some(Err(error))) if failure.as_ref().is_none_or(Error::is_retriable) => {
                    failure = Some(error);
                }
                Ok(None) => return Err(failure.unwrap_or_else(|| self.silence(None))),
                Ok(Some(Err(_))) | Err(_) => {}
            }
        }
    }

    fn candidates(&self) -> Vec<String> {
        let mut all: Vec<_> = self.0.addresses.lock().values().cloned().collect();
        all.extend(self.0.config.brokers.iter().cloned());
        all.sort();
        all.dedup();
        fastrand::shuffle(&mut all);
        let answered = self.0.answered.lock();
        all.sort_by_key(|address| *address == *answered);
        all
    }

    pub(crate) async fn shared(&self, address: &str) -> Result<Connection> {
        let open = self.0.connections.lock().get(address).filter(|c| !c.is_closed()).cloned();
        if let Some(connection) = open {
            return Ok(connection);
        }
        let connection = Connection::connect(address, &self.0.config).await?;
        self.0.connections.lock().insert(address.to_owned(), connection.clone());
        Ok(connection)
    }
}

pub(crate) fn metadata_request(topics: Option<&[String]>, create: bool) -> MetadataRequest {
    let named = |name: &String| message!(MetadataRequestTopic { name: Some(name.as_str().into()) });
    message!(MetadataRequest {
        topics: topics.map(|names| names.iter().map(named).collect()),
        allow_auto_topic_creation: create,
    })
}

/// Kafka counts an unknown topic as retriable. Where nothing is creating it, waiting is futile.
pub(crate) fn missing_is_final(error: Error, topic: &str) -> Error {
    match error {
        Error::Broker { address, code: ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, .. } => {
            Error::NoSuchTopic { address, topic: topic.to_owned() }
        }
        other => other,
    }
}
