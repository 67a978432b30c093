//! Starting a node and stopping it.
//!
//! Whatever can refuse the start without writing goes first, so a mistake leaves no files behind.

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use larch_controller::{
    BootstrapUser, Controller, FORMAT_VERSION, Options, Proposal, RegisterBroker,
};
use larch_coordinator::groups::Groups;
use larch_coordinator::transactions::Transactions;
use larch_protocol::ErrorCode;
use larch_storage::disk::{Disk, RealDisk};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use crate::broker::{Broker, CONTROLLER_PATIENCE};
use crate::config::{self, Config};
use crate::dirs::{self, Setup};
use crate::metrics::Metrics;
use crate::moves::{self, Moves};
use crate::net::{self, Budget, Certificates, Listener};
use crate::{groups, http, login, replica, replication, shards, supervisor, transactions};

/// Clients wait this long in the backlog for recovery, and after that get retriable errors.
const RECOVERY_GRACE: Duration = Duration::from_secs(2);

/// How long a stop waits for followers to fetch what this broker has taken.
const WIND_DOWN_PATIENCE: Duration = Duration::from_millis(500);

/// Without a quorum there is nobody to hand over to, and the stop goes on.
const RETIRE_PATIENCE: Duration = Duration::from_secs(2);

/// Runs a node until it is told to stop. `file` is read again on SIGHUP.
pub async fn run(config: Config, file: Option<PathBuf>) -> anyhow::Result<()> {
    let mut stop = StopSignals::new()?;
    let hangups = signal(SignalKind::hangup())?;
    let mut background = JoinSet::new();
    let (broker, listeners) = tokio::select! {
        started = start(config, Arc::new(RealDisk), CONTROLLER_PATIENCE, &mut background) => started?,
        () = stop.heard() => return Ok(()),
    };
    background.spawn(reload_on(hangups, file, broker.clone()));

    let mut serving = Box::pin(serve(&broker, listeners));
    let outcome = tokio::select! {
        () = &mut serving => Ok(()),
        () = stop.heard() => Ok(()),
        failure = broker.controller.failed() => Err(failure).context("the metadata directory failed"),
        why = broker.controller.heartbeats(broker.sender) => match why.code {
            // An error would have a supervisor start it again, and it would join anew.
            ErrorCode::BROKER_ID_NOT_REGISTERED => {
                tracing::info!("{why}");
                Ok(())
            }
            _ => Err(why).context("this broker has been replaced"),
        },
    };
    tracing::info!("stopping");
    supervisor::stopping();
    broker.ready.store(false, SeqCst);
    if broker.config.cluster.is_some() {
        // Clients are answered meanwhile, so they hear where to go rather than lose a connection.
        tokio::select! {
            () = hand_over(&broker) => {}
            () = &mut serving => {}
        }
    }
    drop(serving);
    broker.dirs.finish().await;
    background.shutdown().await;
    broker.controller.shutdown().await;
    tracing::info!("stopped");
    outcome
}

async fn hand_over(broker: &Broker) {
    let patience = WIND_DOWN_PATIENCE.min(broker.replicas.hub.timing.session_timeout / 4);
    let _or_followers_are_slow = tokio::time::timeout(patience, broker.replicas.wind_down()).await;
    broker.controller.retire(broker.sender, RETIRE_PATIENCE).await;
}

/// Reads the certificates and the password that a configuration names, as a start would.
pub(crate) fn check_files(config: &Config) -> anyhow::Result<()> {
    Certificates::load(config)?;
    login::first_user(config).map(drop)
}

/// Starts all of a node but its signals, and gives its listeners bound and not yet served.
pub(crate) async fn start(
    config: Config,
    disk: Arc<dyn Disk>,
    controller_patience: Duration,
    background: &mut JoinSet<()>,
) -> anyhow::Result<(Arc<Broker>, Vec<Listener>)> {
    let (config, metrics) = (Arc::new(config), Arc::new(Metrics::default()));
    let descriptors = raise_descriptor_limit()?;
    let setup =
        Setup { disk: disk.clone(), config: config.clone(), metrics: metrics.clone(), descriptors };
    let identities = dirs::survey(&setup).await?;
    let (certificates, first_user) = (Certificates::load(&config)?, login::first_user(&config)?);

    let mut listeners = Vec::new();
    for listener in &config.listeners {
        listeners.push(Listener::bind(listener, certificates.for_clients(&listener.name)).await?);
    }
    let started = Arc::new(OnceLock::new());
    if let Some(http) = &config.http {
        let socket = net::bind("http", "http.bind", &http.bind).await?;
        background.spawn(http::start(socket, http, certificates.for_http(), started.clone())?);
    }

    let mut options = Options::new(disk, &config.metadata_dir, config.node_id);
    let mut dialer = None;
    if let Some(cluster) = &config.cluster {
        let (peers, following) =
            net::peers::open(cluster, &certificates, started.clone(), background).await?;
        (options, dialer) = (options.peers(peers), Some(following));
    }
    let controller = Controller::start(options.log_dirs(identities.found())).await?;
    let dirs = dirs::start(setup, identities, controller.clone()).await?;
    let registration = RegisterBroker {
        cluster: controller.identity().cluster,
        node: config.node_id,
        rack: config.rack.clone(),
        listeners: listeners.iter().map(advertised).collect(),
        peer_address: config.cluster.as_ref().map(|it| it.advertised().to_string()),
        formats: 1..=FORMAT_VERSION,
        dirs: dirs.all().iter().filter_map(dirs::DirStatus::report).collect(),
    };
    let sender = insist(&controller, &config, registration, "register with the controller").await?;
    bootstrap(&controller, &config, first_user).await?;
    let broker = Arc::new(Broker {
        sender,
        topic_defaults: config.topic_defaults(),
        budget: Budget::new(config.limits.buffer_memory.0 as usize),
        replicas: replica::Replicas::new(&config),
        moves: Moves::new(config.limits.move_rate.0),
        groups: groups::Coordinator::default(),
        addresses: Default::default(),
        certificates,
        logins: Default::default(),
        status: Default::default(),
        dialer,
        quotas: Default::default(),
        transactions: Default::default(),
        ready: false.into(),
        config,
        controller,
        controller_patience,
        dirs,
        metrics,
    });
    started.get_or_init(|| broker.clone());
    background.spawn(dirs::publish(broker.clone()));
    background.spawn(replica::follow_metadata(broker.clone()));
    background.spawn(replication::run(broker.clone()));
    background.spawn(moves::run(broker.clone()));
    background.spawn(crate::rebuild::run(broker.clone()));
    background.spawn(shards::run::<Groups>(broker.clone()));
    background.spawn(shards::run::<Transactions>(broker.clone()));
    background.spawn(transactions::sweep(broker.clone()));
    background.spawn(http::status::run(broker.clone()));
    Ok((broker, listeners))
}

