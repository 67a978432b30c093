//! Calls other nodes. A host name is resolved at each connect, and with TLS the peer's certificate
//! must name it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use larch_controller::{PEER_MESSAGE_BYTES_MAX, Transport};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Purpose, Stream, read_frame, write_frame};
use crate::config::Address;
use crate::net::reload::Connector;
use crate::net::tune;

/// How many connections to one peer are kept between calls, for each purpose.
pub const CALLS_MAX: usize = 32;

type Connection = Box<dyn Stream>;
type Idle = HashMap<(Purpose, String), Vec<Connection>>;

#[derive(Clone)]
pub struct Dialer {
    tls: Option<Connector>,
    idle: Arc<Mutex<Idle>>,
}

impl Dialer {
    pub(super) fn new(tls: Option<Connector>) -> Dialer {
        Dialer { tls, idle: Arc::default() }
    }

    /// A call is never repeated here, as it may have taken effect. So a connection that the peer
    /// has closed meanwhile is weeded out first: an open one has nothing to read.
    fn reuse(&self, key: &(Purpose, String)) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let kept = idle.get_mut(key)?;
        std::iter::from_fn(|| kept.pop())
            .find_map(|mut it| it.read_u8().now_or_never().is_none().then_some(it))
    }

    pub async fn connect(&self, address: &str, purpose: Purpose) -> io::Result<Connection> {
        let Address { host, port } = address.to_owned().try_into().map_err(io::Error::other)?;
        let stream = TcpStream::connect((host.as_str(), port)).await?;
        tune(&stream)?;
        let mut connection: Connection = match &self.tls {
            None => Box::new(stream),
            Some(tls) => {
                let name = ServerName::try_from(host).map_err(io::Error::other)?;
                Box::new(tls.current().connect(name, stream).await?)
            }
        };
        connection.write_all(&purpose.greeting()).await?;
        Ok(connection)
    }

    /// Sends a frame and reads one, on a connection that is kept for later calls.
    pub async fn call_for(
        &self,
        purpose: Purpose,
        address: &str,
        request: Bytes,
    ) -> io::Result<Bytes> {
        let key = (purpose, address.to_owned());
        let mut connection = match self.reuse(&key) {
            Some(open) => open,
            None => self.connect(address, purpose).await?,
        };
        write_frame(&mut connection, request).await?;
        let reply = read_frame(&mut connection, PEER_MESSAGE_BYTES_MAX).await?;
        let mut idle = self.idle.lock();
        let kept = idle.entry(key).or_default();
        kept.extend((kept.len() < CALLS_MAX).then_some(connection));
        Ok(reply)
    }
}

impl Transport for Dialer {
    fn call(&self, address: &str, request: Bytes) -> BoxFuture<'static, io::Result<Bytes>> {
        let (dialer, address) = (self.clone(), address.to_owned());
        Box::pin(async move { dialer.call_for(Purpose::Calls, &address, request).await })
    }
}

impl std::fmt::Debug for Dialer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dialer").field("tls", &self.tls.is_some()).finish_non_exhaustive()
    }
}
