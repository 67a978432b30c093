//! Lookups in a log, and what their failures mean.
//!
//! A lookup belongs to a send, so it is judged as that transport would be: `tells_sides_apart` is
//! the transport's word on itself.

use larch_protocol::{ErrorCode, Offset, now_ms};
use larch_storage::health::SendFailure;
use larch_storage::log::{Log, Patience, ReadError, ReadLimits, Slice};

use super::Replica;

/// Each look may find damage, or a segment that has been replaced.
const LOOKS_MAX: usize = 3;

impl Replica {
    /// Finds the batches from an offset on, in memory if that is enough. With `verify_reads`, any
    /// that cannot be trusted are read and checked first, so that damage only shortens the answer.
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

    /// As [`Replica::read_records`], with the aborted transactions among them.
    pub async fn read_committed(
        &self,
        offset: Offset,
        limits: ReadLimits,
        tells_sides_apart: bool,
    ) -> Result<Slice, ErrorCode> {
        self.read_by(Log::read_committed, offset, limits, tells_sides_apart).await
    }

    async fn read_by(
        &self,
        read: fn(&Log, Offset, ReadLimits, Patience) -> Result<Slice, ReadError>,
        offset: Offset,
        limits: ReadLimits,
        tells_sides_apart: bool,
    ) -> Result<Slice, ErrorCode> {
        let verifies = self.dir.verifies_reads;
        let is_trusted = |it: &Slice| it.region.as_ref().is_none_or(|it| it.is_trusted(now_ms()));
        match read(&self.log, offset, limits, Patience::Never) {
            Ok(slice) if !verifies || is_trusted(&slice) => return Ok(slice),
            // Looking into a span costs a read, and nothing that it could find would fit.
            Err(ReadError::WouldWait) if limits.bytes_max == 0 && !limits.at_least_one => {
                return Ok(Slice { more: true, ..Slice::default() });
            }
            Ok(_) | Err(ReadError::WouldWait) => {}
            Err(error) => return Err(self.judge(tells_sides_apart, error)),
        }
        let look = move |log: &Log| {
            for _ in 0..LOOKS_MAX {
                let mut slice = read(log, offset, limits, Patience::Wait)?;
                let doubtful =
                    slice.region.as_mut().filter(|it| verifies && !it.is_trusted(now_ms()));
                match doubtful.map_or(Ok(()), |region| region.verify(now_ms())) {
                    Err(ReadError::Damaged(_) | ReadError::Changed) => {}
                    verified => return verified.map(|()| slice),
                }
            }
            Err(ReadError::Changed)
        };
        self.look_up(tells_sides_apart, look).await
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
