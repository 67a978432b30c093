//! Reaching the broker that coordinates a group.
//!
//! Invariant: no request outlasts its broker's time as the coordinator by much, even if that
//! broker hangs.

use std::time::Duration;

use larch_protocol::wire::FindCoordinatorRequest;
use larch_protocol::{NodeId, message};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::error::{check, left_out};
use crate::metadata::host_and_port;
use crate::{Client, ClientConfig, Connection, Error, Result};

/// How long a request waits between look-ups of the coordinator.
const LOOK_UP_EVERY: Duration = Duration::from_secs(1);

/// A group's coordinator, over a connection of its own: a join holds back all replies behind it.
#[derive(Debug)]
pub(crate) struct Coordinator {
    pub group: String,
    client: Client,
    config: ClientConfig,
    reached: Mutex<Option<(NodeId, Connection)>>,
}

impl Coordinator {
    pub fn new(client: &Client, group: &str) -> Result<Coordinator> {
        if group.is_empty() || group.len() > i16::MAX as usize {
            return Err(Error::Invalid("a group's name must have from 1 to 32767 bytes".into()));
        }
        let (client, config) = (client.clone(), client.config().clone());
        Ok(Coordinator { group: group.to_owned(), client, config, reached: Mutex::default() })
    }

    /// Allows each request this much more time.
    pub fn allowing(mut self, more: Duration) -> Coordinator {
        self.config.request_timeout = self.config.request_timeout.saturating_add(more);
        self
    }

    /// As [`Coordinator::once`], retrying until the client's timeout.
    pub async fn ask<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn(Connection) -> F,
    ) -> Result<T> {
        self.client.retry(|| self.once(&call)).await
    }

    /// Makes a call. After an error that may pass, the next call looks the coordinator up again.
    pub async fn once<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl FnOnce(Connection) -> F,
    ) -> Result<T> {
        let known = self.reached.lock().clone().filter(|(_, open)| !open.is_closed());
        let (id, address) = match &known {
            Some((id, open)) => (*id, open.address().to_owned()),
            None => self.find().await?,
        };
        let calling = async {
            let connection = match known {
                Some((_, open)) => open,
                None => Connection::connect(&address, &self.config).await?,
            };
            *self.reached.lock() = Some((id, connection.clone()));
            call(connection).await
        };
        let result = tokio::select! {
            biased;
            result = calling => result,
            error = self.replaced(id, &address) => Err(error),
        };
        if result.as_ref().is_err_and(Error::is_retriable) {
            *self.reached.lock() = None;
        }
        result
    }

    /// The broker that was last asked.
    pub fn id(&self) -> Option<NodeId> {
        self.reached.lock().as_ref().map(|(id, _)| *id)
    }

    /// Turns a code in the coordinator's reply into a result.
    pub fn check(&self, from: &Connection, code: i16) -> Result<()> {
        check(from.address(), self.subject(), code, None)
    }

    /// The group, as messages name it.
    pub fn subject(&self) -> String {
        format!("group {:?}", self.group)
    }

    /// Ends once the cluster no longer names `old` as the coordinator.
    async fn replaced(&self, old: NodeId, address: &str) -> Error {
        loop {
            sleep(LOOK_UP_EVERY).await;
            match self.find().await {
                Ok((id, _)) if id == old => {}
                Ok(_) => return Error::NoAnswer { address: address.to_owned() },
                Err(error) => return error,
            }
        }
    }

    async fn find(&self) -> Result<(NodeId, String)> {
        let request = message!(FindCoordinatorRequest { key: self.group.as_str().into() });
        // Later versions only ask for several groups at once.
        let (from, reply) = self.client.ask_any_up_to(&request, 3).await?;
        check(&from, self.subject(), reply.error_code, reply.error_message.as_deref())?;
        let id = NodeId::from_wire(reply.node_id).ok_or_else(|| left_out(&from, "the broker"))?;
        Ok((id, host_and_port(&reply.host, reply.port)))
    }
}
