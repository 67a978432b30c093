//! The requests that a consumer has under way.
//!
//! Invariant: a broker has at most one, and a reply counts only for the partitions that still wait
//! for that very request.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use larch_protocol::wire::RequestResponsePair;
use tokio::sync::oneshot;

use super::{Consumer, Event, Key};
use crate::{Connection, NodeId, Result};

/// A request under way. Dropping this ends it, and closes its connection.
#[derive(Debug)]
pub(super) struct Pending {
    id: u64,
    _alive: oneshot::Sender<()>,
}

pub(super) struct Answered<R> {
    node: NodeId,
    id: u64,
    keys: Vec<Key>,
    pub reply: Result<(Connection, R)>,
}

impl Consumer {
    /// Gives each idle leader a request: a validation where one is due, or else a fetch.
    pub(super) fn start_requests(&mut self, now: Instant) {
        let mut due = BTreeMap::<NodeId, Vec<Key>>::new();
        for (key, cursor) in &self.cursors {
            let is_free =
                |it: &NodeId| !self.pending.contains_key(it) && !self.is_throttled(*it, now);
            if let Some(leader) = cursor.due(now).filter(is_free) {
                due.entry(leader).or_default().push(key.clone());
            }
        }
        for (node, keys) in due {
            let (valid, doubted): (Vec<_>, _) =
                keys.into_iter().partition(|key| self.cursors[key].lineage.question().is_none());
            if doubted.is_empty() { self.fetch(node, valid) } else { self.validate(node, doubted) }
        }
    }

    /// Whether a broker has asked for a pause, to hold this client to its quota.
    pub(super) fn is_throttled(&self, node: NodeId, now: Instant) -> bool {
        self.connections.get(&node).is_some_and(|connection| connection.is_throttled_at(now))
    }

    /// Ends the requests that no partition waits for. One that a dead machine never answers would
    /// otherwise keep its broker out of use after it has come back.
    pub(super) fn abandon_requests(&mut self) {
        let awaited: HashSet<_> = self.cursors.values().filter_map(|it| it.request).collect();
        self.pending.retain(|_, pending| awaited.contains(&pending.id));
    }

    pub(super) fn ask<R: RequestResponsePair + Send + Sync + 'static>(
        &mut self,
        node: NodeId,
        keys: Vec<Key>,
        request: R,
        event: fn(Answered<R::Response>) -> Event,
    ) {
        self.requests += 1;
        let id = self.requests;
        for key in &keys {
            self.cursors.get_mut(key).expect("the key was just listed").request = Some(id);
        }
        let open = self.connections.remove(&node).filter(|open| !open.is_closed());
        let client = self.client.clone();
        let patience = client.config().request_timeout.saturating_add(self.config.wait_max);
        let (_alive, abandoned) = oneshot::channel();
        self.pending.insert(node, Pending { id, _alive });
        self.jobs.spawn(async move {
            let asking = async {
                let connection = match open {
                    Some(connection) => connection,
                    None => {
                        let config = client.config().clone().request_timeout(patience);
                        client.dedicated(node, &config).await?
                    }
                };
                let reply = connection.send(&request).await?;
                Ok((connection, reply))
            };
            tokio::select! {
                reply = asking => event(Answered { node, id, keys, reply }),
                _ = abandoned => Event::Abandoned,
            }
        });
    }

    /// Returns the partitions that a reply counts for, and the reply with the address that gave it.
    pub(super) fn accept<R>(
        &mut self,
        Answered { node, id, mut keys, reply }: Answered<R>,
    ) -> (Vec<Key>, Result<(Arc<str>, R)>) {
        self.pending.retain(|_, pending| pending.id != id);
        keys.retain(|key| {
            let cursor = self.cursors.get_mut(key);
            cursor.and_then(|it| it.request.take_if(|awaited| *awaited == id)).is_some()
        });
        let reply = reply.map(|(connection, reply)| {
            let from = connection.address().into();
            self.connections.insert(node, connection);
            (from, reply)
        });
        (keys, reply)
    }
}
