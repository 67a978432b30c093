//! Listeners, connections and the two send paths.
//!
//! Invariant: nothing that a client sends or fails to read affects another connection, beyond its
//! share of the budget.

mod addresses;
mod budget;
mod certificate;
mod clients;
mod connection;
mod ending;
mod frames;
mod handshake;
pub mod peers;
mod plain;
mod reload;
mod tls;
mod transport;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

pub use addresses::Addresses;
pub use budget::{Budget, Instalments};
pub use clients::Listener;
pub use connection::send_records;
pub use ending::{Ending, Gate};
pub use frames::{Frame, check_length};
pub use handshake::accept_tls;
pub use reload::{Acceptor, Certificates};
pub use transport::Transport;

use crate::config::Address;
use handshake::Accepted;
use plain::Plain;
use tls::Tls;

const BACKLOG: u32 = 4096;
const KEEPALIVE_IDLE_SECONDS: u32 = 60;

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

/// Runs a task for each connection, for ever. Dropping the future ends them.
pub async fn accept_each<F>(
    socket: &TcpListener,
    name: &str,
    run: impl Fn(TcpStream, SocketAddr) -> F,
) where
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

/// Keepalive frees the place of a client whose machine has vanished.
fn tune(stream: &TcpStream) -> io::Result<()> {
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &KEEPALIVE_IDLE_SECONDS)?;
    stream.set_nodelay(true)
}
