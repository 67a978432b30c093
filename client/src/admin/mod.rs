//! Managing a cluster, with a file for each family of requests.
//!
//! Brokers learn of a change one by one. A call that changes something therefore waits a little
//! for all of them, so that the caller's next request sees the change wherever it goes.

mod acls;
mod configs;
mod damage;
mod dirs;
mod groups;
mod kafka_dirs;
mod leaders;
mod moves;
mod own;
mod quorum;
mod quotas;
mod records;
mod topics;
mod transactions;
mod users;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use larch_protocol::wire::RequestResponsePair;
use larch_protocol::{ErrorCode, NodeId, PartitionIndex};
use tokio::time::{sleep, timeout};

pub use self::configs::{ConfigEntry, ConfigSource};
pub use self::groups::{Group, GroupDescription, GroupMember, GroupProtocol};
pub use self::leaders::Candidates;
pub use self::moves::{Progress, Reassignment};
pub use self::quotas::{Quota, QuotaEntity, QuotaName, Rate};
pub use self::records::TopicDescription;
pub use self::topics::NewTopic;
pub use self::transactions::{PartitionProducer, TransactionDescription, TransactionalId};
pub use self::users::User;
use crate::metadata::Metadata;
use crate::retry::wire_ms;
use crate::{Client, Cluster, Connection, Error, Result};

/// The longest wait for every broker to show a change that the controller has made.
const SETTLE_MAX: Duration = Duration::from_secs(3);
const SETTLE_PAUSE: Duration = Duration::from_millis(20);

/// Manages topics, partitions, groups, transactions, log directories, brokers, users, ACLs and
/// quotas, and describes the cluster. Each call retries until the client's timeout, but an order
/// about a directory, a leader or a node is sent only once.
#[derive(Clone, Debug)]
pub struct Admin {
    client: Client,
}

impl Admin {
    pub(crate) fn new(client: Client) -> Admin {
        Admin { client }
    }

    /// The cluster's id and its live brokers.
    pub async fn cluster(&self) -> Result<Cluster> {
        Ok(self.client.retry(|| self.client.metadata(Some(&[]), false)).await?.cluster)
    }

    async fn controller(&self) -> Result<Connection> {
        let Metadata { from, cluster, .. } = self.client.metadata(Some(&[]), false).await?;
        // Larch may go on naming a dead controller, above all without a quorum. The broker that
        // has just answered is alive, and can say what is wrong.
        let answered = self.client.shared(&from).await?;
        if own::is_larch(&answered) {
            return Ok(answered);
        }
        // Any broker passes a request on, so a cluster that names no controller is still served.
        let id = cluster.controller.or(cluster.brokers.first().map(|broker| broker.id));
        self.client.broker(id.ok_or_else(|| self.client.silence(None))?).await
    }

    async fn leader(&self, topic: &str, partition: PartitionIndex) -> Result<Connection> {
        self.client.broker(self.client.topic_once(topic).await?.leader(partition)?).await
    }

    /// What every live broker lists of the things that it coordinates, by `name`.
    async fn gather<T, F: Future<Output = Result<Vec<T>>>>(
        &self,
        list: impl Fn(NodeId) -> F,
        name: impl Fn(&T) -> String,
    ) -> Result<Vec<T>> {
        let listing = || async {
            let brokers = self.client.metadata(Some(&[]), false).await?.cluster.brokers;
            try_join_all(brokers.iter().map(|broker| list(broker.id))).await
        };
        // Two brokers may list the same while it changes hands.
        let listed = self.client.retry(listing).await?.into_iter().flatten();
        Ok(BTreeMap::from_iter(listed.map(|it| (name(&it), it))).into_values().collect())
    }

    /// A connection for an order that any broker takes: to one that `suits`, if such is live.
    async fn order_taker(&self, suits: impl Fn(NodeId) -> bool) -> Result<Connection> {
        let reaching = || async {
            let brokers = self.client.metadata(Some(&[]), false).await?.cluster.brokers;
            let mut failure = None;
            for broker in brokers.iter().filter(|broker| suits(broker.id)) {
                match self.client.broker(broker.id).await {
                    Ok(connection) => return Ok(connection),
                    Err(error) => failure = Some(error),
                }
            }
            match failure {
                Some(error) => Err(error),
                None => self.controller().await,
            }
        };
        self.client.retry(reaching).await
    }

    /// Sends `request` to the controller until `judge`, given its address and reply, is content.
    async fn ask_controller<R: RequestResponsePair + Sync, T>(
        &self,
        request: &R,
        judge: impl Fn(&str, R::Response) -> Result<T>,
    ) -> Result<T> {
        self.client
            .retry(|| async {
                let connection = self.controller().await?;
                judge(connection.address(), connection.send(request).await?)
            })
            .await
    }

    /// Sends `request` to any broker until `judge`, given its address and reply, is content.
    async fn ask_any<R: RequestResponsePair + Sync, T>(
        &self,
        request: &R,
        judge: impl Fn(&str, R::Response) -> Result<T>,
    ) -> Result<T> {
        let asking = || async {
            let (from, reply) = self.client.ask_any(request).await?;
            judge(&from, reply)
        };
        self.client.retry(asking).await
    }

    /// Gives a `call` on `connection` the client's timeout, and no second try.
    async fn once<T>(
        &self,
        connection: &Connection,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (limit, address) = (self.client.config().timeout, connection.address().to_owned());
        let silent = |_| Err(Error::NoAnswer { address }.timed_out(limit));
        timeout(limit, call).await.unwrap_or_else(silent)
    }

    /// Waits until each broker that answers `shows` the change. The change is made either way,
    /// so a broker that is slow or away is no error.
    async fn settle<F: Future<Output = Result<bool>>>(&self, shows: impl Fn(Connection) -> F) {
        let shows = &shows;
        let all = async {
            let each = self.cluster().await?.brokers.into_iter().map(|broker| async move {
                while !shows(self.client.broker(broker.id).await?).await? {
                    sleep(SETTLE_PAUSE).await;
                }
                Result::<()>::Ok(())
            });
            Result::<_>::Ok(join_all(each).await)
        };
        if timeout(SETTLE_MAX, all).await.is_err() {
            tracing::debug!("not every broker shows the change after {SETTLE_MAX:?}");
        }
    }

    /// How long one call may take, retries included.
    pub fn timeout(&self) -> Duration {
        self.client.config().timeout
    }

    /// The broker gets less time than the client waits, so that its reason for giving up arrives.
    fn timeout_ms(&self) -> i32 {
        let config = self.client.config();
        wire_ms(config.timeout.min(config.request_timeout) / 5 * 4)
    }
}

/// Judges the answer to an order. Only a lack of an answer from the controller may be retried.
fn obeyed(address: &str, subject: &str, code: ErrorCode, message: Option<&str>) -> Result<()> {
    let (address, message) = (address.to_owned(), message.map(str::to_owned));
    match code {
        ErrorCode::NONE => Ok(()),
        ErrorCode::REQUEST_TIMED_OUT | ErrorCode::NOT_CONTROLLER => {
            Err(Error::Broker { address, subject: subject.to_owned(), code, message })
        }
        code => {
            let reason = message.unwrap_or_else(|| code.to_string());
            Err(Error::Refused { address, code, reason })
        }
    }
}

fn nodes(ids: &[i32]) -> Vec<NodeId> {
    ids.iter().copied().filter_map(NodeId::from_wire).collect()
}
