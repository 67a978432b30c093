//! One open replica, as requests use it.

use std::sync::Arc;
use std::time::Duration;

use larch_controller::Partition;
use larch_controller::topic_config::{Durability, TopicSettings};
use larch_protocol::batch::BatchError;
use larch_protocol::{ErrorCode, LeaderEpoch, Offset, now_ms};
use larch_storage::log::{Log, LogConfig, LogError, SequenceError};
use larch_storage::workers::Lane;
use parking_lot::{Mutex, RwLock};
use tokio::sync::futures::OwnedNotified;

use super::Seat;
use super::route::Route;
use crate::dirs::{DirRun, Offline};

/// Why a request on one partition failed, as its client is told.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: ErrorCode,
    pub message: Option<String>,
    /// The records of a batch that are to blame, if only some are.
    pub records: Vec<u32>,
}

impl Refusal {
    pub fn new(code: ErrorCode, message: impl ToString) -> Refusal {
        Refusal { code, message: Some(message.to_string()), records: Vec::new() }
    }
}

impl From<ErrorCode> for Refusal {
    fn from(code: ErrorCode) -> Refusal {
        Refusal { code, message: None, records: Vec::new() }
    }
}

impl From<BatchError> for Refusal {
    fn from(error: BatchError) -> Refusal {
        Refusal { records: error.records().into(), ..Refusal::new(error.code(), error) }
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
    pub seat: Arc<Seat>,
    settings: RwLock<TopicSettings>,
    pub(super) route: Mutex<Route>,
}

pub(super) fn log_config(settings: &TopicSettings) -> LogConfig {
    let ms = |span: Duration| i64::try_from(span.as_millis()).unwrap_or(i64::MAX);
    LogConfig {
        segment_bytes: settings.segment_bytes.min(i32::MAX as u64) as u32,
        segment_ms: ms(settings.segment_age),
        retention_bytes: settings.retention_bytes.filter(|_| settings.deletes),
        retention_ms: settings.retention.filter(|_| settings.deletes).map(ms),
        uses_reserve: settings.is_internal,
        compaction: settings.compaction,
        sync_appends: settings.durability == Durability::Fsync,
    }
}

impl Replica {
    pub(super) fn new(
        log: Arc<Log>,
        dir: Arc<DirRun>,
        seat: Arc<Seat>,
        settings: TopicSettings,
    ) -> Arc<Replica> {
        Arc::new(Replica { log, dir, seat, settings: settings.into(), route: Route::Direct.into() })
    }

    pub fn settings(&self) -> TopicSettings {
        *self.settings.read()
    }

    pub(super) fn configure(&self, settings: TopicSettings) {
        self.log.configure(log_config(&settings));
        *self.settings.write() = settings;
    }

    /// The epoch in which it leads. A log that has failed still serves reads.
    pub fn epoch(&self) -> Option<LeaderEpoch> {
        self.seat.ask(|machine, _| machine.leading().map(|(epoch, _)| epoch))
    }

    /// Whether it leads `partition` as the metadata has it.
    pub fn leads(&self, partition: &Partition) -> bool {
        self.epoch() == Some(partition.leader_epoch)
    }

    /// Whether too few replicas are in sync for a record to be committed.
    pub fn is_short(&self) -> bool {
        self.seat.ask(|machine, _| machine.leading().is_some_and(|(_, reign)| reign.is_short()))
    }

    pub fn high_watermark(&self) -> Offset {
        self.log.committed()
    }

    /// Whether no earlier leader can have shown a higher watermark.
    pub fn knows_the_watermark(&self) -> bool {
        self.seat.ask(|machine, log| machine.knows_the_watermark(log))
    }

    /// Resolves at the first change after this call, even if it is polled later.
    pub fn changed(&self) -> OwnedNotified {
        self.seat.changed.clone().notified_owned()
    }

    /// Waits until every in-sync follower has trimmed to `start`, so that no later leader serves
    /// what lies before it.
    pub async fn trimmed_everywhere(&self, start: Offset) -> Result<(), Refusal> {
        loop {
            let changed = self.seat.changed.notified();
            match self.seat.ask(|it, _| it.leading().map(|_| it.followers_start_from(start))) {
                Some(true) => return Ok(()),
                Some(false) => changed.await,
                None => return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into()),
            }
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
            LogError::Closed | LogError::Frozen | LogError::Fenced(_) | LogError::Copy(_) => {
                ErrorCode::NOT_LEADER_OR_FOLLOWER
            }
            LogError::Sequence(SequenceError::StaleEpoch { .. }) => {
                ErrorCode::INVALID_PRODUCER_EPOCH
            }
            LogError::Sequence(
                SequenceError::NotInTransaction { .. } | SequenceError::InTransaction { .. },
            ) => ErrorCode::INVALID_TXN_STATE,
            LogError::Sequence(SequenceError::Overtakes { .. }) => ErrorCode::KAFKA_STORAGE_ERROR,
            // On this a client aborts and takes a new epoch. On the next, librdkafka would give up.
            LogError::Sequence(SequenceError::Reused { .. }) => ErrorCode::UNKNOWN_PRODUCER_ID,
            LogError::Sequence(SequenceError::OutOfOrder { .. }) => {
                ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
            }
            LogError::OutOfRange { .. } => ErrorCode::OFFSET_OUT_OF_RANGE,
        };
        Refusal::new(code, error)
    }
}
