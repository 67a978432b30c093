//! Lookups in a log, and what their failures mean.
//!
//! A lookup belongs to a send, so it is judged as that transport would be: `tells_sides_apart` is
//! the transport's word on itself.

use larch_protocol::{ErrorCode, Offset};
use larch_storage::health::SendFailure;
use larch_storage::log::{Log, Patience, ReadError, ReadLimits, Slice};

use super::Replica;

impl Replica {
    /// Finds the batches from an offset on, in memory if that is enough.
    pub async fn read(
        &self,
        offset: Offset,
        limits: ReadLimits,
        tells_sides_apart: bool,
    ) -> Result<Slice, ErrorCode> {
        self.read_by(Log::read, offset, limits, tells_sides_apart).await
    }

    /// As [`Replica::read`], passing over the empty batches that compaction leaves.
    pub async fn read_records(
        &self,
        offset: Offset,
        limits: ReadLimits,
        tells_sides_apart: bool,
    ) -> Result<Slice, ErrorCode> {
        self.read_by(Log::read_records, offset, limits, tells_sides_apart).await
    }

    async fn read_by(
        &self,
        read: fn(&Log, Offset, ReadLimits, Patience) -> Result<Slice, ReadError>,
        offset: Offset,
        limits: ReadLimits,
        tells_sides_apart: bool,
    ) -> Result<Slice, ErrorCode> {
        match read(&self.log, offset, limits, Patience::Never) {
            // Looking into a span costs a read, and nothing that it could find would fit.
            Err(ReadError::WouldWait) if limits.bytes_max == 0 && !limits.at_least_one => {
                Ok(Slice { region: None, more: true })
            }
            Err(ReadError::WouldWait) => {
                self.look_up(tells_sides_apart, move |log| {
                    read(log, offset, limits, Patience::Wait)
                })
                .await
            }
            other => other.map_err(|error| self.judge(tells_sides_apart, error)),
        }
    }

    /// Runs a lookup on one of the directory's reader threads.
    pub async fn look_up<T: Send + 'static>(
        &self,
        tells_sides_apart: bool,
        lookup: impl FnOnce(&Log) -> Result<T, ReadError> + Send + 'static,
    ) -> Result<T, ErrorCode> {
        let log = self.log.clone();
        let found = self.dir.read(move || lookup(&log)).await;
        found
            .map_err(|_| ErrorCode::KAFKA_STORAGE_ERROR)?
            .map_err(|it| self.judge(tells_sides_apart, it))
    }

    /// Tells the health manager what it should hear of a failed lookup, and gives the client's code.
    fn judge(&self, tells_sides_apart: bool, error: ReadError) -> ErrorCode {
        let witness = self.dir.witness();
        match error {
            ReadError::OutOfRange { .. } => return ErrorCode::OFFSET_OUT_OF_RANGE,
            ReadError::Damaged(_) => return ErrorCode::CORRUPT_MESSAGE,
            ReadError::Changed | ReadError::WouldWait if !self.dir.threads.is_stopped() => {
                return ErrorCode::NOT_LEADER_OR_FOLLOWER;
            }
            ReadError::Changed | ReadError::WouldWait => {}
            ReadError::File { error, region } => {
                witness.send_failed(tells_sides_apart, &region, SendFailure::File(error));
            }
            ReadError::Unusable(error) => witness.failed((&error).into()),
        }
        ErrorCode::KAFKA_STORAGE_ERROR
    }
}
