//! Reaching the broker that coordinates a group or a transactional id.
//!
//! Invariant: no request outlasts its broker's time as the coordinator by much, even if that
//! broker hangs.

use std::time::Duration;

use larch_protocol::wire::FindCoordinatorRequest;
use larch_protocol::{ErrorCode, NodeId, message};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::error::{check, left_out};
use crate::metadata::host_and_port;
use crate::{Client, ClientConfig, Connection, Error, Result};

/// How long a request waits between look-ups of the coordinator.
const LOOK_UP_EVERY: Duration = Duration::from_secs(1);

/// What is coordinated. The numbers are FindCoordinator's key types.
#[derive(Clone, Copy, Debug)]
enum Kind {
    Group = 0,
    Transactions = 1,
}

/// A coordinator, over a connection of its own: a join holds back all replies behind it.
#[derive(Debug)]
pub(crate) struct Coordinator {
    /// The group's name, or the transactional id.
    pub key: String,
    kind: Kind,
    client: Client,
    config: ClientConfig,
    reached: Mutex<Option<(NodeId, Connection)>>,
}

impl Coordinator {
    pub fn of_group(client: &Client, group: &str) -> Result<Coordinator> {
        Coordinator::new(client, Kind::Group, group, "a group's name")
    }

    pub fn of_transactions(client: &Client, id: &str) -> Result<Coordinator> {
        Coordinator::new(client, Kind::Transactions, id, "a transactional id")
    }

    fn new(client: &Client, kind: Kind, key: &str, noun: &str) -> Result<Coordinator> {
        if key.is_empty() || key.len() > i16::MAX as usize {
            return Err(Error::Invalid(format!("{noun} must have from 1 to 32767 bytes")));
        }
        let (client, config) = (client.clone(), client.config().clone());
        Ok(Coordinator { key: key.to_owned(), kind, client, config, reached: Mutex::default() })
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

    /// Makes a call. After an error that a new coordinator may cure, the next call looks it up.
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
        if result.as_ref().is_err_and(|error| error.is_retriable() && !is_busy(error)) {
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

    /// The one entry of a reply that could list several.
    pub fn only<'a, T>(&self, from: &Connection, listed: &'a [T]) -> Result<&'a T> {
        listed.first().ok_or_else(|| left_out(from.address(), self.subject()))
    }

    /// The group or the transactional id, as messages name it.
    pub fn subject(&self) -> String {
        match self.kind {
            Kind::Group => format!("group {:?}", self.key),
            Kind::Transactions => format!("transactional id {:?}", self.key),
        }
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
        let (key, key_type) = (self.key.as_str().into(), self.kind as i8);
        let request = message!(FindCoordinatorRequest { key, key_type });
        // Later versions only ask for several keys at once.
        let (from, reply) = self.client.ask_any_up_to(&request, 3).await?;
        check(&from, self.subject(), reply.error_code, reply.error_message.as_deref())?;
        let id = NodeId::from_wire(reply.node_id).ok_or_else(|| left_out(&from, "the broker"))?;
        Ok((id, host_and_port(&reply.host, reply.port)))
    }
}

/// Whether the right broker has answered, and waits for a transaction to end.
fn is_busy(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(ErrorCode::CONCURRENT_TRANSACTIONS | ErrorCode::UNSTABLE_OFFSET_COMMIT)
    )
}
