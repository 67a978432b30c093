//! Carries what replicas' state machines say: to leaders, to followers and to the controller.
//!
//! A follower keeps one connection to each directory of each leader, whatever the number of
//! partitions. Positions go one way and answers the other, neither waiting for the other, and only
//! for partitions that have changed. So an idle partition costs no task, timer or message.

mod feed;
mod fetcher;
mod ledger;
mod throttle;
mod updates;
pub mod wire;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub use feed::serve;

use crate::broker::Broker;
use crate::replica::Seat;
use crate::replica::machine::{Machine, Timing};

const TICK: Duration = Duration::from_millis(20);
/// More than one machine could ever use.
const SERIALS: u64 = 1 << 40;

/// Where the machines leave what they want sent.
pub struct Hub {
    pub timing: Timing,
    pub fetchers: fetcher::Fetchers,
    pub feeds: feed::Feeds,
    pub updates: updates::Updates,
    /// Sent after each round of changes to what this broker holds and leads.
    pub progress: watch::Sender<()>,
    debts: throttle::Debts,
    restless: Mutex<Vec<Weak<Seat>>>,
    any_restless: Notify,
    machines: AtomicU64,
}

impl Hub {
    pub fn new(timing: Timing) -> Arc<Hub> {
        Arc::new(Hub {
            timing,
            fetchers: Default::default(),
            feeds: Default::default(),
            updates: Default::default(),
            progress: Default::default(),
            debts: Default::default(),
            restless: Mutex::default(),
            any_restless: Notify::new(),
            machines: 0.into(),
        })
    }

    pub fn new_machine(&self) -> Machine {
        // Only two machines of one partition within one leader epoch are ever compared.
        let first_serial = (self.machines.fetch_add(1, Relaxed) % (u64::MAX / SERIALS)) * SERIALS;
        Machine::new(self.timing, first_serial, Instant::now())
    }

    pub fn tick_soon(&self, seat: &Arc<Seat>) {
        self.restless.lock().push(Arc::downgrade(seat));
        self.any_restless.notify_one();
    }

    async fn tick(&self) {
        loop {
            self.any_restless.notified().await;
            tokio::time::sleep(TICK).await;
            let seats = std::mem::take(&mut *self.restless.lock());
            for seat in seats.iter().filter_map(Weak::upgrade) {
                seat.tick();
                tokio::task::coop::consume_budget().await;
            }
        }
    }

    /// Both ends of a connection say something this often, and hang up after a few such spans
    /// without a word.
    fn ping_every(&self) -> Duration {
        self.timing.session_timeout / 2
    }

    fn silence_max(&self) -> Duration {
        self.timing.session_timeout * 2
    }
}

/// Runs for ever.
pub async fn run(broker: Arc<Broker>) {
    let follow = async {
        if let Some(dialer) = broker.dialer.clone() {
            fetcher::run_all(&broker, dialer).await;
        }
    };
    tokio::join!(broker.replicas.hub.tick(), updates::propose(&broker), follow);
}
