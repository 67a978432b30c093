//! Carries out one move: copy, catch up, pause, finish the copy, commit.
//!
//! Invariant: the commit in the metadata is the one point at which the copy becomes the replica,
//! and appends stay paused until its outcome is known. After it the target directory takes the copy
//! in as it would after a crash; before it, a failure costs only the staging folder.

use std::sync::Arc;
use std::time::Duration;

use larch_controller::{CancelMove, CommitMove, Move, Rejection};
use larch_protocol::{ErrorCode, PartitionId};
use larch_storage::health::Telling;
use larch_storage::log::{Copier, Piece, ReadError, Staging};
use larch_storage::workers::Lane;
use larch_storage::{Arrival, StorageError, Trouble};

use super::placed;
use crate::broker::Broker;
use crate::dirs::{DirRun, Offline};
use crate::replica::{self, Replica};
use crate::watching;

/// With no more than this left to copy, appends are paused for the rest.
const PAUSE_WITHIN_BYTES: u64 = 1 << 20;
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// Why an attempt ended before its commit.
enum Setback {
    /// The move is no longer wanted.
    Withdrawn,
    /// Another attempt may succeed.
    Passing,
    /// The move is given up, for this reason.
    Lasting(String),
}

impl From<Offline> for Setback {
    /// The next attempt names the directory.
    fn from(_: Offline) -> Setback {
        Setback::Passing
    }
}

impl From<StorageError> for Setback {
    fn from(error: StorageError) -> Setback {
        match &error {
            StorageError::Io(io) if io.trouble() == Trouble::Process => Setback::Passing,
            _ => Setback::Lasting(error.to_string()),
        }
    }
}

/// Returns when the move is no longer pending.
pub(super) async fn carry_out(broker: &Broker, id: PartitionId, pending: Move) {
    let name = broker.image().topic(id.topic).map(|topic| format!("{}-{}", topic.name, id.index));
    let mover = Mover { broker, id, pending, name: name.unwrap_or_default() };
    let turn = tokio::select! {
        turn = broker.moves.turns.acquire() => turn,
        () = mover.withdrawn() => return,
    };
    while mover.is_pending() {
        let outcome = mover.attempt().await;
        broker.moves.progress.lock().remove(&(id, pending.id));
        match outcome {
            Ok(to) => tracing::info!(replica = mover.name, "moved to {}", to.dir.root().display()),
            Err(Setback::Withdrawn) => {}
            Err(Setback::Passing) => tokio::time::sleep(RETRY_AFTER).await,
            Err(Setback::Lasting(_)) if !mover.is_pending() => {}
            Err(Setback::Lasting(why)) => mover.give_up(why).await,
        }
    }
    drop(turn);
    // The staging folder may have been made after its directory last looked at the metadata.
    broker.dirs.run(pending.target).inspect(|target| target.attention.notify_one());
}

/// Repeats a proposal that is safe to repeat until its outcome is known.
async fn insist<F: Future<Output = Result<(), Rejection>>>(
    propose: impl Fn() -> F,
) -> Result<(), Rejection> {
    loop {
        match propose().await {
            Err(Rejection {
                code: ErrorCode::REQUEST_TIMED_OUT | ErrorCode::NOT_CONTROLLER,
                ..
            }) => {
                tokio::time::sleep(RETRY_AFTER).await;
            }
            known => return known,
        }
    }
}

struct Mover<'a> {
    broker: &'a Broker,
    id: PartitionId,
    pending: Move,
    /// For the log.
    name: String,
}

/// A copy that is under way. Each half is away on its own directory's threads while it works.
struct Copy {
    reader: Copier,
    staging: Staging,
}

