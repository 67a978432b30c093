//! What became of a record. The records of a batch share one result, so none costs a channel.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::oneshot;

use crate::{Error, Offset, PartitionIndex};

/// Where an acknowledged record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ack {
    /// Its partition.
    pub partition: PartitionIndex,
    /// Its offset, if the broker told it. With `acks=0` it never does.
    pub offset: Option<Offset>,
}

/// Why a record was not acknowledged.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeliveryError {
    /// The record is not in the log. Sending it again cannot repeat it.
    #[error("not stored: {0}")]
    Failed(Error),
    /// The record may be in the log, so sending it again may repeat it.
    #[error("perhaps stored: {0}")]
    Unknown(Error),
}

impl DeliveryError {
    /// What went wrong.
    pub fn cause(&self) -> &Error {
        let (DeliveryError::Failed(cause) | DeliveryError::Unknown(cause)) = self;
        cause
    }
}

#[derive(Clone, Debug)]
pub(super) enum Outcome {
    /// Acknowledged, from this base offset.
    Stored(Option<Offset>),
    Lost(DeliveryError),
    /// The records before `at` went on in one batch, and the rest in another.
    Split {
        at: u32,
        halves: [Promise; 2],
    },
}

pub(super) type Promise = Shared<oneshot::Receiver<Outcome>>;

pub(super) fn promise() -> (oneshot::Sender<Outcome>, Promise) {
    let (keep, promise) = oneshot::channel();
    (keep, promise.shared())
}

/// The future of one record's result. The record is sent whether or not this is awaited.
#[derive(Debug)]
pub struct Delivery {
    pub(super) partition: PartitionIndex,
    /// The record's place in its batch.
    pub(super) index: u32,
    pub(super) batch: Promise,
}

impl Future for Delivery {
    type Output = Result<Ack, DeliveryError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            match ready!(self.batch.poll_unpin(cx)) {
                Ok(Outcome::Stored(base)) => {
                    let offset = base.map(|base| base + u64::from(self.index));
                    return Poll::Ready(Ok(Ack { partition: self.partition, offset }));
                }
                Ok(Outcome::Lost(error)) => return Poll::Ready(Err(error)),
                Ok(Outcome::Split { at, halves: [first, _] }) if self.index < at => {
                    self.batch = first;
                }
                Ok(Outcome::Split { at, halves: [_, second] }) => {
                    (self.batch, self.index) = (second, self.index - at);
                }
                Err(_) => return Poll::Ready(Err(DeliveryError::Unknown(Error::Closed))),
            }
        }
    }
}
