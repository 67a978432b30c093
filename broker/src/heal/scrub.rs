//! Runs a directory's scrubber: when a pass is due or asked for, at its rate, and behind clients.

use std::sync::Arc;
use std::time::Duration;

use larch_protocol::admin::Scrub;
use larch_protocol::{message, now_ms};
use larch_storage::Scrubber;
use larch_storage::workers::Lane;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::broker::Broker;
use crate::dirs::{DirRun, Offline};
use crate::pace::Pace;
use crate::replica;

/// A directory that has never been scrubbed gets this long to settle after its opening.
const FIRST_PASS_AFTER: Duration = Duration::from_secs(60);
/// While clients read from the disk a step waits, but so that a pass still ends, not for ever.
const YIELD_FOR: Duration = Duration::from_millis(20);
const YIELDS_MAX: usize = 10;
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The clock may be set meanwhile.
const SLEEP_MAX: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub(super) struct Scrubbing {
    state: Mutex<State>,
    asked: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Whether a new pass has been asked for, and has not begun.
    is_wanted: bool,
    read_bytes: Option<u64>,
    finished_ms: Option<i64>,
}

/// Has a new pass begun, in the place of any that is running.
pub fn scrub_now(run: &DirRun) {
    let Scrubbing { state, asked } = &run.healing.scrubbing;
    state.lock().is_wanted = true;
    asked.notify_one();
}

pub fn scrub_status(run: &DirRun) -> Scrub {
    let total_bytes = run.dir.logs().iter().map(|log| log.size_bytes()).sum();
    let State { is_wanted, read_bytes, finished_ms } = *run.healing.scrubbing.state.lock();
    let running = is_wanted || read_bytes.is_some();
    let read_bytes = read_bytes.filter(|_| !is_wanted).unwrap_or(0);
    message!(Scrub { running, read_bytes, total_bytes, finished_ms })
}

/// Ends when the directory goes offline.
pub async fn scrub(broker: &Broker, run: &Arc<DirRun>) -> Result<(), Offline> {
    let (health, opened) = (&broker.config.health, Instant::now());
    // A pass goes by the logs that are open.
    let _or_some_never_will = timeout(FIRST_PASS_AFTER, replica::settled(broker, |_| true)).await;
    let mut scrubber = loop {
        let held = run.clone();
        match run.on(Lane::Scrub, move || held.witness().heard(Scrubber::open(&held.dir))).await? {
            Ok(scrubber) => break scrubber,
            Err(_) => sleep(RETRY_AFTER).await,
        }
    };
    let (Scrubbing { state, asked }, root) = (&run.healing.scrubbing, run.dir.root());
    let (pace, scrubbed) = (Pace::new(health.scrub_rate.0), broker.metrics.scrubbed_bytes(root));
    loop {
        let due_in =
            health.scrub_interval.0.map_or(SLEEP_MAX, |every| match scrubber.finished_ms() {
                Some(then) => every.saturating_sub(Duration::from_millis(now_ms().abs_diff(then))),
                None => every.min(FIRST_PASS_AFTER).saturating_sub(opened.elapsed()),
            });
        {
            let mut state = state.lock();
            if state.is_wanted || (due_in.is_zero() && scrubber.read_bytes().is_none()) {
                scrubber.begin();
            }
            let (read_bytes, finished_ms) = (scrubber.read_bytes(), scrubber.finished_ms());
            *state = State { is_wanted: false, read_bytes, finished_ms };
        }
        let Some(read_before) = scrubber.read_bytes() else {
            let _or_due = timeout(due_in.min(SLEEP_MAX), asked.notified()).await;
            continue;
        };

        for _ in (0..YIELDS_MAX).take_while(|_| run.is_reading()) {
            sleep(YIELD_FOR).await;
        }
        let held = run.clone();
        let stepped;
        let step = move || (held.witness().heard(scrubber.step(&held.dir, now_ms())), scrubber);
        (stepped, scrubber) = run.on(Lane::Scrub, step).await?;
        match stepped {
            _ if scrubber.read_bytes().is_none() => {
                tracing::info!(dir = %root.display(), bytes = read_before, "scrubbed all of it");
            }
            Ok(0) => {}
            Ok(bytes) => {
                scrubbed.inc_by(bytes);
                let _or_asked_anew = timeout_at(pace.book(bytes as usize), asked.notified()).await;
            }
            Err(_) => sleep(RETRY_AFTER).await,
        }
    }
}
