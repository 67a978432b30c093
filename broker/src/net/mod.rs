//! Listeners, connections and the two send paths.
//!
//! Invariant: nothing that a client sends or fails to read affects another connection, beyond its
//! share of the budget.

mod budget;
mod certificate;
mod connection;
mod frames;
pub mod peers;
mod plain;
mod tls;
mod transport;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use larch_protocol::tls::looks_like_tls;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

pub use budget::Budget;
pub use certificate::{peer_configs, server_config};
pub use connection::send_records;
pub use frames::Frame;
pub use transport::Transport;

use crate::broker::Broker;
use crate::config::{self, Address};
use crate::login::{Caller, Principal};
use plain::Plain;
use tls::Tls;

const BACKLOG: u32 = 4096;
const KEEPALIVE_IDLE_SECONDS: u32 = 60;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// A fatal `decode_error` alert, which tells a plaintext client what kind of port this is.
const TLS_ALERT: [u8; 7] = [0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x32];

tokio::task_local! {
    static IN_CONNECTION: ();
}

/// Makes a panic end the process, unless it is a connection's. A thread or task that others wait
/// for must not die alone, and a restart recovers everything; a connection costs only its client.
pub fn abort_on_shared_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if IN_CONNECTION.try_with(|()| ()).is_err() {
            std::process::abort();
        }
    }));
}

/// Why a connection ended.
#[derive(Debug)]
pub enum Ending {
    /// The client left, or the network failed.
    Disconnected(io::Error),
    /// The client sent something that cannot be answered.
    Refused(String),
    /// A reply could not be finished, so nothing more can follow it.
    CutShort(String),
}

impl Ending {
    /// After a failed read from another node.
    pub fn of_peer(cause: io::Error) -> Ending {
        match cause.kind() {
            io::ErrorKind::InvalidData => Ending::Refused(cause.to_string()),
            _ => Ending::Disconnected(cause),
        }
    }

    fn log(self, peer: SocketAddr) {
        match self {
            Ending::Refused(why) => tracing::warn!(%peer, "closing the connection: {why}"),
            Ending::CutShort(why) => tracing::debug!(%peer, "a reply was cut short: {why}"),
            Ending::Disconnected(cause) => tracing::debug!(%peer, "the client left: {cause}"),
        }
    }
}

/// A bound listener for clients.
pub struct Listener {
    pub name: Arc<str>,
    /// What clients are told.
    pub advertised: Address,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

/// Binds a port. `key` is where the configuration gives it.
pub async fn bind(name: &str, key: &str, address: &Address) -> anyhow::Result<TcpListener> {
    let attempt = async {
        let mut found = tokio::net::lookup_host((address.host.as_str(), address.port)).await?;
        let at = found.next().ok_or_else(|| io::Error::other("the name has no address"))?;
        let socket = if at.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(at)?;
        socket.listen(BACKLOG)
    };
    let socket = attempt.await.map_err(|cause: io::Error| {
        let next = match cause.kind() {
            io::ErrorKind::AddrInUse => "stop the program that holds the port, or change",
            _ => "give an address of this machine in",
        };
        anyhow!("cannot listen on {address}: {cause}; {next} {key}")
    })?;
    tracing::info!(listener = name, address = %socket.local_addr()?, "listening");
    Ok(socket)
}

impl Listener {
    pub async fn bind(config: &config::Listener) -> anyhow::Result<Listener> {
        let tls = config.tls.as_ref().map(server_config).transpose()?.map(TlsAcceptor::from);
        let key = format!("`bind` of the listener {:?}", config.name);
        let socket = bind(&config.name, &key, &config.bind).await?;
        let bound = Address { port: socket.local_addr()?.port(), ..config.bind.clone() };
        let advertised = config.advertise.clone().unwrap_or(bound);
        Ok(Listener { name: config.name.as_str().into(), advertised, socket, tls })
    }

    /// Accepts clients for ever. Dropping the future closes their connections.
    pub async fn serve(self, broker: Arc<Broker>) {
        let run =
            |stream, peer| run(stream, peer, self.name.clone(), self.tls.clone(), broker.clone());
        accept_each(&self.socket, &self.name, run).await
    }
}

/// Runs a task for each connection, for ever. Dropping the future ends them.
async fn accept_each<F>(socket: &TcpListener, name: &str, run: impl Fn(TcpStream, SocketAddr) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = JoinSet::new();
    let mut starved = false;
    loop {
        let accepted = tokio::select! {
            accepted = socket.accept() => accepted,
            Some(_) = connections.join_next() => continue,
        };
        match accepted {
            Ok((stream, peer)) => {
                starved = false;
                connections.spawn(IN_CONNECTION.scope((), run(stream, peer)));
            }
            Err(cause) => {
                if !std::mem::replace(&mut starved, true) {
                    tracing::warn!(listener = name, "cannot accept clients: {cause}");
                }
                // The connection stays in the backlog, so trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

async fn run(
    stream: TcpStream,
    peer: SocketAddr,
    listener: Arc<str>,
    tls: Option<TlsAcceptor>,
    broker: Arc<Broker>,
) {
    let caller = Caller { listener, address: peer.ip(), principal: Principal::anonymous() };
    let open = crate::metrics::Counted::new(&broker.metrics.connections);
    let ending = if open.others() >= i64::from(broker.config.limits.connections) {
        Ending::Refused("the broker has limits.connections open already".into())
    } else if let Err(cause) = tune(&stream) {
        Ending::Disconnected(cause)
    } else if let Some(acceptor) = tls {
        match tokio::time::timeout(HANDSHAKE_LIMIT, accept_tls(stream, &acceptor)).await {
            Ok(Ok(stream)) => {
                let (from, to) = tokio::io::split(stream);
                let to = Tls::new(to, broker.budget.clone(), broker.metrics.copy_bytes());
                connection::serve(from, to, &broker, caller).await
            }
            Ok(Err(ending)) => ending,
            Err(_) => Ending::Refused("its TLS handshake took too long".into()),
        }
    } else {
        let (from, to) = stream.into_split();
        connection::serve(
            from,
            Plain::new(to, broker.budget.clone(), broker.metrics.sendfile_bytes()),
            &broker,
            caller,
        )
        .await
    };
    ending.log(peer);
}

/// Keepalive frees the place of a client whose machine has vanished.
fn tune(stream: &TcpStream) -> io::Result<()> {
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &KEEPALIVE_IDLE_SECONDS)?;
    stream.set_nodelay(true)
}

async fn accept_tls(
    stream: TcpStream,
    acceptor: &TlsAcceptor,
) -> Result<TlsStream<TcpStream>, Ending> {
    let mut first = [0x16, 0x03, 0x01];
    match stream.peek(&mut first).await.map_err(Ending::Disconnected)? {
        0 => return Err(Ending::Disconnected(io::ErrorKind::UnexpectedEof.into())),
        _ if looks_like_tls(&first) => {}
        _ => {
            // Closing with bytes unread would reset the connection and could lose the alert.
            let _best_effort = (stream.try_read(&mut [0; 1024]), stream.try_write(&TLS_ALERT));
            return Err(Ending::Refused("the client speaks plaintext, and this port TLS".into()));
        }
    }
    let roomy =
        |tls: &mut rustls::ServerConnection| tls.set_buffer_limit(Some(2 * tls::CHUNK_BYTES));
    let stream = acceptor.accept_with(stream, roomy).await;
    stream.map_err(|cause| Ending::Refused(format!("TLS handshake: {cause}")))
}
