//! Asking another broker for its report. A connection carries one question and its answer, framed
//! as a follower's messages are.

use std::io;
use std::sync::Arc;

use larch_controller::PEER_MESSAGE_BYTES_MAX;
use larch_protocol::{ClusterId, NodeId};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::{DEADLINE, Report};
use crate::broker::Broker;
use crate::net::Ending;
use crate::net::peers::{Purpose, Stream, read_frame};
use crate::replication::wire;

/// Whom the asker means to reach.
type Question = (ClusterId, NodeId);

/// `None` if the broker is fenced, or does not answer in time.
pub async fn ask(broker: &Broker, other: &larch_controller::Broker) -> Option<Report> {
    let address = other.peer_address.as_ref().filter(|_| !other.fenced)?;
    let dialer = broker.dialer.as_ref()?;
    let exchange = async {
        let mut stream = dialer.connect(address, Purpose::Status).await?;
        let question: Question = (broker.image().cluster_id(), other.id);
        send(&mut stream, &wire::encode(&question)).await?;
        wire::decode(&read_frame(&mut stream, PEER_MESSAGE_BYTES_MAX).await?)
    };
    let answer = timeout(DEADLINE, exchange).await.unwrap_or_else(|late| Err(late.into()));
    answer.inspect_err(|cause| tracing::debug!("no report from broker {}: {cause}", other.id)).ok()
}

/// `broker` is `None` while this node starts.
pub async fn answer(mut stream: impl Stream, broker: Option<&Arc<Broker>>) -> Ending {
    let Some(broker) = broker else {
        return Ending::Disconnected(io::Error::other("this node is still starting"));
    };
    let exchange = async {
        let (cluster, node): Question = wire::read(&mut stream, DEADLINE).await?;
        if (cluster, node) != (broker.image().cluster_id(), broker.node()) {
            let why = format!("it asks for the status of node {node} of cluster {cluster}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let message = wire::encode(&*super::own_report(broker).await);
        timeout(DEADLINE, send(&mut stream, &message)).await?
    };
    Ending::of_peer(exchange.await.err().unwrap_or_else(|| io::Error::other("it has its report")))
}

async fn send(stream: &mut impl Stream, message: &[u8]) -> io::Result<()> {
    stream.write_all(message).await?;
    stream.flush().await
}
