//! Transactions: records and offsets that count together or not at all.
//!
//! Invariant: a commit is asked for only once every part of its transaction is acknowledged, and a
//! transaction begins only under an epoch of which no request can still be on its way. A new epoch
//! gets a new [`Producer`], so nothing of the old one's sequences survives.

use std::sync::Arc;

use super::session::{Session, take_over};
use super::{Acks, Delivery, Producer, Record, TransactionConfig};
use crate::coordinator::Coordinator;
use crate::group::Membership;
use crate::{Client, Error, GroupConsumer, Offsets, Result};

/// Writes in transactions, one at a time. After [`Error::Fenced`] every call fails with it.
///
/// ```no_run
/// # async fn run(client: larch_client::Client) -> Result<(), Box<dyn std::error::Error>> {
/// use larch_client::{Record, TransactionConfig};
///
/// let mut producer = client.transactional_producer(TransactionConfig::new("till-1")).await?;
/// let transaction = producer.begin().await?;
/// transaction.send(Record::to("orders").value("paid")).await?;
/// transaction.send(Record::to("parcels").value("due")).await?;
/// transaction.commit().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct TransactionalProducer {
    client: Client,
    config: TransactionConfig,
    session: Arc<Session>,
    producer: Producer,
    /// The coordinator of the last group whose offsets were sent.
    group: Option<Coordinator>,
    /// Whether offsets are being sent, or were when the call was cancelled.
    sending_offsets: bool,
    /// Whether a commit has begun and has no outcome yet.
    committing: bool,
    fenced: bool,
}

/// An open transaction. One that is dropped is aborted by its producer's next `begin` or `close`.
#[derive(Debug)]
#[must_use = "a transaction counts only once it is committed"]
pub struct Transaction<'a>(&'a mut TransactionalProducer);

/// Why a commit was not confirmed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CommitError {
    /// No part of the transaction counts, or ever will. Unless the cause is [`Error::Fenced`], the
    /// producer can begin the next one.
    #[error("not committed: {0}")]
    Failed(Error),
    /// All of it counts or none, and [`TransactionalProducer::commit_again`] finds out which. After
    /// [`Error::Fenced`] only what was written can tell, such as the group's offsets.
    #[error("perhaps committed: {0}")]
    Unknown(Error),
}

impl CommitError {
    /// What went wrong.
    pub fn cause(&self) -> &Error {
        let (CommitError::Failed(cause) | CommitError::Unknown(cause)) = self;
        cause
    }
}

impl Transaction<'_> {
    /// As [`Producer::send`]. The [`Delivery`] need not be awaited: a record that fails, here or
    /// later, fails the commit and every further `send`.
    pub async fn send(&self, record: Record<'_>) -> Result<Delivery> {
        let TransactionalProducer { session, producer, .. } = &*self.0;
        if let Some(cause) = session.failure() {
            return Err(cause.clone());
        }
        producer.send(record).await.map_err(|cause| session.fail(cause))
    }

    /// Has the transaction commit all that `consumer` has given its caller. If the transaction does
    /// not commit, [`GroupConsumer::rewind`] must follow.
    ///
    /// It fails with [`Error::PartitionsLost`] if some of those records are of partitions that the
    /// member has given up or lost since (KIP-447). Any error fails the commit.
    pub async fn send_offsets(&mut self, consumer: &mut GroupConsumer) -> Result<()> {
        let (membership, offsets) = consumer.hand_over().map_err(|it| self.0.session.fail(it))?;
        self.0.send_offsets(consumer.group(), &membership, &offsets).await
    }

    /// As [`Transaction::send_offsets`], for a caller that assigns partitions itself. Only the
    /// transactional id then keeps two of them from committing the same input.
    pub async fn set_offsets(&mut self, group: &str, offsets: &Offsets) -> Result<()> {
        self.0.send_offsets(group, &Membership::NONE, offsets).await
    }

    /// Waits for every record, then commits. A transaction that cannot commit is aborted. If the
    /// call is cancelled, its outcome is unknown.
    pub async fn commit(self) -> Result<(), CommitError> {
        self.0.committing = true;
        self.0.commit_again().await
    }

    /// Aborts, without sending the records that still wait. Even after an error the transaction
    /// never commits, and the next `begin` finishes the work.
    pub async fn abort(self) -> Result<()> {
        self.0.recover().await
    }
}

