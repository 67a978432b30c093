//! The task that keeps a consumer in its group: it joins, finds where to read, and sends
//! heartbeats, however long the consumer's caller is away.
//!
//! Invariant: it joins again only once the consumer has dropped the last [`Term`], so the group
//! gives no partition away while its records may still be committed here.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use larch_protocol::wire::HeartbeatRequest;
use larch_protocol::{ErrorCode, message};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};

use super::join::Joined;
use super::{Assignment, GroupConfig, Membership, Offsets};
use crate::consumer::WARN_AFTER;
use crate::coordinator::Coordinator;
use crate::retry::backoff;
use crate::{Client, Connection, Consumer, Error, Result};

/// The partitions that a member has during one generation.
#[derive(Debug)]
pub(super) struct Term {
    pub membership: Membership,
    pub assignment: Assignment,
    pub consumer: Consumer,
    /// What the group is known to have stored.
    pub committed: Offsets,
    /// Where each partition's reading began.
    pub starts: Offsets,
    /// Turns true when the group wants the partitions back, or has taken them.
    pub revoked: watch::Receiver<bool>,
    _held: oneshot::Sender<()>,
}

pub(super) struct Member {
    pub client: Client,
    pub config: GroupConfig,
    pub coordinator: Coordinator,
    /// The name that the coordinator gave it, or nothing yet.
    pub id: Arc<Mutex<String>>,
}

impl Member {
    /// Sends a term for each generation, and at last the error that ended them.
    pub async fn run(self, terms: mpsc::Sender<Result<Term>>) {
        loop {
            if let Err(error) = self.generation(&terms).await {
                // A consumer that has gone has also ended this task.
                let _ = terms.send(Err(error)).await;
                return;
            }
        }
    }

    async fn generation(&self, terms: &mpsc::Sender<Result<Term>>) -> Result<()> {
        let Joined { membership, assignment, shared_out } = self.join().await?;
        tracing::debug!("generation {} assigns {assignment:?}", membership.generation);
        let (revoke, mut revoked) = watch::channel(false);
        let serving = async {
            let (consumer, committed) = tokio::select! {
                opened = self.patiently(|| self.open(&assignment)) => opened?,
                _ = revoked.wait_for(|&revoked| revoked) => return Ok(()),
            };
            let (membership, (_held, released)) = (membership.clone(), oneshot::channel());
            let starts = consumer.positions();
            let term = Term { membership, assignment, consumer, committed, starts, revoked, _held };
            terms.send(Ok(term)).await.map_err(|_| Error::Closed)?;
            let _dropped = released.await;
            Ok(())
        };
        tokio::select! {
            served = serving => served,
            Err(error) = self.send_heartbeats(&membership, &revoke) => Err(error),
            never = self.watch_topics(&shared_out, &revoke) => match never {},
        }
    }

    /// A consumer that goes on from the group's offsets, and those offsets.
    async fn open(&self, assignment: &Assignment) -> Result<(Consumer, Offsets)> {
        // The heartbeats must not wait behind this.
        let coordinator = Coordinator::of_group(&self.client, &self.config.group)?;
        let committed = coordinator.stable(assignment).await?;
        let mut consumer = self.client.consumer(self.config.consumer.clone());
        for (topic, partitions) in assignment {
            let (mut resumed, mut fresh) = (Vec::new(), Vec::new());
            for &index in partitions {
                match committed.get(&(topic.clone(), index)) {
                    Some(&offset) => resumed.push((index, offset)),
                    None => fresh.push(index),
                }
            }
            if !resumed.is_empty() {
                consumer.resume(topic, &resumed).await?;
            }
            if !fresh.is_empty() {
                consumer.assign(topic, &fresh, self.config.start).await?;
            }
        }
        Ok((consumer, committed))
    }

    /// They go on during a rebalance, which keeps the session alive while the caller finishes.
    async fn send_heartbeats(
        &self,
        membership: &Membership,
        revoke: &watch::Sender<bool>,
    ) -> Result<Infallible> {
        let request = &message!(HeartbeatRequest {
            group_id: self.config.group.as_str().into(),
            generation_id: membership.generation,
            member_id: membership.member_id.as_str().into(),
        });
        let send = |connection: Connection| async move {
            self.coordinator.check(&connection, connection.send(request).await?.error_code)
        };
        loop {
            sleep(self.config.heartbeat_interval()).await;
            match self.patiently(|| self.coordinator.once(send)).await {
                Err(error) if ends_generation(&error) => drop(revoke.send_replace(true)),
                sent => sent?,
            }
        }
    }

    /// Only the leader can notice that there are more partitions than it shared out.
    async fn watch_topics(
        &self,
        shared_out: &BTreeMap<String, usize>,
        revoke: &watch::Sender<bool>,
    ) -> Infallible {
        loop {
            sleep(self.config.heartbeat_interval()).await;
            // The fetches meet the same trouble, and report it.
            let counts = self.partition_counts(shared_out.keys()).await.unwrap_or_default();
            if counts.iter().any(|(topic, count)| Some(count) > shared_out.get(topic)) {
                revoke.send_replace(true);
            }
        }
    }

    /// Repeats `attempt` until it has failed for the outage timeout. It is never cut off, since a
    /// join rightly waits for the slowest member.
    pub(super) async fn patiently<T, F: Future<Output = Result<T>>>(
        &self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        let (mut since, mut failures, mut warned) = (None, 0, false);
        loop {
            let error = match attempt().await {
                Err(error) if error.is_retriable() => error,
                result => return result,
            };
            let already = match &error {
                Error::TimedOut { after, .. } => *after,
                _ => Default::default(),
            };
            let waited = since.get_or_insert_with(Instant::now).elapsed().saturating_add(already);
            if let Some(limit) = self.config.consumer.outage_timeout.filter(|&it| waited >= it) {
                return Err(error.timed_out(limit));
            }
            if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
                tracing::warn!("still trying: {error}");
            }
            tracing::debug!("retrying: {error}");
            sleep(backoff(failures)).await;
            failures = failures.saturating_add(1);
        }
    }
}

/// Whether the coordinator says that the member must join again.
pub(crate) fn ends_generation(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(
            ErrorCode::REBALANCE_IN_PROGRESS
                | ErrorCode::ILLEGAL_GENERATION
                | ErrorCode::UNKNOWN_MEMBER_ID
        )
    )
}
