//! Repairs a directory's damaged logs with batches from their other replicas.
//!
//! Invariant: a segment is written anew only once a replica has given something for it, or an
//! operator has given a range up. What cannot be had is asked for again, for as long as it lasts.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use larch_controller::Rejection;
use larch_protocol::{ErrorCode, NodeId, Offset, PartitionId, discard, now_ms};
use larch_storage::log::{Gift, Log, Need, Patch, Repair, RewriteError};
use larch_storage::workers::Lane;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::exchange::{Donor, own_gift};
use super::{Outlook, Unrepaired};
use crate::broker::Broker;
use crate::dirs::{DirRun, Offline};

/// Between two attempts. It doubles while nothing new is found.
const RETRY_AFTER: Range<Duration> = Duration::from_millis(100)..Duration::from_millis(3200);

/// Ends when the directory goes offline.
pub async fn repair_damage(broker: &Broker, run: &Arc<DirRun>) -> Result<(), Offline> {
    let alarm = Arc::new(Notify::new());
    let ring = alarm.clone();
    run.dir.on_damage(move || ring.notify_one());
    let (mut pause, mut away) = (RETRY_AFTER.start, HashSet::new());
    loop {
        let mut damaged = run.dir.logs();
        damaged.retain(|log| !log.damage().is_empty());
        let ids = HashSet::<_>::from_iter(damaged.iter().map(|log| log.name().id));
        run.healing.unrepaired.lock().retain(|id, _| ids.contains(id));

        let mut attempt = Attempt::new(broker, run, away);
        let is_served = |log: &&Arc<Log>| {
            broker.replicas.get(log.name().id).is_some_and(|it| Arc::ptr_eq(&it.log, log))
        };
        for log in damaged.iter().filter(is_served) {
            attempt.mend(log).await?;
        }
        away = attempt.into_away();

        let wait = if damaged.is_empty() { Duration::MAX } else { pause };
        pause = match timeout(wait, alarm.notified()).await {
            Ok(()) => RETRY_AFTER.start,
            Err(_) => RETRY_AFTER.end.min(2 * pause),
        };
    }
}

/// Gives up the damaged records among `offsets` that no replica has, on the partition's leader. Its
/// followers then take the empty batches as their repair.
pub async fn discard(
    broker: &Broker,
    id: PartitionId,
    offsets: Range<Offset>,
) -> Result<(), Rejection> {
    let leading = broker.replicas.get(id).filter(|replica| replica.epoch().is_some());
    let replica = leading.ok_or_else(|| {
        let why = format!("broker {} does not lead the partition", broker.node());
        Rejection::new(ErrorCode::NOT_LEADER_OR_FOLLOWER, why)
    })?;
    let (log, name) = (&replica.log, replica.log.name());
    let (start, damage) = (log.positions().start, log.damage());
    let touched = discard::choose(name, &offsets, start, damage, |it| it.offsets.clone())
        .map_err(|why| Rejection::new(ErrorCode::INVALID_REQUEST, why))?;
    let (first, last) = (&touched[0].offsets, &touched[touched.len() - 1].offsets);
    if last.end > log.committed() {
        let why = format!("{name} has not committed {} yet; bring its replicas back", words(last));
        return Err(Rejection::new(ErrorCode::NOT_ENOUGH_REPLICAS, why));
    }

    let given_up = first.start..last.end;
    let mut attempt = Attempt { given_up, ..Attempt::new(broker, &replica.dir, HashSet::new()) };
    let failure = attempt.mend(log).await.unwrap_or_else(|offline| Some(offline.to_string()));
    if log.is_damaged_in(attempt.given_up) {
        let why = failure.unwrap_or_else(|| "it changed meanwhile".into());
        let why = format!("{name} could not be written anew: {why}");
        return Err(Rejection::new(ErrorCode::KAFKA_STORAGE_ERROR, why));
    }
    Ok(())
}

/// One try at some logs. It asks a broker that has failed it no further.
struct Attempt<'a> {
    broker: &'a Broker,
    run: &'a Arc<DirRun>,
    /// `None` for a broker that has failed.
    donors: HashMap<NodeId, Option<Donor>>,
    /// Those that failed the attempt before. They are asked last, since that may take long.
    away: HashSet<NodeId>,
    given_up: Range<Offset>,
}

