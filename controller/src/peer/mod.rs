//! How controllers talk to each other. The broker carries the bytes, and this gives them meaning.
//!
//! Invariant: only a greeting or a request to join is served unless its sender is of this node's
//! cluster and lineage, and a message for a member is served by that member alone.

mod link;
pub mod message;

use std::fmt::{self, Debug};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use larch_protocol::NodeId;
use parking_lot::Mutex;

pub use self::link::Link;
use self::message::{Call, Greeting, Reply, Request, Response, decode, encode};
use crate::cluster::Node;

/// The longest request or response. A snapshot of the largest cluster fits.
pub const PEER_MESSAGE_BYTES_MAX: usize = 64 << 20;

/// Carries a request to the [`PeerService`] at an address, and its response back.
pub trait Transport: Debug + Send + Sync + 'static {
    /// Many calls may be under way at once. Dropping the future cancels its call.
    fn call(&self, address: &str, request: Bytes) -> BoxFuture<'static, io::Result<Bytes>>;
}

/// This node's way to the others, and theirs to it.
#[derive(Clone, Debug)]
pub struct Peers {
    /// Where the others reach this node.
    pub advertise: String,
    /// The voters of a new cluster. Once it is formed, they are only whom to ask for it.
    pub voters: Vec<(NodeId, String)>,
    /// How long a broker may be silent before it is fenced. Raft's timeouts follow from it.
    pub session_timeout: Duration,
    /// Sends this node's requests.
    pub transport: Arc<dyn Transport>,
    /// Answers the others' requests.
    pub service: PeerService,
}

/// Answers other controllers. It says that it is starting until a controller has attached itself.
#[derive(Clone, Default)]
pub struct PeerService(Arc<Mutex<Option<Attached>>>);

/// There is no node until the cluster has been formed or joined.
type Attached = (Arc<Link>, Option<Arc<Node>>);

impl PeerService {
    /// Gives the response to a request, or says why it is malformed or too new.
    pub async fn handle(&self, request: Bytes) -> Result<Bytes, String> {
        let Call { from, to, request } = decode(&request)?;
        let Some((link, node)) = self.0.lock().clone() else { return encode(&None::<Response>) };
        let reply = match (link.admit(&from, to, &request), node, request) {
            (Err(cause), ..) => Reply::Refused(cause),
            (Ok(()), Some(node), request) => node.serve(&from, request).await?,
            (Ok(()), None, Request::Hello) => {
                Reply::Hello(Greeting { listed: link.listed(), ..Greeting::default() })
            }
            (Ok(()), None, _) => Reply::Later("it is starting".into()),
        };
        encode(&Some(Response { from: link.own.clone(), reply }))
    }

    pub(crate) fn attach(&self, link: Arc<Link>, node: Option<Arc<Node>>) {
        *self.0.lock() = Some((link, node));
    }

    pub(crate) fn detach(&self) {
        *self.0.lock() = None;
    }
}

impl Debug for PeerService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerService").finish_non_exhaustive()
    }
}