impl Mover<'_> {
    fn is_pending(&self) -> bool {
        placed(self.broker, &self.broker.image(), self.id)
            .is_some_and(|it| it.moving == Some(self.pending))
    }

    async fn withdrawn(&self) {
        watching::until(self.broker.controller.subscribe(), |_| !self.is_pending()).await;
    }

    async fn attempt(&self) -> Result<Arc<DirRun>, Setback> {
        let (source, target) = self.ends()?;
        let arrival = Arrival { id: self.id, move_id: self.pending.id.0 };
        let staging = on_target(&target, move |run| run.dir.stage(arrival)).await?;
        let staging = staging.ok_or(Setback::Passing)?;
        let copy = Copy { reader: Copier::new(source.log.clone()), staging };
        let copy = tokio::select! {
            copy = self.catch_up(copy, &source, &target) => copy?,
            () = self.withdrawn() => return Err(Setback::Withdrawn),
        };

        source.pause();
        let committed = async {
            self.finish(copy, &source, &target).await?;
            self.commit().await
        };
        if let Err(setback) = committed.await {
            source.resume();
            return Err(setback);
        }
        // The target takes the paused appends over, unless it fails first.
        replica::handed_over(self.broker, &source, &target).await;
        source.abandon();
        Ok(target)
    }

    /// Returns once the move has been committed, or never can be.
    async fn commit(&self) -> Result<(), Setback> {
        let (sender, partition, id) = (self.broker.sender, self.id, self.pending.id);
        let commit = || self.broker.propose(CommitMove { sender, partition, id });
        let Err(rejection) = insist(commit).await else { return Ok(()) };
        if !self.is_pending() {
            return Err(Setback::Withdrawn);
        }
        // An earlier try may still be on its way to the controller, and only a cancel stops it.
        self.give_up(rejection.message).await;
        let now = placed(self.broker, &self.broker.image(), self.id);
        if now.is_some_and(|it| it.moved_by == Some(id)) { Ok(()) } else { Err(Setback::Withdrawn) }
    }

    async fn give_up(&self, why: String) {
        let (broker, image) = (self.broker, self.broker.image());
        tracing::warn!(replica = self.name, "giving up the move: {why}");
        broker.moves.note_failure(&image, self.id, why);
        let cancel = CancelMove { sender: broker.sender, partition: self.id, id: self.pending.id };
        let _the_image_shows_the_outcome = insist(|| broker.propose(cancel.clone())).await;
    }

    fn ends(&self) -> Result<(Arc<Replica>, Arc<DirRun>), Setback> {
        let (broker, image) = (self.broker, self.broker.image());
        let partition = image.partition(self.id).ok_or(Setback::Withdrawn)?;
        let target = broker.dirs.run(self.pending.target);
        let target = target.ok_or(Setback::Lasting("its target is offline".into()))?;
        if replica::is_lost(broker, self.id, partition) {
            return Err(Setback::Lasting("its source is offline".into()));
        }
        let home = partition.replica(broker.node()).and_then(|it| it.dir);
        let serving = |it: &Arc<Replica>| Some(it.dir.id()) == home && it.log.check_open().is_ok();
        Ok((broker.replicas.get(self.id).filter(serving).ok_or(Setback::Passing)?, target))
    }

    /// Copies, at the broker's rate, until little is left.
    async fn catch_up(
        &self,
        mut copy: Copy,
        source: &Replica,
        target: &Arc<DirRun>,
    ) -> Result<Copy, Setback> {
        let mut synced = false;
        loop {
            let bytes;
            (copy, bytes) = self.step(copy, source, target).await?;
            tokio::time::sleep_until(self.broker.moves.pace.book(bytes.unwrap_or(0))).await;
            let progress = copy.reader.progress();
            let left = progress.total_bytes.saturating_sub(progress.copied_bytes);
            if bytes.is_none() || left <= PAUSE_WITHIN_BYTES {
                if std::mem::replace(&mut synced, true) {
                    return Ok(copy);
                }
                // The long syncs come before the pause; what arrives meanwhile is copied after them.
                let (mut staging, log, dir) =
                    (copy.staging, source.log.clone(), source.dir.clone());
                let sync = move |_: &DirRun| Ok(staging.sync().map(|()| staging)?);
                copy.staging = on_target(target, sync).await?;
                let _a_failure_shows_at_the_next_read =
                    source.dir.on(Lane::Admin, move || dir.witness().heard(log.sync())).await?;
            }
        }
    }

    /// With appends paused: freezes the source, and makes the copy whole and durable.
    async fn finish(
        &self,
        mut copy: Copy,
        source: &Replica,
        target: &Arc<DirRun>,
    ) -> Result<(), Setback> {
        source.dir.on(Lane::Write, || ()).await?;
        let (log, dir) = (source.log.clone(), source.dir.clone());
        let frozen = source.dir.on(Lane::Admin, move || dir.witness().heard(log.freeze())).await?;
        frozen.map_err(|_| Setback::Passing)?;
        while !copy.staging.is_whole() {
            let bytes;
            (copy, bytes) = self.step(copy, source, target).await?;
            // Appends are waiting, so whichever move comes next waits for these bytes.
            self.broker.moves.pace.book(bytes.unwrap_or(0));
        }
        Ok(())
    }

    /// Copies one piece and gives its size, or `None` if there was none.
    async fn step(
        &self,
        Copy { mut reader, mut staging }: Copy,
        source: &Replica,
        target: &Arc<DirRun>,
    ) -> Result<(Copy, Option<usize>), Setback> {
        let dir = source.dir.clone();
        let read = move || (read_piece(&mut reader, &dir), reader);
        let (piece, reader) = source.dir.on(Lane::Read, read).await?;
        let progress = reader.progress();
        self.broker.moves.progress.lock().insert((self.id, self.pending.id), progress);
        let Some(piece) = piece? else { return Ok((Copy { reader, staging }, None)) };

        let bytes = piece.size_bytes();
        let needed = progress.total_bytes.saturating_sub(progress.copied_bytes) + bytes as u64;
        let write = move |run: &DirRun| {
            let workers = &run.threads.workers;
            // Where the volume cannot be asked, its last answer stands.
            let fits = bytes == 0 || {
                workers.measure(&run.dir);
                workers.room().spare_bytes() > needed
            };
            Ok(fits.then(|| staging.apply(piece).map(|()| staging)).transpose()?)
        };
        let staging = on_target(target, write).await?;
        let staging = staging.ok_or(Setback::Lasting("it would fill its target".into()))?;
        Ok((Copy { reader, staging }, Some(bytes)))
    }
}

/// No socket is involved, so a failed read is a known failure of the source.
fn read_piece(reader: &mut Copier, source: &DirRun) -> Result<Option<Piece>, Setback> {
    reader.read().map_err(|error| {
        let cause = match error {
            ReadError::File { error, .. } => error.about_the_disk(),
            ReadError::Unusable(error) => Some(error),
            _ => None,
        };
        let told = cause.and_then(|cause| source.witness().heard(Err::<(), _>(cause)).err());
        told.map_or(Setback::Passing, Setback::from)
    })
}

async fn on_target<T: Send + 'static>(
    target: &Arc<DirRun>,
    job: impl FnOnce(&DirRun) -> Result<T, StorageError> + Send + 'static,
) -> Result<T, Setback> {
    let run = target.clone();
    Ok(target.on(Lane::Admin, move || run.witness().heard(job(&run))).await??)
}