/// What the other replicas have for some offsets: the earliest patch, or else the outlook.
type Found = (Range<Offset>, Result<Patch, Outlook>);

impl<'a> Attempt<'a> {
    fn new(broker: &'a Broker, run: &'a Arc<DirRun>, away: HashSet<NodeId>) -> Self {
        Attempt { broker, run, donors: HashMap::new(), away, given_up: Offset(0)..Offset(0) }
    }

    fn into_away(mut self) -> HashSet<NodeId> {
        self.away.retain(|node| !self.donors.contains_key(node));
        self.away.extend(self.donors.iter().filter(|it| it.1.is_none()).map(|it| *it.0));
        self.away
    }

    /// Repairs what it can of a log, and notes the outlook of the rest. Gives the last failure.
    async fn mend(&mut self, log: &Arc<Log>) -> Result<Option<String>, Offline> {
        let run = self.run;
        let _alone = run.healing.turn.lock().await;
        let (mut from, mut unrepaired, mut failure) = (Offset(0), Unrepaired::new(), None);
        while let Some(damage) = log.damage().into_iter().find(|it| it.offsets.end > from) {
            let offsets = damage.offsets.start.max(from)..damage.offsets.end;
            let wanted = offsets.start..offsets.end.min(log.committed());
            let outlook =
                match self.seek(log, wanted.clone()).await {
                    Err(outlook)
                        if !self.given_up.contains(&offsets.start) || wanted.is_empty() =>
                    {
                        if wanted == offsets { outlook } else { Outlook::Waiting }
                    }
                    found => match self.rewrite(log, (wanted, found)).await? {
                        Ok(true) => continue,
                        Ok(false) => Outlook::Repairing,
                        Err(error) => {
                            let lasts = matches!(error, RewriteError::NoRoom);
                            failure = Some(error.to_string());
                            if lasts { Outlook::Waiting } else { Outlook::Repairing }
                        }
                    },
                };
            from = offsets.end;
            unrepaired.push((offsets, outlook));
        }

        let (replica, mut all) = (log.name(), run.healing.unrepaired.lock());
        let is_news = |it: &&_| all.get(&replica.id).is_none_or(|before| !before.contains(*it));
        for (offsets, outlook) in unrepaired.iter().filter(is_news) {
            let (offsets, why) = (words(offsets), failure.as_deref());
            match outlook {
                Outlook::Repairing => {}
                Outlook::Waiting => tracing::info!(
                    %replica, "cannot repair {offsets} yet: {}",
                    why.unwrap_or("no replica that is here has committed a good copy")
                ),
                Outlook::Lost => tracing::warn!(
                    %replica, "no replica has a good copy of {offsets}; `partition discard` gives them up"
                ),
            }
        }
        all.insert(replica.id, unrepaired);
        Ok(failure)
    }

    /// Writes the segment anew in which something was found. Returns whether that mended any.
    async fn rewrite(
        &mut self,
        log: &Arc<Log>,
        found: Found,
    ) -> Result<Result<bool, RewriteError>, Offline> {
        let (held, offset, mut first) = (log.clone(), found.0.start, Some(found));
        let mut repair = match self.on_disk(move || Repair::begin(&held, offset, now_ms())).await? {
            Ok(repair) => repair,
            Err(error) => return Ok(Err(error)),
        };
        let (mut need, mut filled_bytes, mut given_up) = (Need::Step(0), 0, Vec::new());
        while need != Need::Finish {
            let mut found = None;
            if let Need::Batches(wanted) = need {
                found = Some(match first.take_if(|(sought, _)| *sought == wanted) {
                    Some(found) => found,
                    None => (wanted.clone(), self.seek(log, wanted).await),
                });
            }
            // No replica has what lies before the earliest patch.
            let lacking = |(wanted, patch): &Found| {
                let end = patch.as_ref().map_or(wanted.end, |it| it.offsets().start);
                wanted.start..end.min(self.given_up.end)
            };
            let lost = found.as_ref().map(lacking).filter(|it| self.given_up.contains(&it.start));
            given_up.extend(lost.clone().filter(|it| !it.is_empty()));
            filled_bytes += found.iter().flat_map(|it| &it.1).map(Patch::size_bytes).sum::<usize>();
            let step = move || {
                let given_up = lost.map_or(Ok(()), |lost| repair.give_up(lost.end));
                let placed = given_up.and_then(|()| match found {
                    Some((_, Ok(patch))) => repair.fill(&patch),
                    Some((wanted, Err(_))) => repair.leave(wanted.end),
                    None => Ok(()),
                });
                match placed.and_then(|()| repair.step()) {
                    Ok(need) => Ok((repair, need)),
                    Err(error) => {
                        let _the_first_error_tells = repair.abandon();
                        Err(error)
                    }
                }
            };
            (repair, need) = match self.on_disk(step).await? {
                Ok(next) => next,
                Err(error) => return Ok(Err(error)),
            };
        }

        let (mended, replica) = (self.on_disk(move || repair.finish(now_ms())).await?, log.name());
        if matches!(mended, Ok(true)) {
            self.broker.metrics.repaired_bytes(self.run.dir.root()).inc_by(filled_bytes as u64);
            for offsets in &given_up {
                tracing::warn!(%replica, "discarded {} on an operator's word", words(offsets));
            }
            if filled_bytes > 0 {
                tracing::info!(%replica, bytes = filled_bytes, "repaired from offset {offset} on");
            }
        }
        Ok(mended)
    }