/// The quorum may be away for a while, so this is for proposals that do no harm when repeated.
async fn insist<P: Proposal + Clone>(
    controller: &Controller,
    config: &Config,
    proposal: P,
    what: &str,
) -> anyhow::Result<P::Output> {
    loop {
        match controller.propose(proposal.clone(), CONTROLLER_PATIENCE).await {
            Err(rejection) if rejection.code.is_retriable() && config.cluster.is_some() => {
                tracing::warn!("cannot {what} yet: {rejection}");
            }
            outcome => return outcome.with_context(|| format!("cannot {what}")),
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Makes the bootstrap user, unless there is a user already.
async fn bootstrap(
    controller: &Controller,
    config: &Config,
    proposal: Option<BootstrapUser>,
) -> anyhow::Result<()> {
    let needed = |_: &_| !controller.image().security().has_users();
    let Some(user) = config.security.bootstrap_user.as_ref().filter(needed) else { return Ok(()) };
    let proposal = proposal.with_context(|| {
        let file = user.password_file.display();
        format!("there is no user yet, and {file} is missing; write the first one's password in it")
    })?;
    insist(controller, config, proposal, "make the bootstrap user").await?;
    tracing::info!(user = user.name, "the bootstrap user is in place");
    Ok(())
}

async fn serve(broker: &Arc<Broker>, listeners: Vec<Listener>) {
    let recovered = || replica::settled(broker, |_| true);
    let accept = async {
        let _early_or_not = tokio::time::timeout(RECOVERY_GRACE, recovered()).await;
        let each = listeners.into_iter().map(|listener| listener.serve(broker.clone()));
        JoinSet::from_iter(each).join_all().await
    };
    let announce = async {
        recovered().await;
        broker.ready.store(true, SeqCst);
        let (node, cluster) = (broker.node().0, broker.image().cluster_id());
        tracing::info!(node, %cluster, version = env!("CARGO_PKG_VERSION"), "ready");
        supervisor::ready();
    };
    tokio::join!(accept, announce);
}

fn advertised(listener: &Listener) -> larch_controller::Listener {
    let config::Address { host, port } = listener.advertised.clone();
    larch_controller::Listener { name: listener.name().into(), host, port }
}

/// SIGTERM and SIGINT.
pub(crate) struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn new() -> std::io::Result<StopSignals> {
        Ok(StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn heard(&mut self) {
        let [first, second] = &mut self.0;
        tokio::select! {
            _ = first.recv() => {}
            _ = second.recv() => {}
        }
    }
}

async fn reload_on(mut hangups: Signal, file: Option<PathBuf>, broker: Arc<Broker>) {
    let mut latest = broker.config.clone();
    while hangups.recv().await.is_some() {
        let file = file.clone();
        let load = move || config::load(file.as_deref(), std::env::vars_os());
        match tokio::task::spawn_blocking(load).await.unwrap_or_else(|it| Err(it.into())) {
            Ok(loaded) => {
                latest = Arc::new(loaded.config);
                broker.dirs.reload(latest.log_dirs.clone());
            }
            Err(error) => tracing::warn!("keeping the old configuration: {error:#}"),
        }
        // A slip in the configuration must not keep a renewed certificate out.
        let (broker, config) = (broker.clone(), latest.clone());
        let reload = move || broker.certificates.reload(&config);
        let _only_a_stop_cancels_it = tokio::task::spawn_blocking(reload).await;
    }
}

/// The soft limit is low by tradition, for programs that use `select`. Returns the new one.
fn raise_descriptor_limit() -> anyhow::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard))
}
