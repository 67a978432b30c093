//! Where the records come from: partitions of the user's choice, or those that a group assigns.

use std::collections::BTreeSet;
use std::time::Duration;

use larch_client::{
    Client, ConsumedRecord, Consumer, ConsumerConfig, Error, GroupConfig, GroupConsumer, GroupEvent,
};
use tokio::time::{Instant, timeout_at};

use crate::Args;

/// A member that is killed repeats about this much of its output.
const COMMIT_EVERY: Duration = Duration::from_secs(1);

pub enum Source {
    Alone(Box<Consumer>),
    Group(Box<Member>),
}

pub struct Member {
    consumer: GroupConsumer,
    commit_at: Instant,
    /// Whether it waits for its coordinator however long that takes.
    patient: bool,
}

impl Source {
    pub async fn open(
        client: &Client,
        args: &Args,
        config: ConsumerConfig,
    ) -> Result<Source, Error> {
        if let Some(group) = &args.group {
            let config = GroupConfig::new(group, &args.topics).consumer(config).start(args.offset);
            let consumer = client.group_consumer(config).await?;
            let (commit_at, patient) = (Instant::now() + COMMIT_EVERY, args.is_patient());
            return Ok(Source::Group(Box::new(Member { consumer, commit_at, patient })));
        }
        let mut consumer = client.consumer(config);
        for topic in BTreeSet::from_iter(&args.topics) {
            match &args.partitions[..] {
                [] => consumer.assign_topic(topic, args.offset).await?,
                some => consumer.assign(topic, some, args.offset).await?,
            }
        }
        Ok(Source::Alone(Box::new(consumer)))
    }

    /// A record that needs no waiting for.
    pub fn next_fetched(&mut self) -> Result<Option<ConsumedRecord>, Error> {
        match self {
            Source::Alone(consumer) => consumer.next_fetched(),
            Source::Group(member) => member.consumer.next_fetched(),
        }
    }

    /// The next record, or `None` at the end. Every record before it must have been written out,
    /// since this may commit them.
    pub async fn commit_and_wait(&mut self) -> Result<Option<ConsumedRecord>, Error> {
        match self {
            Source::Alone(consumer) => consumer.next().await,
            Source::Group(member) => member.next().await,
        }
    }

    /// Leaves the group, after a last commit if every record was `delivered`.
    pub async fn close(self, delivered: bool) -> Result<(), Error> {
        let Source::Group(mut member) = self else { return Ok(()) };
        let committed = if delivered { member.consumer.commit().await } else { Ok(()) };
        if !committed.as_ref().is_err_and(Error::is_retriable)
            && let Err(cause) = member.consumer.close().await
        {
            tracing::warn!("the group will wait for this member's session to end: {cause}");
        }
        committed
    }
}

impl Member {
    async fn next(&mut self) -> Result<Option<ConsumedRecord>, Error> {
        loop {
            if Instant::now() >= self.commit_at {
                self.commit().await?;
            }
            let Ok(event) = timeout_at(self.commit_at, self.consumer.next()).await else {
                continue;
            };
            match event? {
                Some(GroupEvent::Record(record)) => return Ok(Some(record)),
                Some(GroupEvent::Revoking) => self.commit().await?,
                Some(GroupEvent::Assigned(_)) => self.commit_at = Instant::now() + COMMIT_EVERY,
                None => return Ok(None),
            }
        }
    }

    async fn commit(&mut self) -> Result<(), Error> {
        let committed = self.consumer.commit().await;
        self.commit_at = Instant::now() + COMMIT_EVERY;
        match committed {
            Err(error @ Error::PartitionsLost { .. }) => tracing::warn!("{error}"),
            Err(error) if self.patient && error.is_retriable() => {
                tracing::warn!("still trying to commit: {error}");
            }
            committed => committed?,
        }
        Ok(())
    }
}
