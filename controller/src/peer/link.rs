//! This node's end of every exchange: who it is, whom it accepts, and whom it has heard from.
//!
//! Invariant: a member is called at the address that it last gave itself, so members find each
//! other after a change of address even while there is no quorum to record it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use larch_protocol::NodeId;
use larch_storage::files::Identity;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::Peers;
use super::message::{Call, LeaderRequest, Origin, Reply, Request, Response, decode, encode};
use crate::store::Store;
use crate::store::format::{Member, Members, NO_CLUSTER, node_of};
use crate::{ControllerError, Options};

/// Without peers it only sets the pace of Raft's timers.
const SESSION_ALONE: Duration = Duration::from_secs(5);
/// Below this, Raft's timeouts would round to nothing.
const SESSION_MIN: Duration = Duration::from_millis(100);
const WARNING_PAUSE: Duration = Duration::from_secs(10);
const WARNINGS_MAX: usize = 64;

pub struct Link {
    pub own: Origin,
    pub peers: Option<Peers>,
    pub session_timeout: Duration,
    /// When each member was last heard from, and the address that it gave.
    heard: Mutex<BTreeMap<u64, (Instant, String)>>,
    /// The address of a cluster's member that has called for an earlier holder of this node id.
    missed_by: Mutex<Option<String>>,
    /// The lines that were logged lately.
    warned: Mutex<BTreeMap<String, Instant>>,
    /// The address of a node that has shown a later lineage.
    ousted_by: watch::Sender<Option<String>>,
}

impl Link {
    pub fn new(store: &Store, options: &Options) -> Arc<Link> {
        let (Identity { cluster, node, dir }, peers) = (store.identity, options.peers.clone());
        let entered = Some(cluster).filter(|&cluster| cluster != NO_CLUSTER);
        let own = Origin {
            cluster: entered.or(options.log_dirs.first().map(|(_, found)| found.cluster)),
            node,
            metadata_dir: dir,
            lineage: entered.map(|_| store.log().lineage),
            address: peers.as_ref().map(|peers| peers.advertise.clone()).unwrap_or_default(),
        };
        let session_timeout = peers.as_ref().map_or(SESSION_ALONE, |peers| peers.session_timeout);
        Arc::new(Link {
            own,
            peers,
            session_timeout: session_timeout.max(SESSION_MIN),
            heard: Mutex::default(),
            missed_by: Mutex::default(),
            warned: Mutex::default(),
            ousted_by: watch::Sender::new(None),
        })
    }

    /// The pace of heartbeats, and of the leader's chores.
    pub fn beat(&self) -> Duration {
        self.session_timeout / 10
    }

    /// The voters in the configuration.
    pub fn contacts(&self) -> &[(NodeId, String)] {
        self.peers.as_ref().map_or(&[], |peers| &peers.voters)
    }

    pub fn missed_by(&self) -> Option<String> {
        self.missed_by.lock().clone()
    }

    pub fn listed(&self) -> BTreeSet<NodeId> {
        self.contacts().iter().map(|(node, _)| *node).collect()
    }

    pub fn address_of(&self, id: u64, recorded: &Member) -> String {
        match self.heard.lock().get(&id) {
            _ if id == self.own.id() => self.own.address.clone(),
            Some((_, address)) => address.clone(),
            None => recorded.address.clone(),
        }
    }

    /// Whether a member is this node, or was heard from this recently.
    pub fn heard_within(&self, id: u64, span: Duration) -> bool {
        id == self.own.id() || self.heard.lock().get(&id).is_some_and(|(at, _)| at.elapsed() < span)
    }

    /// Forgets the nodes that are neither members nor talking.
    pub fn forget_strangers(&self, members: &Members) {
        self.heard.lock().retain(|id, (at, _)| {
            members.nodes.contains_key(id) || at.elapsed() < self.session_timeout
        });
    }

