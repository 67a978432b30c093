//! What coordinators and partitions' leaders ask each other. A question to this broker itself is
//! answered in place.
//!
//! Invariants: every question may be repeated, or arrive late. These types are a wire format, so
//! within a version none is altered or reordered.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::io;
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use larch_controller::PEER_MESSAGE_BYTES_MAX;
use larch_coordinator::transactions::{Joining, Transactions};
use larch_protocol::batch::Marker;
use larch_protocol::{ClusterId, ErrorCode, NodeId, PartitionId, PartitionIndex, ProducerId};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::markers;
use crate::broker::Broker;
use crate::net::Ending;
use crate::net::peers::{CALLS_MAX, Purpose, Stream, read_frame, write_frame};
use crate::replication::wire;
use crate::shards;

const UNANSWERED: ErrorCode = ErrorCode::COORDINATOR_NOT_AVAILABLE;

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    /// Answered by a `Result<TxnSerial, ErrorCode>`.
    Join(Joining),
    /// Answered by the partitions in which the marker is now committed.
    Mark(Marker, Vec<PartitionId>),
    /// Answered by a `Result` with those that the shard is sure to send a marker to.
    Claim(PartitionIndex, BTreeSet<(ProducerId, PartitionId)>),
}

/// Bounds the calls to each node, and apart for each kind, since a join may wait for a marker.
#[derive(Default)]
pub(super) struct Lines(Mutex<HashMap<Line, Arc<Semaphore>>>);

type Line = (NodeId, Discriminant<Question>);

/// An error says that no answer came, and nothing of what became of the question.
pub(super) async fn ask<T: DeserializeOwned>(
    broker: &Broker,
    node: NodeId,
    question: Question,
) -> Result<T, ErrorCode> {
    let exchange = async {
        let answer = match node == broker.node() {
            true => answer(broker, question).await,
            false => call(broker, node, question).await?,
        };
        wire::decode(&answer)
    };
    let answer = timeout(patience(broker), exchange).await.unwrap_or_else(|late| Err(late.into()));
    answer.map_err(|cause| {
        tracing::debug!("no answer about a transaction from broker {node}: {cause}");
        UNANSWERED
    })
}

async fn call(broker: &Broker, node: NodeId, question: Question) -> io::Result<Bytes> {
    let image = broker.image();
    let address = image.broker(node).and_then(|it| it.peer_address.as_ref());
    let unknown = || io::Error::other("it has no address");
    let (dialer, address) = broker.dialer.as_ref().zip(address).ok_or_else(unknown)?;
    let line = {
        let mut lines = broker.transactions.lines.0.lock();
        let line = lines.entry((node, discriminant(&question)));
        line.or_insert_with(|| Semaphore::new(CALLS_MAX).into()).clone()
    };
    let _place = line.acquire().await;
    dialer
        .call_for(Purpose::Transactions, address, body(&(image.cluster_id(), node, question)))
        .await
}

/// Answers a peer's questions until its connection ends, and says why it did.
pub async fn answer_peer(mut stream: impl Stream, broker: &Broker) -> Ending {
    let Err(cause) = answer_each(&mut stream, broker).await;
    Ending::of_peer(cause)
}

async fn answer_each(stream: &mut impl Stream, broker: &Broker) -> io::Result<Infallible> {
    loop {
        let (cluster, node, question): (ClusterId, NodeId, Question) =
            wire::decode(&read_frame(stream, PEER_MESSAGE_BYTES_MAX).await?)?;
        if (cluster, node) != (broker.image().cluster_id(), broker.node()) {
            let why = format!("it asks about transactions of node {node} of cluster {cluster}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let reply = async { write_frame(stream, answer(broker, question).await).await };
        timeout(patience(broker), reply).await??;
    }
}

async fn answer(broker: &Broker, question: Question) -> Bytes {
    match question {
        Question::Join(joining) => body(&super::join_here(broker, joining).await),
        Question::Mark(marker, partitions) => {
            // One partition that is stuck must not hide what the others have done.
            let write = |id| async move {
                let written = timeout(patience(broker) / 2, markers::write(broker, id, marker));
                matches!(written.await, Ok(Ok(()))).then_some(id)
            };
            let done = join_all(partitions.into_iter().map(write)).await;
            body(&Vec::from_iter(done.into_iter().flatten()))
        }
        Question::Claim(shard, open) => {
            let claims = move |all: &mut Transactions, _| all.claims(&open);
            body(&shards::ask_firmly(broker, shard, claims).await)
        }
    }
}

fn body(message: &impl Serialize) -> Bytes {
    Bytes::from(wire::encode(message)).slice(size_of::<u32>()..)
}

/// By then a peer that is gone has been fenced, and another has its partitions.
fn patience(broker: &Broker) -> std::time::Duration {
    2 * broker.replicas.hub.timing.session_timeout
}
