//! The listeners for clients: from an accepted socket to a caller whose requests are served.
//!
//! Invariant: a connection that has not logged in takes nothing from the budget, and ends within
//! `limits.handshake_timeout`.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use larch_protocol::sasl::Mechanism;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::{Accepted, Acceptor, Ending, Plain, Tls, accept_each, accept_tls, connection, tune};
use crate::broker::Broker;
use crate::config::{self, Address};
use crate::login::{self, Caller, Principal};
use crate::metrics::Counted;

/// A bound listener for clients.
pub struct Listener {
    /// What clients are told.
    pub advertised: Address,
    socket: TcpListener,
    door: Arc<Door>,
}

/// What a listener asks of its clients.
struct Door {
    name: Arc<str>,
    tls: Option<Acceptor>,
    mechanisms: Vec<Mechanism>,
}

impl Listener {
    pub async fn bind(config: &config::Listener, tls: Option<Acceptor>) -> anyhow::Result<Self> {
        let key = format!("`bind` of the listener {:?}", config.name);
        let socket = super::bind(&config.name, &key, &config.bind).await?;
        let bound = Address { port: socket.local_addr()?.port(), ..config.bind.clone() };
        let advertised = config.advertise.clone().unwrap_or(bound);
        let door = Door { name: config.name.as_str().into(), tls, mechanisms: config.mechanisms() };
        Ok(Listener { advertised, socket, door: Arc::new(door) })
    }

    pub fn name(&self) -> &str {
        &self.door.name
    }

    /// Accepts clients for ever. Dropping the future closes their connections.
    pub async fn serve(self, broker: Arc<Broker>) {
        let run = |stream, peer: SocketAddr| {
            let (door, broker) = (self.door.clone(), broker.clone());
            async move {
                // A listener on `[::]` sees an IPv4 client as `::ffff:a.b.c.d`.
                let Err(ending) = door.serve(stream, peer.ip().to_canonical(), &broker).await;
                ending.log(peer);
            }
        };
        accept_each(&self.socket, self.name(), run).await
    }
}

impl Door {
    async fn serve(
        &self,
        stream: TcpStream,
        address: IpAddr,
        broker: &Arc<Broker>,
    ) -> Result<Infallible, Ending> {
        let (limits, metrics) = (&broker.config.limits, &broker.metrics);
        let most = limits.connections_per_address;
        let crowded = || {
            Ending::Refused("its address has limits.connections_per_address open already".into())
        };
        let _place = most
            .map(|most| broker.addresses.enter(address, most).ok_or_else(crowded))
            .transpose()?;
        let open = Counted::new(&metrics.connections);
        if open.others() >= i64::from(limits.connections) {
            return Err(Ending::Refused("the broker has limits.connections open already".into()));
        }
        tune(&stream).map_err(Ending::Disconnected)?;

        // Boxed, or every connection would carry the handshake's state for life.
        let admitted = Box::pin(timeout(limits.handshake_timeout.0, self.admit(stream, broker)));
        let late = "it did not finish TLS and log in within limits.handshake_timeout";
        let (stream, principal) = admitted.await.map_err(|_| Ending::Refused(late.into()))??;
        tracing::debug!(%address, listener = &*self.name, principal = ?principal.as_str(), "admitted");
        let caller = Caller { listener: self.name.clone(), address, principal };
        Err(match stream {
            Accepted::Plain(stream) => {
                let (from, to) = stream.into_split();
                let to = Plain::new(to, broker.budget.clone(), metrics.sendfile_bytes());
                connection::serve(from, to, broker, caller).await
            }
            Accepted::Tls(stream) => {
                let (from, to) = tokio::io::split(*stream);
                let to = Tls::new(to, broker.budget.clone(), metrics.copy_bytes());
                connection::serve(from, to, broker, caller).await
            }
        })
    }

    async fn admit(
        &self,
        mut stream: TcpStream,
        broker: &Broker,
    ) -> Result<(Accepted, Principal), Ending> {
        let Some(acceptor) = &self.tls else {
            let principal = login::identify(&mut stream, None, &self.mechanisms, broker).await?;
            return Ok((Accepted::Plain(stream), principal));
        };
        let mut stream = Box::new(accept_tls(stream, acceptor).await?);
        let shown = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first().cloned());
        let principal = login::identify(&mut stream, shown, &self.mechanisms, broker).await?;
        Ok((Accepted::Tls(stream), principal))
    }
}