    /// Calls whoever is at an address.
    pub async fn call(
        &self,
        address: &str,
        to: Option<u64>,
        request: Request,
        patience: Duration,
    ) -> Result<Response, String> {
        let peers = self.peers.as_ref().ok_or("this node has no cluster listener")?;
        let call = encode(&Call { from: self.own.clone(), to, request })
            .inspect_err(|cause| self.warn(format!("cannot send to {address}: {cause}")))?;
        let answer = timeout(patience, peers.transport.call(address, call)).await;
        let bytes = answer.map_err(|_| "it does not answer")?.map_err(|it| it.to_string())?;
        let response: Option<Response> = decode(&bytes)
            .inspect_err(|cause| self.warn(format!("cannot read what {address} sent: {cause}")))?;
        let response = response.ok_or("it is starting")?;
        self.note(&response.from);
        Ok(response)
    }

    /// Calls a member. Anyone else at its address gives [`Reply::Refused`].
    pub async fn call_member(
        &self,
        id: u64,
        recorded: &Member,
        request: Request,
        patience: Duration,
    ) -> Result<Reply, String> {
        let address = self.address_of(id, recorded);
        let Response { from, reply } = self.call(&address, Some(id), request, patience).await?;
        Ok(match from.id() == id && self.is_fellow(&from) {
            true => reply,
            false => Reply::Refused(format!("another node is at {address}")),
        })
    }

    /// Says why a request must not be served, if it must not.
    pub fn admit(&self, from: &Origin, to: Option<u64>, request: &Request) -> Result<(), String> {
        self.note(from);
        let cause = match (self.own.cluster, from.cluster, request) {
            (Some(own), Some(other), _) if own != other => {
                format!("it belongs to another cluster, {other}, and this is cluster {own}")
            }
            // Not worth a line: it goes on for as long as a wiped voter is being replaced.
            _ if to.is_some_and(|to| to != self.own.id()) => {
                if to.map(node_of) == Some(self.own.node) && from.lineage.is_some() {
                    *self.missed_by.lock() = Some(from.address.clone());
                }
                return Err("the message is for another node or metadata directory".into());
            }
            (.., Request::Hello) => return Ok(()),
            (.., Request::Leader(LeaderRequest::Join)) if from.lineage.is_none() => return Ok(()),
            _ if self.own.lineage.is_none() || self.is_fellow(from) => return Ok(()),
            _ if from.lineage.is_none() => "it has not joined the cluster".into(),
            _ => "the quorum was recovered, and one of the two holds the state from before".into(),
        };
        self.warn(format!("refused node {} at {:.255}: {cause}", from.node, from.address));
        Err(cause)
    }

    /// Whether a node's Raft state and this one's belong together.
    pub fn is_fellow(&self, other: &Origin) -> bool {
        let own = &self.own;
        own.lineage.is_some() && (other.cluster, other.lineage) == (own.cluster, own.lineage)
    }

    fn note(&self, from: &Origin) {
        let own = &self.own;
        if self.is_fellow(from) {
            self.heard.lock().insert(from.id(), (Instant::now(), from.address.clone()));
        } else if own.lineage.is_some() && from.cluster == own.cluster && from.lineage > own.lineage
        {
            self.ousted_by.send_replace(Some(from.address.clone()));
        }
    }

    /// Fails once the quorum is known to have been recovered without this node.
    pub fn require_current(&self) -> Result<(), ControllerError> {
        let address = self.ousted_by.borrow().clone();
        address.map_or(Ok(()), |address| Err(ControllerError::QuorumRecovered { address }))
    }

    /// Resolves when [`require_current`](Self::require_current) fails.
    pub async fn ousted(&self) -> ControllerError {
        let mut changes = self.ousted_by.subscribe();
        loop {
            match self.require_current() {
                Ok(()) => changes.changed().await.ok(),
                Err(error) => return error,
            };
        }
    }

    /// Logs a line, unless it was logged lately.
    pub fn warn(&self, line: String) {
        let mut warned = self.warned.lock();
        warned.retain(|_, at| at.elapsed() < WARNING_PAUSE);
        if warned.len() < WARNINGS_MAX && !warned.contains_key(&line) {
            tracing::warn!("{line}");
            warned.insert(line, Instant::now());
        }
    }
}
