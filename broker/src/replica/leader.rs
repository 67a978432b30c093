//! One open replica, as requests use it.
//!
//! Invariant: the high watermark is what every in-sync replica has, under the topic's durability.
//! With one replica that is its durable end under `fsync`, and its written end under `page-cache`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use larch_controller::Partition;
use larch_controller::topic_config::{Durability, TopicSettings};
use larch_protocol::batch::BatchError;
use larch_protocol::{ErrorCode, LeaderEpoch, Offset, now_ms};
use larch_storage::log::{Log, LogConfig, LogError, SequenceError};
use larch_storage::workers::Lane;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

use super::route::Route;
use crate::dirs::{DirRun, Offline};

/// Why a request on one partition failed, as its client is told.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: ErrorCode,
    pub message: Option<String>,
}

impl Refusal {
    pub fn new(code: ErrorCode, message: impl ToString) -> Refusal {
        Refusal { code, message: Some(message.to_string()) }
    }
}

impl From<ErrorCode> for Refusal {
    fn from(code: ErrorCode) -> Refusal {
        Refusal { code, message: None }
    }
}

impl From<BatchError> for Refusal {
    fn from(error: BatchError) -> Refusal {
        Refusal::new(error.code(), error)
    }
}

impl From<Offline> for Refusal {
    fn from(offline: Offline) -> Refusal {
        Refusal::new(ErrorCode::KAFKA_STORAGE_ERROR, offline)
    }
}

pub struct Replica {
    pub log: Arc<Log>,
    pub dir: Arc<DirRun>,
    settings: RwLock<TopicSettings>,
    /// The epoch that has been begun on the log.
    epoch: RwLock<Option<LeaderEpoch>>,
    /// Told when the high watermark moves or the log stops.
    changed: Arc<Notify>,
    /// Whether it has been said that its log is ahead of the metadata.
    outrun: AtomicBool,
    pub(super) route: Mutex<Route>,
}

pub(super) fn log_config(settings: &TopicSettings) -> LogConfig {
    let ms = |span: Duration| i64::try_from(span.as_millis()).unwrap_or(i64::MAX);
    LogConfig {
        segment_bytes: settings.segment_bytes.min(i32::MAX as u64) as u32,
        segment_ms: ms(settings.segment_age),
        retention_bytes: settings.retention_bytes,
        retention_ms: settings.retention.map(ms),
        sync_appends: settings.durability == Durability::Fsync,
    }
}

fn high_watermark(log: &Log) -> Offset {
    let positions = log.positions();
    if log.config().sync_appends { positions.durable_end } else { positions.end }
}

impl Replica {
    pub(super) fn new(log: Arc<Log>, dir: Arc<DirRun>, settings: TopicSettings) -> Arc<Replica> {
        let changed = Arc::new(Notify::new());
        let (waiters, attention, weak) =
            (changed.clone(), dir.attention.clone(), Arc::downgrade(&log));
        let announced = AtomicU64::new(high_watermark(&log).0);
        log.observe(move || {
            let Some(log) = weak.upgrade() else { return };
            let (watermark, stopped) = (high_watermark(&log).0, log.check_open().is_err());
            if announced.swap(watermark, SeqCst) != watermark || stopped {
                waiters.notify_waiters();
            }
            if stopped {
                attention.notify_one();
            }
        });
        Arc::new(Replica {
            log,
            dir,
            settings: settings.into(),
            epoch: None.into(),
            changed,
            outrun: false.into(),
            route: Route::Direct.into(),
        })
    }

    pub fn settings(&self) -> TopicSettings {
        *self.settings.read()
    }

    pub(super) fn configure(&self, settings: TopicSettings) {
        self.log.configure(log_config(&settings));
        *self.settings.write() = settings;
    }

    pub fn epoch(&self) -> Option<LeaderEpoch> {
        *self.epoch.read()
    }

    /// Whether it serves `partition` as the metadata has it. A log that has failed still serves reads.
    pub fn leads(&self, partition: &Partition) -> bool {
        partition.leader == Some(self.dir.dir.identity().node)
            && self.epoch() == Some(partition.leader_epoch)
            && !matches!(self.log.check_open(), Err(LogError::Closed))
    }

    /// Begins an epoch behind the appends that are queued.
    pub(super) async fn lead(&self, epoch: LeaderEpoch) -> Result<(), Refusal> {
        let log = self.log.clone();
        let begun = self.dir.on(Lane::Write, move || log.begin_epoch(epoch)).await?;
        if matches!(begun, Err(LogError::Fenced(_))) && !self.outrun.swap(true, SeqCst) {
            let replica = self.log.name();
            tracing::error!(
                "{replica} holds a newer leader epoch than the metadata, and cannot lead"
            );
        }
        begun.map_err(|error| self.refusal(error))?;
        *self.epoch.write() = Some(epoch);
        Ok(())
    }

    pub fn high_watermark(&self) -> Offset {
        high_watermark(&self.log)
    }

    /// Resolves at the first change after this call, even if it is polled later.
    pub fn changed(&self) -> OwnedNotified {
        self.changed.clone().notified_owned()
    }

    /// Waits until the high watermark has reached `end`.
    pub async fn committed(&self, end: Offset) -> Result<(), Refusal> {
        loop {
            let (changed, open) = (self.changed.notified(), self.log.check_open());
            if self.high_watermark() >= end {
                return Ok(());
            }
            open.map_err(|error| self.refusal(error))?;
            changed.await;
        }
    }

    /// Gives up the records before `start`, and returns the log's start.
    pub async fn trim(&self, start: Offset) -> Result<Offset, Refusal> {
        let (log, dir) = (self.log.clone(), self.dir.clone());
        let trim = move || dir.witness().heard(log.trim(start, now_ms()));
        self.dir.on(Lane::Admin, trim).await?.map_err(|error| self.refusal(error))
    }

    pub(super) fn refusal(&self, error: LogError) -> Refusal {
        let code = match &error {
            LogError::Storage(_) | LogError::Failed(_) => ErrorCode::KAFKA_STORAGE_ERROR,
            LogError::Closed if self.dir.threads.is_stopped() => ErrorCode::KAFKA_STORAGE_ERROR,
            LogError::Closed | LogError::Frozen | LogError::Fenced(_) => {
                ErrorCode::NOT_LEADER_OR_FOLLOWER
            }
            LogError::Sequence(SequenceError::StaleEpoch { .. }) => {
                ErrorCode::INVALID_PRODUCER_EPOCH
            }
            LogError::Sequence(SequenceError::OutOfOrder { .. }) => {
                ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
            }
            LogError::OutOfRange { .. } => ErrorCode::OFFSET_OUT_OF_RANGE,
        };
        Refusal::new(code, error)
    }
}
