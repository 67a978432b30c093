//! The broker's log directories, and the health manager that alone changes their states.

mod damage;
mod manager;
mod open;
pub mod operator;
mod publish;
mod run;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use larch_controller::{DirReport, DirState};
use larch_protocol::DirId;
use larch_storage::disk::{Disk, Space};
use larch_storage::health::{State, Witness};
use larch_storage::log::{CacheLimits, Log};
use larch_storage::workers::{Reserve, Workers};
use tokio::sync::{mpsc, oneshot, watch};

pub use manager::start;
pub use open::survey;
pub use publish::publish;
pub use run::{DirRun, Offline, Threads};

use crate::broker::Broker;
use crate::config::Config;
use crate::metrics::Metrics;
use manager::{Message, Order};

/// What directories are made from.
pub struct Setup {
    pub disk: Arc<dyn Disk>,
    pub config: Arc<Config>,
    pub metrics: Arc<Metrics>,
    /// How many files the process may have open.
    pub descriptors: u64,
}

impl Setup {
    fn threads(&self, witness: Witness) -> Arc<Threads> {
        let reserve =
            self.config.storage.reserve.map_or(Reserve::Default, |it| Reserve::Bytes(it.0));
        // A sole directory may take the whole budget, which then slows its producers down.
        let share = self.config.log_dirs.len().min(2);
        let queue_bytes_max = self.config.limits.buffer_memory.0 as usize / share;
        Threads::new(Workers::new(self.disk.clone(), witness, reserve, queue_bytes_max))
    }

    /// Segments get half of the descriptors, and connections the rest.
    fn cache_limits(&self, dir_count: usize) -> CacheLimits {
        let descriptors = (self.descriptors as usize / 2 / dir_count).clamp(4, 16_384);
        CacheLimits { descriptors, ..CacheLimits::default() }
    }
}

/// One directory, as the health manager last judged it.
#[derive(Clone, Debug)]
pub struct DirStatus {
    pub path: PathBuf,
    /// `None` if it has never been opened.
    pub id: Option<DirId>,
    pub state: State,
    pub reason: Option<String>,
    /// Whether it refuses writes, draining or not.
    pub full: bool,
    /// Whether it is being opened, or will be as soon as its earlier calls have returned.
    pub opening: bool,
    /// `Some` unless it is offline.
    pub run: Option<Arc<DirRun>>,
}

impl DirStatus {
    pub fn space(&self) -> Option<Space> {
        self.run.as_ref()?.threads.workers.room().space()
    }

    pub fn logs(&self) -> Vec<Arc<Log>> {
        self.run.as_ref().map(|run| run.dir.logs()).unwrap_or_default()
    }

    /// What the controller should know of it.
    pub fn report(&self) -> Option<DirReport> {
        let state = match self.state {
            State::Offline => DirState::Offline { reason: self.reason.clone().unwrap_or_default() },
            _ if self.full => DirState::Full,
            _ => DirState::Online,
        };
        Some(DirReport { id: self.id?, path: self.path.to_string_lossy().into_owned(), state })
    }
}

/// The way to the health manager.
pub struct Dirs {
    statuses: watch::Receiver<Arc<[DirStatus]>>,
    manager: mpsc::UnboundedSender<Message>,
}

impl Dirs {
    /// The configured directories.
    pub fn all(&self) -> Arc<[DirStatus]> {
        self.statuses.borrow().clone()
    }

    /// The configured directories, then those that only the metadata still names.
    pub fn described(&self, broker: &Broker) -> Vec<DirStatus> {
        let (mut all, image) = (self.all().to_vec(), broker.image());
        for dir in image.broker(broker.node()).iter().flat_map(|it| &it.dirs) {
            if let DirState::Offline { reason } = &dir.state
                && all.iter().all(|it| it.id != Some(dir.id))
            {
                let (path, id, reason) =
                    (dir.path.clone().into(), Some(dir.id), Some(reason.clone()));
                let state = State::Offline;
                all.push(DirStatus {
                    path,
                    id,
                    state,
                    reason,
                    full: false,
                    opening: false,
                    run: None,
                });
            }
        }
        all
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<[DirStatus]>> {
        self.statuses.clone()
    }

    /// The directory with this id, unless it is offline.
    pub fn run(&self, id: DirId) -> Option<Arc<DirRun>> {
        self.statuses.borrow().iter().find(|dir| dir.id == Some(id))?.run.clone()
    }

    /// Takes in the paths that are new.
    pub fn reload(&self, paths: Vec<PathBuf>) {
        self.tell(Message::Reload(paths));
    }

    /// Finishes every open directory, before the broker stops.
    pub async fn finish(&self) {
        join_all(self.all().iter().filter_map(|dir| dir.run.as_deref()).map(DirRun::finish)).await;
    }

    /// Returns once the directory's status shows the order.
    async fn order(&self, path: &Path, order: Order) {
        let (done, shown) = oneshot::channel();
        self.tell(Message::Order(path.to_owned(), order, done));
        let _or_stopping = shown.await;
    }

    fn tell(&self, message: Message) {
        let _ends_only_with_the_runtime = self.manager.send(message);
    }
}
