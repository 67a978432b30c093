//! Asking another broker for the batches of a damaged range, and answering.
//!
//! A connection carries one question at a time, framed as a follower's messages are. The answer is
//! a [`Told`], and after [`Told::Batches`] a frame of them.
//!
//! Invariant: these types are a wire format. Within a version none is altered or reordered.

use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::time::Duration;

use larch_protocol::{ClusterId, NodeId, Offset, PartitionId};
use larch_storage::log::Gift;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::broker::Broker;
use crate::net::Ending;
use crate::net::peers::{Purpose, Stream, read_frame, write_frame};
use crate::replication::wire;

/// Bounds the memory of the answers that are on their way.
static GIFTS: Semaphore = Semaphore::const_new(8);
/// An asker copies a whole segment between two questions.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Question {
    cluster: ClusterId,
    /// Whom the asker means to reach.
    node: NodeId,
    id: PartitionId,
    offsets: Range<Offset>,
}

#[derive(Serialize, Deserialize)]
enum Told {
    Batches,
    Nothing,
    NotYet,
}

/// A connection to one broker.
pub(super) struct Donor {
    node: NodeId,
    stream: Box<dyn Stream>,
}

impl Donor {
    pub async fn connect(broker: &Broker, node: NodeId) -> io::Result<Donor> {
        let known = broker.image().broker(node).filter(|it| !it.fenced).cloned();
        let address = known.and_then(|it| it.peer_address.clone());
        let away = || io::Error::other("it is fenced");
        let (dialer, address) = broker.dialer.as_ref().zip(address).ok_or_else(away)?;
        let connect = dialer.connect(&address, Purpose::Repair);
        let stream = timeout(broker.replicas.hub.timing.session_timeout, connect).await??;
        Ok(Donor { node, stream })
    }

    /// After an error the connection is of no further use.
    pub async fn ask(
        &mut self,
        broker: &Broker,
        id: PartitionId,
        offsets: Range<Offset>,
    ) -> io::Result<Gift> {
        let (cluster, patience) = (broker.image().cluster_id(), patience(broker));
        let question = wire::encode(&Question { cluster, node: self.node, id, offsets });
        let exchange = async {
            self.stream.write_all(&question).await?;
            self.stream.flush().await?;
            Ok(match wire::read(&mut self.stream, patience).await? {
                Told::Batches => {
                    Gift::Batches(read_frame(&mut self.stream, i32::MAX as usize).await?.into())
                }
                Told::Nothing => Gift::Nothing,
                Told::NotYet => Gift::NotYet,
            })
        };
        timeout(patience, exchange).await?
    }
}

/// Answers a peer's questions until its connection ends, and says why it did.
pub async fn give(mut stream: impl Stream, broker: &Broker) -> Ending {
    let Err(cause) = answer(&mut stream, broker).await;
    Ending::of_peer(cause)
}

async fn answer(stream: &mut impl Stream, broker: &Broker) -> io::Result<Infallible> {
    loop {
        let Question { cluster, node, id, offsets } = wire::read(stream, IDLE_LIMIT).await?;
        if (cluster, node) != (broker.image().cluster_id(), broker.node()) {
            let why = format!("it asks for the records of node {node} of cluster {cluster}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let reply = async {
            let _turn = GIFTS.acquire().await;
            let (told, batches) = match own_gift(broker, id, offsets).await {
                Gift::Batches(bytes) => (Told::Batches, Some(bytes)),
                Gift::Nothing => (Told::Nothing, None),
                Gift::NotYet => (Told::NotYet, None),
            };
            stream.write_all(&wire::encode(&told)).await?;
            match batches {
                Some(bytes) => write_frame(stream, bytes.into()).await,
                None => stream.flush().await,
            }
        };
        timeout(patience(broker), reply).await??;
    }
}

/// What this broker has of a range, in any of its directories.
pub(super) async fn own_gift(broker: &Broker, id: PartitionId, offsets: Range<Offset>) -> Gift {
    let (mut lacking, mut unsure) = (false, false);
    for run in broker.dirs.all().iter().filter_map(|dir| dir.run.clone()) {
        let Some(log) = run.dir.log(id) else { continue };
        let (dir, offsets) = (run.clone(), offsets.clone());
        match run.read(move || dir.witness().heard(log.donate(offsets))).await {
            Ok(Ok(Gift::Nothing)) => lacking = true,
            Ok(Ok(gift @ Gift::Batches(_))) => return gift,
            _ => unsure = true,
        }
    }
    if lacking && !unsure { Gift::Nothing } else { Gift::NotYet }
}

/// By then a disk that does not answer has been taken offline.
fn patience(broker: &Broker) -> Duration {
    broker.config.health.io_timeout.0 + broker.replicas.hub.timing.session_timeout
}
