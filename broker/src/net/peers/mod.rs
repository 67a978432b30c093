//! The cluster listener and the calls to other nodes' ones. What they carry is the controller's.
//!
//! A connection starts with [`GREETING`], and then carries one call at a time: a frame out and a
//! frame back, each a four-byte length and that many bytes. So a large snapshot never holds up a
//! heartbeat, and a call that is given up just closes its connection.

mod dial;
mod listen;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use larch_controller::{PEER_MESSAGE_BYTES_MAX, PeerService, Peers};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;

use super::certificate::peer_configs;
use crate::config;

/// Four bytes that no Kafka frame starts with, and the version of this framing.
pub(super) const GREETING: [u8; 6] = *b"LRCP\x00\x01";

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Binds the cluster listener and serves it in `background`. The result is for the controller.
pub async fn open(config: &config::Cluster, background: &mut JoinSet<()>) -> anyhow::Result<Peers> {
    let (server, client) = config.tls.as_ref().map(peer_configs).transpose()?.unzip();
    let socket = super::bind("cluster", "cluster.bind", &config.bind).await?;
    let service = PeerService::default();
    background.spawn(listen::serve(socket, server.map(Into::into), service.clone()));
    Ok(Peers {
        advertise: config.advertised().to_string(),
        voters: config.voters.iter().map(|voter| (voter.node, voter.address.to_string())).collect(),
        session_timeout: config.session_timeout.0,
        transport: Arc::new(dial::Dialer::new(client.map(Into::into))),
        service,
    })
}

async fn write_frame(to: &mut impl Stream, body: Bytes) -> io::Result<()> {
    let length = u32::try_from(body.len()).map_err(io::Error::other)?.to_be_bytes();
    to.write_all_buf(&mut bytes::Buf::chain(&length[..], body)).await?;
    to.flush().await
}

/// Memory is taken as the bytes arrive, not as the length claims.
async fn read_frame(from: &mut impl Stream) -> io::Result<Bytes> {
    let invalid = |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem);
    let length = from.read_u32().await? as usize;
    if length > PEER_MESSAGE_BYTES_MAX {
        return Err(invalid(format!("a peer message of {length} bytes is over the limit")));
    }
    let mut body = Vec::new();
    match from.take(length as u64).read_to_end(&mut body).await? == length {
        true => Ok(body.into()),
        false => Err(invalid("it ended in the middle of a peer message".into())),
    }
}
