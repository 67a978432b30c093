//! The cluster listener and the connections to other nodes' ones.
//!
//! A connection starts with a greeting that gives its [`Purpose`]. A controller's then carries one
//! call at a time: a frame out and a frame back, each a four-byte length and that many bytes. So a
//! large snapshot never holds up a heartbeat, and a call that is given up just closes its
//! connection.

mod dial;
mod listen;

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use larch_controller::{PeerService, Peers};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;

pub use dial::{CALLS_MAX, Dialer};

use super::Certificates;
use crate::broker::Broker;
use crate::config;

/// Four bytes that no Kafka frame starts with.
pub(super) const MAGIC: [u8; 4] = *b"LRCP";
const VERSION: u8 = 1;

/// What a connection is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Calls = 0,
    Following = 1,
    Status = 2,
    Repair = 3,
    Transactions = 4,
}

impl Purpose {
    /// The magic, the purpose, and the version of what follows.
    fn greeting(self) -> [u8; 6] {
        let [a, b, c, d] = MAGIC;
        [a, b, c, d, self as u8, VERSION]
    }
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Binds the cluster listener and serves it in `background`: followers once `broker` has started.
/// The result is for the controller, and for this node's own followers.
pub async fn open(
    config: &config::Cluster,
    certificates: &Certificates,
    broker: Arc<OnceLock<Arc<Broker>>>,
    background: &mut JoinSet<()>,
) -> anyhow::Result<(Peers, Dialer)> {
    let (server, client) = certificates.for_peers().unzip();
    let socket = super::bind("cluster", "cluster.bind", &config.bind).await?;
    let (service, dialer) = (PeerService::default(), Dialer::new(client));
    background.spawn(listen::serve(socket, server, service.clone(), broker));
    let peers = Peers {
        advertise: config.advertised().to_string(),
        voters: config.voters.iter().map(|voter| (voter.node, voter.address.to_string())).collect(),
        session_timeout: config.session_timeout.0,
        transport: Arc::new(dialer.clone()),
        service,
    };
    Ok((peers, dialer))
}

pub async fn write_frame(to: &mut impl Stream, body: Bytes) -> io::Result<()> {
    let length = u32::try_from(body.len()).map_err(io::Error::other)?.to_be_bytes();
    to.write_all_buf(&mut bytes::Buf::chain(&length[..], body)).await?;
    to.flush().await
}

/// Memory is taken as the bytes arrive, not as the length claims.
pub async fn read_frame(
    from: &mut (impl AsyncRead + Unpin),
    bytes_max: usize,
) -> io::Result<Bytes> {
    let invalid = |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem);
    let length = from.read_u32().await? as usize;
    if length > bytes_max {
        return Err(invalid(format!("a peer message of {length} bytes is over the limit")));
    }
    let mut body = Vec::with_capacity(length.min(4096));
    match from.take(length as u64).read_to_end(&mut body).await? == length {
        true => Ok(body.into()),
        false => Err(invalid("it ended in the middle of a peer message".into())),
    }
}