    /// The checked patch that begins earliest.
    async fn seek(&mut self, log: &Log, wanted: Range<Offset>) -> Result<Patch, Outlook> {
        let (broker, id) = (self.broker, log.name().id);
        let (mut nodes, has_former_copy) = {
            let image = broker.image();
            let partition = image.partition(id).filter(|_| !wanted.is_empty());
            let partition = partition.ok_or(Outlook::Waiting)?;
            (Vec::from_iter(partition.nodes()), partition.has_former_copy())
        };
        nodes.retain(|&node| node != broker.node() || has_former_copy);
        nodes.sort_by_key(|node| self.away.contains(node));

        let first = wanted.start.max(log.positions().start);
        let mut best = Err(if has_former_copy { Outlook::Waiting } else { Outlook::Lost });
        for node in nodes {
            let patch = match self.ask(node, id, wanted.clone()).await {
                Gift::Nothing => continue,
                Gift::NotYet => None,
                Gift::Batches(bytes) => log
                    .check_patch(wanted.clone(), &bytes)
                    .inspect_err(|cause| tracing::debug!(%node, "refusing a repair: {cause}"))
                    .ok(),
            };
            best = match (best, patch) {
                (_, Some(patch)) if patch.offsets().start <= first => return Ok(patch),
                (Ok(known), Some(patch)) if patch.offsets().start < known.offsets().start => {
                    Ok(patch)
                }
                (Ok(patch), _) | (_, Some(patch)) => Ok(patch),
                (Err(_), None) => Err(Outlook::Waiting),
            };
        }
        best
    }

    async fn ask(&mut self, node: NodeId, id: PartitionId, wanted: Range<Offset>) -> Gift {
        let broker = self.broker;
        if node == broker.node() {
            return own_gift(broker, id, wanted).await;
        }
        let exchange = async |known: Option<Donor>| {
            let mut donor = match known {
                Some(donor) => donor,
                None => Donor::connect(broker, node).await?,
            };
            donor.ask(broker, id, wanted).await.map(|gift| (donor, gift))
        };
        let known = match self.donors.insert(node, None) {
            Some(None) => return Gift::NotYet,
            known => known.flatten(),
        };
        match exchange(known).await {
            Ok((donor, gift)) => {
                self.donors.insert(node, Some(donor));
                gift
            }
            Err(cause) => {
                tracing::debug!(%node, "cannot ask for a repair: {cause}");
                Gift::NotYet
            }
        }
    }

    fn on_disk<T: Send + 'static, F>(
        &self,
        step: F,
    ) -> impl Future<Output = Result<Result<T, RewriteError>, Offline>> + use<'a, T, F>
    where
        F: FnOnce() -> Result<T, RewriteError> + Send + 'static,
    {
        let (run, held): (&'a DirRun, _) = (self.run, self.run.clone());
        run.on(Lane::Admin, move || held.witness().heard(step()))
    }
}

/// As `partition discard` takes them.
fn words(offsets: &Range<Offset>) -> String {
    format!("offsets {}-{}", offsets.start, offsets.end.0.saturating_sub(1))
}