impl TransactionalProducer {
    pub(crate) async fn start(client: &Client, mut config: TransactionConfig) -> Result<Self> {
        if config.producer.acks != Acks::All {
            return Err(Error::Invalid("transactions need acks=all; leave the default".into()));
        }
        config.producer.delivery_timeout = config.producer.delivery_timeout.min(config.timeout);
        let coordinator = Arc::new(Coordinator::of_transactions(client, &config.id)?);
        let identity = take_over(&coordinator, config.timeout, None).await?;
        let (session, producer) = equip(client, &config, Session::new(coordinator, identity));
        Ok(TransactionalProducer {
            client: client.clone(),
            config,
            session,
            producer,
            group: None,
            sending_offsets: false,
            committing: false,
            fenced: false,
        })
    }

    /// Opens a transaction. Its timeout runs from its first record or offset.
    pub async fn begin(&mut self) -> Result<Transaction<'_>> {
        self.check_decided()?;
        self.recover().await?;
        Ok(Transaction(self))
    }

    /// Repeats a commit whose outcome is unknown. Until it has one, no transaction can begin.
    pub async fn commit_again(&mut self) -> Result<(), CommitError> {
        if !self.committing {
            let cause = Error::Invalid("no commit awaits its outcome; begin a transaction".into());
            return Err(CommitError::Failed(cause));
        }
        self.producer.flush().await;
        if self.sending_offsets {
            let why = "the sending of offsets was cancelled; await it before the commit";
            self.session.fail(Error::Invalid(why.into()));
        }
        let ended = match self.session.failure() {
            Some(cause) => Err(cause.clone()),
            None => self.session.end(true).await,
        };
        let Err(cause) = self.noting(ended) else {
            self.committing = false;
            return Ok(());
        };
        if self.session.may_have_committed() {
            return Err(CommitError::Unknown(cause));
        }
        let cause = self.session.fail(cause);
        let recovered = self.recover().await;
        self.committing = false;
        Err(CommitError::Failed(recovered.err().filter(|_| self.fenced).unwrap_or(cause)))
    }

    /// Aborts a transaction that was dropped, and ends the producer. Without this, readers wait
    /// behind such a transaction until it times out or the id has a new producer.
    pub async fn close(mut self) -> Result<()> {
        self.check_decided()?;
        self.abort().await?;
        self.producer.close().await
    }

    async fn send_offsets(&mut self, name: &str, by: &Membership, offsets: &Offsets) -> Result<()> {
        if let Some(cause) = self.session.failure() {
            return Err(cause.clone());
        }
        if offsets.is_empty() {
            return Ok(());
        }
        let group = match self.group.take().filter(|group| group.key == name) {
            Some(group) => group,
            None => {
                Coordinator::of_group(&self.client, name).map_err(|it| self.session.fail(it))?
            }
        };
        let was_cancelled = std::mem::replace(&mut self.sending_offsets, true);
        let sent = self.session.add_offsets(self.group.insert(group), by, offsets).await;
        self.sending_offsets = was_cancelled;
        sent.map_err(|cause| self.session.fail(cause))
    }

    /// Aborts what is open and takes a new epoch, unless nothing is left of the last transaction.
    async fn recover(&mut self) -> Result<()> {
        // A batch fails its session before it counts as settled.
        if self.producer.is_settled() && self.session.is_clean() && !self.sending_offsets {
            return Ok(());
        }
        // The abort comes first, since its answer tells a fenced producer from the id's owner.
        self.abort().await?;
        let Session { coordinator, identity, .. } = &*self.session;
        let coordinator = coordinator.clone();
        let identity = take_over(&coordinator, self.config.timeout, Some(*identity)).await;
        let session = Session::new(coordinator, self.noting(identity)?);
        (self.session, self.producer) = equip(&self.client, &self.config, session);
        self.sending_offsets = false;
        Ok(())
    }

    async fn abort(&mut self) -> Result<()> {
        let cause = self.session.fail(Error::Aborted);
        self.producer.flush().await;
        let ended = match cause {
            Error::Fenced { .. } => Err(cause),
            _ => self.session.end(false).await,
        };
        self.noting(ended)
    }

    fn check_decided(&self) -> Result<()> {
        let id = || self.config.id.clone();
        match (self.fenced, self.committing) {
            (true, _) => Err(Error::Fenced { id: id() }),
            (false, true) => Err(Error::CommitUndecided { id: id() }),
            (false, false) => Ok(()),
        }
    }

    fn noting<T>(&mut self, result: Result<T>) -> Result<T> {
        self.fenced |= matches!(result, Err(Error::Fenced { .. }));
        result
    }
}

fn equip(
    client: &Client,
    config: &TransactionConfig,
    session: Session,
) -> (Arc<Session>, Producer) {
    let (identity, session) = (Some(session.identity), Arc::new(session));
    let (client, config) = (client.clone(), config.producer.clone());
    (session.clone(), Producer::spawn(client, config, identity, Some(session)))
}
