//! The producer: `send` fills batches, and a task of its own delivers them.
//!
//! Invariant: every record that `send` accepts gets exactly one result, within the delivery
//! timeout, and the records that await one fit in the configured memory.

mod accumulator;
mod batch;
mod config;
mod delivery;
mod driver;
mod record;
mod request;
mod sequencer;
mod session;
mod transaction;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinHandle;

use self::accumulator::Accumulator;
pub use self::config::{Acks, ProducerConfig, TransactionConfig};
pub use self::delivery::{Ack, Delivery, DeliveryError};
use self::driver::Driver;
pub use self::record::{Record, partition_for_key};
use self::sequencer::Identity;
use self::session::Session;
pub(crate) use self::session::take_over;
pub use self::transaction::{CommitError, Transaction, TransactionalProducer};
use crate::client::missing_is_final;
use crate::metadata::check_name;
use crate::retry::retry;
use crate::{Client, Error, Result, Topic};

/// Apache Kafka calls a topic unknown while it creates it, and also when it will not. Only time
/// tells the two apart.
const CREATION_MAX: Duration = Duration::from_secs(10);

/// Sends records in batches, and retries them across reconnects and leader changes.
///
/// The records of a partition are stored in the order of their `send` calls. With the default
/// [`Acks::All`] none is stored twice. Tasks can share a producer in an [`Arc`]. Dropping it lets
/// the waiting records go on in the background, for as long as the runtime lives.
#[derive(Debug)]
pub struct Producer {
    shared: Arc<Shared>,
    settled: watch::Receiver<u64>,
    driver: JoinHandle<Result<()>>,
}

#[derive(Debug)]
struct Shared {
    client: Client,
    config: ProducerConfig,
    /// Present if the records belong to transactions.
    session: Option<Arc<Session>>,
    accumulator: Mutex<Accumulator>,
    memory: Arc<Semaphore>,
    wake: Notify,
}

impl Producer {
    pub(crate) async fn start(client: Client, config: ProducerConfig) -> Result<Producer> {
        let identity = match config.acks {
            Acks::All => Some(request::new_identity(&client).await?),
            Acks::Leader | Acks::None => None,
        };
        Ok(Producer::spawn(client, config, identity, None))
    }

    fn spawn(
        client: Client,
        config: ProducerConfig,
        identity: Option<Identity>,
        session: Option<Arc<Session>>,
    ) -> Producer {
        let memory = Arc::new(Semaphore::new(config.memory_bytes as usize));
        let (accumulator, wake) = Default::default();
        let shared = Arc::new(Shared { client, config, session, accumulator, memory, wake });
        let (progress, settled) = watch::channel(0);
        let driver = tokio::spawn(Driver::new(shared.clone(), identity, progress).run());
        Producer { shared, settled, driver }
    }

    /// Queues a record, and returns the future of its result.
    ///
    /// This waits while the producer's memory is full, and for the first look-up of a topic.
    /// After an error, or if the call is cancelled, the record has not been queued.
    pub async fn send(&self, record: Record<'_>) -> Result<Delivery> {
        let Shared { config, accumulator, wake, memory, .. } = &*self.shared;
        let (bytes, limit) = (record.size_bytes(), config.memory_bytes.min(i32::MAX as u32 / 2));
        let permits =
            u32::try_from(bytes).ok().filter(|&bytes| bytes <= limit).ok_or_else(|| {
                Error::Invalid(format!(
                    "a record of {bytes} bytes exceeds the producer's {limit}; send smaller records"
                ))
            })?;
        let room = memory.clone().acquire_many_owned(permits);
        let mut memory = room.await.map_err(|_| Error::Closed)?;
        loop {
            let appended = accumulator.lock().append(&record, memory, config.batch_bytes);
            match appended {
                Ok((delivery, opened)) => {
                    if opened {
                        wake.notify_one();
                    }
                    return Ok(delivery);
                }
                Err(unused) => memory = unused,
            }
            let topic = self.topic(record.topic).await?;
            record.partition.map(|named| topic.partition(named)).transpose()?;
        }
    }

    /// Looks a topic up as `send` does, creating it if the config and the cluster allow that.
    pub async fn topic(&self, name: &str) -> Result<Topic> {
        let Shared { client, config, accumulator, .. } = &*self.shared;
        check_name(name)?;
        let topic = if config.auto_create {
            let limit = client.config().timeout.min(config.delivery_timeout);
            let (names, started) = ([name.to_owned()], Instant::now());
            let creating = || async {
                let topic = client.metadata(Some(&names), true).await?.topic(name);
                let overdue = started.elapsed() >= CREATION_MAX.min(limit / 2);
                topic.map_err(|error| if overdue { missing_is_final(error, name) } else { error })
            };
            retry(limit, client.label(), creating).await?
        } else {
            client.topic(name).await?
        };
        accumulator.lock().learn(&topic);
        Ok(topic)
    }

    /// Sends what is queued without lingering, and waits until all of it has a result. The
    /// results themselves are in each record's [`Delivery`].
    pub async fn flush(&self) {
        let queued = {
            let mut accumulator = self.shared.accumulator.lock();
            accumulator.close_where(|_, _| true);
            accumulator.next_serial()
        };
        self.shared.wake.notify_one();
        // If the task is gone, so are the batches.
        let _ = self.settled.clone().wait_for(|&settled| settled >= queued).await;
    }

    /// Flushes, then ends the producer's task and connections. With [`Acks::None`] this also
    /// waits until the brokers have read every record, and fails if one of them hung up.
    pub async fn close(mut self) -> Result<()> {
        self.end();
        (&mut self.driver).await.map_err(|_| Error::Closed)?
    }

    /// Whether every record has its result.
    fn is_settled(&self) -> bool {
        let queued = self.shared.accumulator.lock().next_serial();
        *self.settled.borrow() >= queued
    }

    fn end(&self) {
        self.shared.accumulator.lock().ended = true;
        self.shared.wake.notify_one();
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.end();
    }
}
