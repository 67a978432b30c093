//! The HTTP listener's connections.
//!
//! Invariant: each carries one request, and is bounded in number, size and time.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::net::peers::Stream;
use crate::net::{Acceptor, Addresses, Ending, accept_each, accept_tls};

const CONNECTIONS_MAX: u32 = 256;
/// So that one careless host leaves room for probes and scrapes.
const PER_ADDRESS_MAX: u32 = 64;
const HEAD_BYTES_MAX: usize = 16 << 10;
/// For the TLS handshake, and again for the request's head.
const HEAD_LIMIT: Duration = Duration::from_secs(10);
const CONNECTION_LIMIT: Duration = Duration::from_secs(30);

pub async fn serve(socket: TcpListener, tls: Option<Acceptor>, routes: Router) {
    let open = Addresses::default();
    let run = |stream, peer: SocketAddr| {
        let place =
            open.enter(peer.ip(), PER_ADDRESS_MAX).filter(|_| open.total() <= CONNECTIONS_MAX);
        let (tls, routes) = (tls.clone(), routes.clone());
        async move {
            let served = async {
                let crowded = || Ending::Refused("the HTTP listener has too many open".into());
                let _held = place.ok_or_else(crowded)?;
                let served = connection(stream, tls, routes.layer(Extension(peer)));
                timeout(CONNECTION_LIMIT, served).await.unwrap_or_else(|late| Err(left(late)))
            };
            if let Err(ending) = served.await {
                ending.log(peer);
            }
        }
    };
    accept_each(&socket, "http", run).await
}

async fn connection(
    stream: TcpStream,
    tls: Option<Acceptor>,
    routes: Router,
) -> Result<(), Ending> {
    let stream: Box<dyn Stream> = match tls {
        None => Box::new(stream),
        Some(tls) => Box::new(timeout(HEAD_LIMIT, accept_tls(stream, &tls)).await.map_err(left)??),
    };
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(HEAD_BYTES_MAX);
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_LIMIT);
    http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
        .await
        .map_err(left)
}

/// Browsers open connections that they never use, so none of this is worth a warning.
fn left(cause: impl std::error::Error + Send + Sync + 'static) -> Ending {
    Ending::Disconnected(io::Error::other(cause))
}
