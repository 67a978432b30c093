//! The HTTP listener's connections.
//!
//! Invariant: each carries one request, and is bounded in number, size and time.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::net::peers::Stream;
use crate::net::{Acceptor, Ending, accept_each, accept_tls};

const CONNECTIONS_MAX: usize = 256;
/// So that one careless host leaves room for probes and scrapes.
const PER_ADDRESS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 16 << 10;
/// For the TLS handshake, and again for the request's head.
const HEAD_LIMIT: Duration = Duration::from_secs(10);
const CONNECTION_LIMIT: Duration = Duration::from_secs(30);

/// How many connections each address has open.
type Open = Arc<Mutex<HashMap<IpAddr, usize>>>;

pub async fn serve(socket: TcpListener, tls: Option<Acceptor>, routes: Router) {
    let open = Open::default();
    let run = |stream, peer: SocketAddr| {
        let (place, tls, routes) = (Place::take(&open, peer.ip()), tls.clone(), routes.clone());
        async move {
            let served = async {
                let _held = place?;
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

struct Place(Open, IpAddr);

impl Place {
    fn take(open: &Open, address: IpAddr) -> Result<Place, Ending> {
        let mut counts = open.lock();
        if counts.values().sum::<usize>() >= CONNECTIONS_MAX
            || counts.get(&address).is_some_and(|&count| count >= PER_ADDRESS_MAX)
        {
            return Err(Ending::Refused("the HTTP listener has too many open".into()));
        }
        *counts.entry(address).or_default() += 1;
        Ok(Place(open.clone(), address))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut counts = self.0.lock();
        counts.entry(self.1).and_modify(|count| *count -= 1);
        counts.retain(|_, count| *count > 0);
    }
}
