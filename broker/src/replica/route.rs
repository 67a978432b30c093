//! Where a replica's appends go, and how they wait while it changes directory.
//!
//! Invariant: appends reach a log in the order they arrived, across a pause and a handover too.

use std::sync::Arc;

use larch_protocol::ErrorCode;
use larch_protocol::batch::Admitted;
use larch_storage::log::Appended;
use larch_storage::workers::{Append, AppendError};
use tokio::sync::oneshot;

use super::machine::{Fate, Reign};
use super::{Refusal, Replica};

/// What may wait during one pause. More gets a retriable error.
const PARKED_BYTES_MAX: usize = 64 << 20;

/// A batch that is in a leader's log.
pub struct Written {
    /// The replica whose log that is.
    pub replica: Arc<Replica>,
    pub appended: Appended,
    reign: Arc<Reign>,
}

impl Written {
    /// Waits until the high watermark has passed the batch.
    pub async fn committed(&self) -> Result<(), Refusal> {
        let Written { replica, appended, reign } = self;
        let stored = || match replica.log.is_damaged_in(appended.base..appended.end) {
            // Followers go on past what their leader cannot give them.
            true => Err(Refusal::new(ErrorCode::KAFKA_STORAGE_ERROR, "the batch has been damaged")),
            false => Ok(()),
        };
        if reign.fate(appended.end) == Fate::Committed {
            return stored();
        }
        loop {
            let changed = replica.seat.changed.notified();
            // Its log may have moved since, and then only the present one's trouble counts.
            let open = replica.seat.ask(|_, log| log.check_open());
            match (reign.fate(appended.end), open) {
                (Fate::Committed, _) => return stored(),
                (_, Err(error)) => return Err(replica.refusal(error)),
                (Fate::Unknown, _) => return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into()),
                (Fate::TooFewReplicas, _) => {
                    return Err(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND.into());
                }
                (Fate::Pending, _) => changed.await,
            }
        }
    }
}

pub(super) enum Route {
    /// To this replica's own log.
    Direct,
    /// Nowhere, until it is known which copy is live.
    Paused { parked: Vec<(Admitted, Arc<Reign>, oneshot::Sender<Ticket>)>, bytes: usize },
    /// To the copy that has taken over, if that could be opened.
    Moved(Option<Arc<Replica>>),
}

pub(super) enum Ticket {
    Queued(Arc<Replica>, Arc<Reign>, oneshot::Receiver<Result<Appended, AppendError>>),
    Parked(Arc<Replica>, oneshot::Receiver<Ticket>),
    Refused(Refusal),
}

impl Replica {
    /// Queues a batch now. The future resolves once it is written.
    pub fn append(
        self: Arc<Self>,
        batch: Admitted,
    ) -> impl Future<Output = Result<Written, Refusal>> {
        let mut ticket = self.submit(batch);
        async move {
            loop {
                ticket = match ticket {
                    Ticket::Refused(refusal) => return Err(refusal),
                    Ticket::Parked(replica, next) => replica.dir.threads.outcome(next).await?,
                    Ticket::Queued(replica, reign, written) => {
                        return match replica.dir.threads.outcome(written).await? {
                            Ok(appended) => Ok(Written { replica, appended, reign }),
                            Err(AppendError::Log(error)) => Err(replica.refusal(error)),
                            Err(other) => Err(Refusal::new(ErrorCode::KAFKA_STORAGE_ERROR, other)),
                        };
                    }
                };
            }
        }
    }

    fn submit(self: &Arc<Self>, batch: Admitted) -> Ticket {
        match &mut *self.route.lock() {
            Route::Direct => self.queue(batch),
            Route::Paused { parked, bytes } if *bytes < PARKED_BYTES_MAX => {
                let Some(reign) = self.seat.ask(|it, _| it.leading().map(|(_, it)| it.clone()))
                else {
                    return Ticket::Refused(ErrorCode::NOT_LEADER_OR_FOLLOWER.into());
                };
                let (resumed, next) = oneshot::channel();
                *bytes += batch.bytes().len();
                parked.push((batch, reign, resumed));
                Ticket::Parked(self.clone(), next)
            }
            Route::Moved(Some(successor)) => successor.submit(batch),
            _ => Ticket::Refused(Refusal::new(ErrorCode::NOT_LEADER_OR_FOLLOWER, "it is moving")),
        }
    }

    fn queue(self: &Arc<Self>, batch: Admitted) -> Ticket {
        let leading =
            self.seat.ask(|it, _| it.leading().map(|(epoch, reign)| (epoch, reign.clone())));
        let Some((epoch, reign)) = leading else {
            return Ticket::Refused(match self.log.check_open() {
                Ok(()) => ErrorCode::NOT_LEADER_OR_FOLLOWER.into(),
                Err(error) => self.refusal(error),
            });
        };
        let (done, written) = oneshot::channel();
        let append = Append { log: self.log.clone(), batch, epoch };
        self.dir.threads.workers.append(&self.dir.dir, append, |outcome| drop(done.send(outcome)));
        Ticket::Queued(self.clone(), reign, written)
    }

    /// Holds new appends back. Those that are queued are still written.
    pub fn pause(&self) {
        *self.route.lock() = Route::Paused { parked: Vec::new(), bytes: 0 };
    }

    /// Ends a pause whose move was not committed.
    pub fn resume(self: &Arc<Self>) {
        self.log.thaw();
        self.reroute(Route::Direct, |batch| self.queue(batch));
    }

    /// Ends a pause whose move was committed. `successor` must not have been served yet.
    pub(super) fn hand_over(&self, successor: &Arc<Replica>) {
        self.seat.move_to(&successor.log, &successor.dir);
        self.reroute(Route::Moved(Some(successor.clone())), |batch| successor.submit(batch));
        self.log.close();
    }

    /// Ends a pause whose move was committed, if no successor has: its directory has failed.
    pub fn abandon(&self) {
        self.reroute(Route::Moved(None), |_| {
            Ticket::Refused(ErrorCode::KAFKA_STORAGE_ERROR.into())
        });
        self.log.close();
    }

    pub(super) fn is_paused(&self) -> bool {
        matches!(*self.route.lock(), Route::Paused { .. })
    }

    pub(super) fn has_moved(&self) -> bool {
        matches!(*self.route.lock(), Route::Moved(_))
    }

    fn reroute(&self, to: Route, send: impl Fn(Admitted) -> Ticket) {
        let mut route = self.route.lock();
        if let Route::Paused { parked, .. } = &mut *route {
            for (batch, reign, resumed) in parked.drain(..) {
                // Another broker may have led meanwhile, and this would land behind its records.
                drop(resumed.send(match reign.is_over() {
                    true => Ticket::Refused(ErrorCode::NOT_LEADER_OR_FOLLOWER.into()),
                    false => send(batch),
                }));
            }
            *route = to;
        }
    }
}
