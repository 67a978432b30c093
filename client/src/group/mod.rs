//! The consumer that shares topics with the other members of a group, on the classic protocol.
//!
//! Invariant: a commit covers only records that the caller has been given, and is made in the
//! generation in which they were read, so the coordinator refuses it once they are another's.

mod assignor;
mod commits;
mod config;
mod join;
mod member;

use std::sync::Arc;

use larch_protocol::wire::LeaveGroupRequest;
use larch_protocol::{ErrorCode, message};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub use self::assignor::Assignment;
pub(crate) use self::assignor::{CONSUMER, assignment_of, decode_assignment};
pub use self::commits::Offsets;
pub(crate) use self::commits::{Membership, by_topic};
pub use self::config::GroupConfig;
pub(crate) use self::member::ends_generation;
use self::member::{Member, Term};
use crate::coordinator::Coordinator;
use crate::{Client, Connection, ConsumedRecord, Error, Result};

/// What a [`GroupConsumer`] gives its caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupEvent {
    /// The member now has these partitions, and no others.
    Assigned(Assignment),
    /// A record of one of them.
    Record(ConsumedRecord),
    /// The member gives all of them up at the next call of `next`. Now is the last moment to
    /// commit, and the rest of the group is waiting.
    Revoking,
}

/// Reads its share of a group's partitions, from the offsets that the group has committed.
///
/// Heartbeats go out in the background, and nothing is committed unasked. A consumer that is
/// dropped without [`GroupConsumer::close`] keeps its partitions for its session timeout.
///
/// ```no_run
/// # async fn run(client: larch_client::Client) -> larch_client::Result<()> {
/// use larch_client::{GroupConfig, GroupEvent};
///
/// let mut consumer = client.group_consumer(GroupConfig::new("billing", ["orders"])).await?;
/// while let Some(event) = consumer.next().await? {
///     if let GroupEvent::Record(record) = event {
///         println!("{:?}", record.value);
///     }
///     consumer.commit().await?;
/// }
/// consumer.close().await
/// # }
/// ```
#[derive(Debug)]
pub struct GroupConsumer {
    coordinator: Coordinator,
    stop_at_end: bool,
    member_id: Arc<Mutex<String>>,
    /// The one task, which ends when this is dropped.
    member: JoinSet<()>,
    terms: mpsc::Receiver<Result<Term>>,
    term: Option<Term>,
    /// Whether the caller has had this term's [`GroupEvent::Revoking`].
    revoking: bool,
    /// Whether the caller has records of this term whose offsets no transaction has been given.
    unsent: bool,
    /// Whether an earlier term ended so. What was made of those records must not be committed.
    stranded: bool,
    failure: Option<Error>,
}

impl GroupConsumer {
    pub(crate) async fn start(client: &Client, config: GroupConfig) -> Result<GroupConsumer> {
        let coordinator = Coordinator::of_group(client, &config.group)?;
        if config.topics.is_empty() {
            return Err(Error::Invalid("a group's member needs at least one topic".into()));
        }
        for topic in &config.topics {
            client.topic(topic).await?;
        }
        let (stop_at_end, member_id) = (config.consumer.stop_at_end, Arc::default());
        let joining =
            Coordinator::of_group(client, &config.group)?.allowing(config.rebalance_timeout);
        let (client, id) = (client.clone(), Arc::clone(&member_id));
        let ((sender, terms), mut member) = (mpsc::channel(1), JoinSet::new());
        member.spawn(Member { client, config, coordinator: joining, id }.run(sender));
        Ok(GroupConsumer {
            coordinator,
            stop_at_end,
            member_id,
            member,
            terms,
            term: None,
            revoking: false,
            unsent: false,
            stranded: false,
            failure: None,
        })
    }

