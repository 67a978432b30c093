//! What the status page shows: the metadata, and a report from each broker on what only it knows.
//!
//! Invariant: however many people look, a broker makes one report and asks the others once in each
//! [`FRESH_FOR`], and a broker that is away delays nobody by more than a deadline.

mod cached;
mod events;
mod exchange;
mod history;
mod picture;
mod report;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::MissedTickBehavior;

pub use events::{Event, Tone};
pub use exchange::answer;
pub use history::{Rates, SAMPLE_EVERY, SAMPLES};
pub use picture::*;
pub use report::{Latency, Report};

use crate::broker::Broker;
use cached::Cached;
use events::Events;
use history::History;

const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long the other brokers, and the controller, have to answer.
const DEADLINE: Duration = Duration::from_millis(1500);

/// What a broker keeps for the status page, its own or another's.
#[derive(Default)]
pub struct Board {
    history: Mutex<History>,
    events: Mutex<Events>,
    report: Cached<Report>,
    picture: Cached<Picture>,
}

/// Takes samples and notes events, for ever.
pub async fn run(broker: Arc<Broker>) {
    let sample = async {
        let mut ticks = tokio::time::interval(SAMPLE_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            broker.status.history.lock().sample(&broker);
        }
    };
    let note = async {
        if broker.config.http.is_some() {
            events::watch(&broker).await;
        }
    };
    tokio::join!(sample, note);
}

/// The whole cluster, as it was a moment ago.
pub async fn picture(broker: &Arc<Broker>) -> Arc<Picture> {
    broker.status.picture.get(FRESH_FOR, || survey(broker.clone())).await
}

async fn own_report(broker: &Arc<Broker>) -> Arc<Report> {
    broker.status.report.get(FRESH_FOR, || report::make(broker.clone())).await
}

/// What a broker knows, this one or another. `None` if it is fenced, or does not answer in time.
pub async fn report_of(broker: &Arc<Broker>, of: &larch_controller::Broker) -> Option<Arc<Report>> {
    match of.id == broker.node() {
        true => Some(own_report(broker).await),
        false => exchange::ask(broker, of).await.map(Arc::new),
    }
}

async fn survey(broker: Arc<Broker>) -> Picture {
    let image = broker.image();
    let reports =
        join_all(image.brokers().map(async |it| Some((it.id, report_of(&broker, it).await?))));
    let (reports, quorum) = tokio::join!(reports, broker.controller.quorum(DEADLINE));
    let reports = reports.into_iter().flatten().collect();
    off_runtime(move || Picture::new(&broker, reports, quorum.ok())).await
}

/// For work that looks at every partition.
async fn off_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    cached::outcome(tokio::task::spawn_blocking(work)).await
}
