//! This broker's counters over the last minutes, from which rates and latencies follow.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use larch_storage::workers::Timing;
use serde::{Deserialize, Serialize};

use super::Latency;
use crate::broker::Broker;
use crate::dirs::DirRun;
use crate::metrics::TIMED;

pub const SAMPLE_EVERY: Duration = Duration::from_secs(2);
/// How many rates a chart has.
pub const SAMPLES: usize = 150;
const LATENCY_OVER: Duration = Duration::from_secs(60);

/// For each second: bytes of batches admitted, bytes of batches sent, and requests.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rates(pub [f32; 3]);

pub struct History {
    began: Instant,
    /// The newest first.
    samples: VecDeque<Sample>,
}

struct Sample {
    at: Instant,
    counts: [u64; 3],
    timings: Vec<(Weak<DirRun>, [Timing; 3])>,
}

impl Default for History {
    fn default() -> Self {
        History { began: Instant::now(), samples: VecDeque::new() }
    }
}

impl History {
    pub fn sample(&mut self, broker: &Broker) {
        let dirs = broker.dirs.all();
        let runs = dirs.iter().flat_map(|dir| &dir.run);
        let timings = runs.map(|run| (Arc::downgrade(run), timings(run))).collect();
        self.samples.truncate(SAMPLES);
        let counts = broker.metrics.traffic();
        self.samples.push_front(Sample { at: Instant::now(), counts, timings });
    }

    pub fn uptime(&self) -> Duration {
        self.began.elapsed()
    }

    /// The newest first, so that brokers' rates line up without their clocks.
    pub fn rates(&self) -> Vec<Rates> {
        let between = |(new, old): (&Sample, &Sample)| {
            let seconds = (new.at - old.at).as_secs_f32();
            Rates(std::array::from_fn(|n| (new.counts[n] - old.counts[n]) as f32 / seconds))
        };
        self.samples.iter().zip(self.samples.iter().skip(1)).map(between).collect()
    }

    /// Over the last minute, or since the directory was opened if that is less.
    pub fn latency(&self, run: &Arc<DirRun>) -> Latency {
        let then = self.samples.iter().find(|sample| sample.at.elapsed() >= LATENCY_OVER);
        let mut then = then.iter().flat_map(|sample| &sample.timings);
        let then = then.find(|(of, _)| of.as_ptr() == Arc::as_ptr(run));
        let (then, now) = (then.map(|it| it.1).unwrap_or_default(), timings(run));
        let mean = |n: usize| {
            let calls = now[n].calls - then[n].calls;
            (calls > 0).then(|| (now[n].spent - then[n].spent).div_f64(calls as f64))
        };
        Latency { means: std::array::from_fn(mean), waiting: run.threads.workers.longest_wait() }
    }
}

fn timings(run: &DirRun) -> [Timing; 3] {
    TIMED.map(|op| run.threads.workers.timing(op))
}
