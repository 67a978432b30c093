//! Lookups in a log that have to wait for the disk, and what their failures mean.

use larch_protocol::ErrorCode;
use larch_storage::health::SendFailure;
use larch_storage::log::{Log, ReadError};

use super::Client;
use crate::replica::Replica;

impl Client {
    /// Runs a lookup on one of the directory's reader threads.
    pub(super) async fn look_up<T: Send + 'static>(
        &self,
        replica: &Replica,
        lookup: impl FnOnce(&Log) -> Result<T, ReadError> + Send + 'static,
    ) -> Result<T, ErrorCode> {
        let log = replica.log.clone();
        let found = replica.dir.read(move || lookup(&log)).await;
        found.map_err(|_| ErrorCode::KAFKA_STORAGE_ERROR)?.map_err(|it| self.judge(replica, it))
    }

    /// Tells the health manager what it should hear of a failed lookup, and gives the client's code.
    /// The read belongs to a send, so it is judged as this client's transport would be.
    pub(super) fn judge(&self, replica: &Replica, error: ReadError) -> ErrorCode {
        let witness = replica.dir.witness();
        match error {
            ReadError::OutOfRange { .. } => return ErrorCode::OFFSET_OUT_OF_RANGE,
            ReadError::Damaged(_) => return ErrorCode::CORRUPT_MESSAGE,
            ReadError::Changed | ReadError::WouldWait if !replica.dir.threads.is_stopped() => {
                return ErrorCode::NOT_LEADER_OR_FOLLOWER;
            }
            ReadError::Changed | ReadError::WouldWait => {}
            ReadError::File { error, region } => {
                witness.send_failed(self.tells_sides_apart, &region, SendFailure::File(error));
            }
            ReadError::Unusable(error) => witness.failed((&error).into()),
        }
        ErrorCode::KAFKA_STORAGE_ERROR
    }
}