    /// The next event. `None` comes only to a consumer that stops at the end, once it has read its
    /// partitions as far as they reached when they were assigned.
    ///
    /// An error of one partition is as for [`Consumer::next`](crate::Consumer::next). One that
    /// keeps the member out of its group comes again at every call. Cancelling loses nothing.
    pub async fn next(&mut self) -> Result<Option<GroupEvent>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        if std::mem::take(&mut self.revoking) {
            self.term = None;
            self.stranded |= std::mem::take(&mut self.unsent);
        }
        let Some(Term { consumer, revoked, .. }) = &mut self.term else {
            return self.next_term().await.map(Some);
        };
        let reading = async {
            match consumer.next().await? {
                None if !self.stop_at_end => std::future::pending().await,
                record => Ok(record.map(GroupEvent::Record)),
            }
        };
        tokio::select! {
            biased;
            // This also ends when the member's task has failed; the next call tells why.
            _ = revoked.wait_for(|&revoked| revoked) => {}
            read = reading => return read.inspect(|event| self.unsent |= event.is_some()),
        }
        self.revoking = true;
        Ok(Some(GroupEvent::Revoking))
    }

    /// The record that [`GroupConsumer::next`] would give without waiting, if there is one.
    pub fn next_fetched(&mut self) -> Result<Option<ConsumedRecord>> {
        match &mut self.term {
            Some(term) if !self.revoking && !*term.revoked.borrow() => {
                term.consumer.next_fetched().inspect(|record| self.unsent |= record.is_some())
            }
            _ => Ok(None),
        }
    }

    /// For each of the member's partitions, the offset after all that the caller has been given.
    pub fn positions(&self) -> Offsets {
        self.term.as_ref().map(|term| term.consumer.positions()).unwrap_or_default()
    }

    /// Commits all that the caller has been given. It sends nothing if that has been done.
    ///
    /// [`Error::PartitionsLost`] is no reason to stop: the member joins again.
    pub async fn commit(&mut self) -> Result<()> {
        self.commit_offsets(self.positions()).await
    }

    /// As [`GroupConsumer::commit`], for a caller whose work lags behind its reading: `offsets`
    /// are [`GroupConsumer::positions`] of an earlier moment, or any others in its partitions.
    pub async fn commit_offsets(&mut self, mut offsets: Offsets) -> Result<()> {
        let lost = || Error::PartitionsLost { group: self.coordinator.key.clone() };
        let Some(term) = &mut self.term else {
            return if offsets.is_empty() { Ok(()) } else { Err(lost()) };
        };
        let ours = |(topic, index): &(String, _)| {
            term.assignment.get(topic).is_some_and(|all| all.binary_search(index).is_ok())
        };
        if !offsets.keys().all(ours) {
            return Err(lost());
        }
        offsets.retain(|key, offset| term.committed.get(key) != Some(offset));
        if offsets.is_empty() {
            return Ok(());
        }
        // If the answer never comes, either offset may be the stored one.
        term.committed.retain(|key, _| !offsets.contains_key(key));
        let stored = self.coordinator.commit(&term.membership, &offsets).await;
        stored.map_err(|error| if ends_generation(&error) { lost() } else { error })?;
        term.committed.extend(offsets);
        Ok(())
    }

    /// Goes back to the group's offsets, or where it has none, to where the reading began. Call it
    /// after a transaction has aborted, so that its input is read again. After an error, repeat it.
    pub async fn rewind(&mut self) -> Result<()> {
        if let Some(term) = &mut self.term {
            term.committed = self.coordinator.stable(&term.assignment).await?;
            for (topic, partitions) in &term.assignment {
                let start = |&index| {
                    let key = (topic.clone(), index);
                    Some((index, *term.committed.get(&key).or(term.starts.get(&key))?))
                };
                let starts = Vec::from_iter(partitions.iter().filter_map(start));
                term.consumer.resume(topic, &starts).await?;
            }
        }
        (self.unsent, self.stranded) = (false, false);
        Ok(())
    }

    pub(crate) fn group(&self) -> &str {
        &self.coordinator.key
    }

    /// The positions for a transaction to commit, and the generation in which they were reached.
    pub(crate) fn hand_over(&mut self) -> Result<(Membership, Offsets)> {
        let Some(term) = self.term.as_mut().filter(|_| !self.stranded) else {
            return Err(Error::PartitionsLost { group: self.coordinator.key.clone() });
        };
        self.unsent = false;
        term.committed.clear();
        Ok((term.membership.clone(), term.consumer.positions()))
    }

    /// Leaves the group, so that the others take its partitions at once. It commits nothing.
    pub async fn close(mut self) -> Result<()> {
        self.member.shutdown().await;
        let (coordinator, member_id) = (&self.coordinator, self.member_id.lock().clone());
        if member_id.is_empty() {
            return Ok(());
        }
        let (group_id, member_id) = (coordinator.key.as_str().into(), member_id.as_str().into());
        let request = &message!(LeaveGroupRequest { group_id, member_id });
        let leave = |connection: Connection| async move {
            // Later versions only remove several members at once.
            match ErrorCode(connection.send_up_to(request, 2).await?.error_code) {
                ErrorCode::UNKNOWN_MEMBER_ID => Ok(()),
                code => coordinator.check(&connection, code.0),
            }
        };
        coordinator.ask(leave).await
    }

    async fn next_term(&mut self) -> Result<GroupEvent> {
        let term = self.terms.recv().await.unwrap_or(Err(Error::Closed));
        let term = term.inspect_err(|error| self.failure = Some(error.clone()))?;
        Ok(GroupEvent::Assigned(self.term.insert(term).assignment.clone()))
    }
}
