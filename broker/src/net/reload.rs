//! The TLS settings of every listener, which SIGHUP replaces.
//!
//! Invariant: a reload touches no open connection, and never changes what kind of proof a listener
//! asks for. Where it fails, that listener's old settings stay whole.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::certificate::{peer_configs, server_config};
use crate::config::{self, Config};

const NEEDS_RESTART: &str = "adding or removing `tls` or `client_ca` needs a restart";

/// A value that all of its clones see replaced.
#[derive(Clone)]
pub struct Reloadable<T>(Arc<Mutex<T>>);

pub type Acceptor = Reloadable<TlsAcceptor>;
pub type Connector = Reloadable<TlsConnector>;

impl<T: Clone> Reloadable<T> {
    fn new(value: impl Into<T>) -> Self {
        Reloadable(Arc::new(Mutex::new(value.into())))
    }

    pub(super) fn current(&self) -> T {
        self.0.lock().clone()
    }

    fn replace(&self, value: impl Into<T>) {
        *self.0.lock() = value.into();
    }
}

/// A listener that takes a [`config::Tls`].
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Clients(String),
    Http,
}

struct Held {
    acceptor: Acceptor,
    mutual: bool,
}

pub struct Certificates {
    servers: BTreeMap<Holder, Held>,
    peers: Option<(Acceptor, Connector)>,
}

impl Certificates {
    /// Reads every certificate, key and authority that the configuration names.
    pub fn load(config: &Config) -> anyhow::Result<Certificates> {
        let mut servers = BTreeMap::new();
        for (holder, files) in holders(config) {
            let acceptor = Acceptor::new(server_config(files)?);
            servers.insert(holder, Held { acceptor, mutual: files.client_ca.is_some() });
        }
        let peers = peer_files(config).map(peer_configs).transpose()?;
        let peers = peers.map(|(server, client)| (Acceptor::new(server), Connector::new(client)));
        Ok(Certificates { servers, peers })
    }

    pub fn for_clients(&self, listener: &str) -> Option<Acceptor> {
        self.servers.get(&Holder::Clients(listener.into())).map(|held| held.acceptor.clone())
    }

    pub fn for_http(&self) -> Option<Acceptor> {
        self.servers.get(&Holder::Http).map(|held| held.acceptor.clone())
    }

    pub fn for_peers(&self) -> Option<(Acceptor, Connector)> {
        self.peers.clone()
    }

    /// Reads the files that `config` names, and logs how that went for each listener. It blocks.
    pub fn reload(&self, config: &Config) {
        let wanted = holders(config);
        let mut all = Vec::from_iter(self.servers.keys().chain(wanted.keys()));
        all.sort();
        all.dedup();
        for holder in all {
            report(holder, self.reload_server(holder, wanted.get(holder).copied()));
        }
        if self.peers.is_some() || peer_files(config).is_some() {
            report("the cluster listener", self.reload_peers(peer_files(config)));
        }
    }

    fn reload_server(&self, holder: &Holder, files: Option<&config::Tls>) -> anyhow::Result<()> {
        let (held, files) = self.servers.get(holder).zip(files).context(NEEDS_RESTART)?;
        ensure!(held.mutual == files.client_ca.is_some(), NEEDS_RESTART);
        held.acceptor.replace(server_config(files)?);
        Ok(())
    }

    fn reload_peers(&self, files: Option<&config::PeerTls>) -> anyhow::Result<()> {
        let ((acceptor, connector), files) =
            self.peers.as_ref().zip(files).context(NEEDS_RESTART)?;
        let (server, client) = peer_configs(files)?;
        acceptor.replace(server);
        connector.replace(client);
        Ok(())
    }
}

fn holders(config: &Config) -> BTreeMap<Holder, &config::Tls> {
    let clients = config.listeners.iter().map(|it| (Holder::Clients(it.name.clone()), &it.tls));
    let http = config.http.iter().map(|it| (Holder::Http, &it.tls));
    clients.chain(http).filter_map(|(holder, files)| Some((holder, files.as_ref()?))).collect()
}

fn peer_files(config: &Config) -> Option<&config::PeerTls> {
    config.cluster.as_ref()?.tls.as_ref()
}

fn report(holder: impl fmt::Display, outcome: anyhow::Result<()>) {
    match outcome {
        Ok(()) => tracing::info!("reloaded the certificates of {holder}"),
        Err(error) => tracing::warn!("keeping the old TLS settings of {holder}: {error:#}"),
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Holder::Clients(name) => write!(f, "the listener {name:?}"),
            Holder::Http => f.write_str("the HTTP listener"),
        }
    }
}
