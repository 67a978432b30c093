//! The broker's metrics. Counters are kept as things happen; states are read at each scrape.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use larch_controller::{Partition, Topic};
use larch_protocol::admin::{DamagedRange, Outlook};
use larch_protocol::{PartitionId, PartitionIndex};
use larch_storage::Op;
use larch_storage::health::State;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::broker::Broker;

pub type Labels = Vec<(&'static str, String)>;

/// The calls whose time is shown.
pub const TIMED: [Op; 3] = [Op::Read, Op::Write, Op::Sync];

#[derive(Debug, Default)]
pub struct Metrics {
    pub connections: Gauge,
    pub waiting_fetches: Gauge,
    pub produce_bytes: Counter,
    pub fetch_partition_looks: Counter,
    fetch_bytes: Family<Labels, Counter>,
    requests: Family<[(&'static str, &'static str); 1], Counter>,
    all_requests: Counter,
    failures: Family<Labels, Counter>,
    rereads: Family<Labels, Counter>,
    reread_bytes: Family<Labels, Counter>,
    repaired_bytes: Family<Labels, Counter>,
    scrubbed_bytes: Family<Labels, Counter>,
}

/// Counts one in a gauge until it is dropped.
pub struct Counted<'a> {
    gauge: &'a Gauge,
    others: i64,
}

impl<'a> Counted<'a> {
    pub fn new(gauge: &'a Gauge) -> Self {
        Counted { gauge, others: gauge.inc() }
    }

    /// How many were counted before this one.
    pub fn others(&self) -> i64 {
        self.others
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}

/// The encoder escapes the value.
pub fn label(name: &'static str, value: &str) -> (&'static str, String) {
    (name, value.to_owned())
}

pub fn partition_labels(topic: &str, index: PartitionIndex) -> Labels {
    vec![label("topic", topic), label("partition", &index.to_string())]
}

fn dir_label(path: &Path) -> (&'static str, String) {
    label("dir", &path.to_string_lossy())
}

impl Metrics {
    pub fn sendfile_bytes(&self) -> Counter {
        self.fetch_bytes.get_or_create(&vec![label("path", "sendfile")]).clone()
    }

    pub fn copy_bytes(&self) -> Counter {
        self.fetch_bytes.get_or_create(&vec![label("path", "copy")]).clone()
    }

    pub fn count_request(&self, api: &'static str) {
        self.requests.get_or_create(&[("api", api)]).inc();
        self.all_requests.inc();
    }

    /// Bytes of batches admitted, bytes of batches sent, and requests.
    pub fn traffic(&self) -> [u64; 3] {
        let sent = self.sendfile_bytes().get() + self.copy_bytes().get();
        [self.produce_bytes.get(), sent, self.all_requests.get()]
    }

    pub fn count_failure(&self, dir: &Path, cause: &str) {
        self.failures.get_or_create(&vec![dir_label(dir), label("cause", cause)]).inc();
    }

    /// A directory's re-reads, and the bytes that they read.
    pub fn rereads(&self, dir: &Path) -> [Counter; 2] {
        [&self.rereads, &self.reread_bytes]
            .map(|all| all.get_or_create(&vec![dir_label(dir)]).clone())
    }

    /// Bytes fetched from other replicas and swapped in for damaged ones.
    pub fn repaired_bytes(&self, dir: &Path) -> Counter {
        self.repaired_bytes.get_or_create(&vec![dir_label(dir)]).clone()
    }

    pub fn scrubbed_bytes(&self, dir: &Path) -> Counter {
        self.scrubbed_bytes.get_or_create(&vec![dir_label(dir)]).clone()
    }
}

/// Everything, in the OpenMetrics text format.
pub async fn render(broker: &Broker) -> String {
    let groups = crate::groups::metrics::gather(broker).await;
    let (metrics, mut all) = (&broker.metrics, Registry::with_prefix("larch"));
    // A series that starts at zero lets an alert see its first rise.
    let _created = (metrics.sendfile_bytes(), metrics.copy_bytes());
    for dir in broker.dirs.all().iter() {
        metrics.rereads(&dir.path);
        metrics.repaired_bytes(&dir.path);
        metrics.scrubbed_bytes(&dir.path);
    }
    all.register("requests", "Requests read", metrics.requests.clone());
    all.register("produce_bytes", "Bytes of batches admitted", metrics.produce_bytes.clone());
    all.register(
        "fetch_partition_looks",
        "Times that a fetch looked at a partition",
        metrics.fetch_partition_looks.clone(),
    );
    all.register("fetch_bytes", "Bytes of batches sent", metrics.fetch_bytes.clone());
    all.register("connections", "Open client connections", metrics.connections.clone());
    all.register(
        "waiting_fetches",
        "Fetches that wait for records",
        metrics.waiting_fetches.clone(),
    );
    all.register("log_dir_failures", "Times a directory went offline", metrics.failures.clone());
    all.register("log_dir_rereads", "Re-reads after an ambiguous failure", metrics.rereads.clone());
    all.register("log_dir_reread_bytes", "Bytes that re-reads read", metrics.reread_bytes.clone());
    all.register("repaired_bytes", "Bytes that repairs put in", metrics.repaired_bytes.clone());
    all.register("scrubbed_bytes", "Bytes that the scrubber read", metrics.scrubbed_bytes.clone());
    let throttled = broker.quotas.throttled_seconds();
    all.register("throttled_seconds", "Time that clients were told to hold back", throttled);
    all.register("login_failures", "Logins that were refused", broker.logins.failures.clone());
    register_timings(broker, &mut all);

    let mut gauge = |name: &str, help: &str, values: Vec<(Labels, u64)>| match &values[..] {
        [(labels, value)] if labels.is_empty() => {
            let gauge = Gauge::<i64>::default();
            gauge.set(*value as i64);
            all.register(name, help, gauge);
        }
        _ => {
            let family = Family::<Labels, Gauge>::default();
            values
                .iter()
                .for_each(|(labels, value)| _ = family.get_or_create(labels).set(*value as i64));
            all.register(name, help, family);
        }
    };
    let one = |value: usize| vec![(Labels::new(), value as u64)];
    gauge(
        "buffer_bytes",
        "Bytes of the request and reply budget in use",
        one(broker.budget.used_bytes()),
    );
    gauge(
        "voters_online",
        "Metadata voters that are running",
        one(broker.controller.voters_online()),
    );
    gauge("voters", "Metadata voters", one(broker.controller.voter_count()));
    gauge("ready", "1 while /readyz answers 200", one(broker.is_ready().into()));
    gauge("partitions", "Partitions that need attention", partitions(broker));
    gauge("rebuilds", "New copies that rebuilds are filling here", one(rebuilds(broker)));
    gauge("partition_end_offset", "High watermarks of the partitions led here", ends(broker));
    gauge(
        "transaction_age_seconds",
        "How long the oldest transaction has been open, in the partitions led here",
        vec![(Labels::new(), crate::transactions::oldest_open_seconds(broker))],
    );
    gauge("group_members", "Members of the groups coordinated here", groups.members);
    gauge("group_committed_offset", "Offsets that those groups have committed", groups.committed);
    gauge("group_lag", "Records after those offsets, where a replica here can tell", groups.lag);

    let [mut online, mut states, mut free, mut size, mut scrubbed] = [const { Vec::new() }; 5];
    let mut damage = Vec::new();
    for dir in broker.dirs.described(broker).iter() {
        let labels = vec![dir_label(&dir.path)];
        online.push((labels.clone(), u64::from(dir.state != State::Offline)));
        states.extend(State::ALL.map(|state| {
            (
                vec![dir_label(&dir.path), label("state", state.name())],
                u64::from(state == dir.state),
            )
        }));
        free.extend(dir.space().map(|space| (labels.clone(), space.free_bytes)));
        let seconds = dir.scrub().map(|it| it.finished_ms.unwrap_or(0).max(0) as u64 / 1000);
        scrubbed.extend(seconds.map(|seconds| (labels.clone(), seconds)));
        size.extend(dir.space().map(|space| (labels, space.total_bytes)));
        damage.extend(dir.damage(broker));
    }
    gauge("log_dir_online", "Whether a directory serves reads", online);
    gauge("log_dir_state", "1 for the state that a directory is in", states);
    gauge("log_dir_free_bytes", "Free room on a directory's volume", free);
    gauge("log_dir_size_bytes", "The size of a directory's volume", size);
    gauge("damaged_ranges", "Ranges of records that cannot be served", one(damage.len()));
    let lost = damage.iter().filter(|it| it.outlook == Outlook::Lost).count();
    gauge("lost_ranges", "Damaged ranges of which no replica has a good copy", one(lost));
    gauge("damaged_offsets", "How many offsets the damaged ranges span", damaged_offsets(&damage));
    gauge("scrub_finished_timestamp_seconds", "When the last whole scrub ended, or 0", scrubbed);

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &all).expect("a string takes any write");
    text
}

fn register_timings(broker: &Broker, all: &mut Registry) {
    let calls = Family::<Labels, Counter>::default();
    let seconds = Family::<Labels, Counter<f64, AtomicU64>>::default();
    for dir in broker.dirs.all().iter() {
        let Some(run) = &dir.run else { continue };
        for op in TIMED {
            let labels = vec![dir_label(&dir.path), label("op", op.name())];
            let timing = run.threads.workers.timing(op);
            calls.get_or_create(&labels).inc_by(timing.calls);
            seconds.get_or_create(&labels).inc_by(timing.spent.as_secs_f64());
        }
    }
    all.register("log_dir_calls", "Calls to a directory's disk", calls);
    all.register("log_dir_call_seconds", "The time that those calls took", seconds);
}

fn damaged_offsets(damage: &[DamagedRange]) -> Vec<(Labels, u64)> {
    let mut counts = BTreeMap::new();
    for it in damage {
        let count = (it.last_offset + 1) - it.first_offset;
        *counts.entry(partition_labels(&it.topic, it.partition)).or_default() += count;
    }
    counts.into_iter().collect()
}

fn rebuilds(broker: &Broker) -> usize {
    let image = broker.image();
    let partitions = image.topics().flat_map(|topic| &topic.partitions);
    partitions.filter_map(|it| it.replica(broker.node())?.rebuild).count()
}

fn ends(broker: &Broker) -> Vec<(Labels, u64)> {
    let (image, mut ends) = (broker.image(), Vec::new());
    for topic in image.topics() {
        for (id, partition) in topic.partitions_with_ids() {
            let led = broker.replicas.get(id).filter(|replica| replica.leads(partition));
            let labels = || partition_labels(&topic.name, id.index);
            ends.extend(led.map(|replica| (labels(), replica.high_watermark().0)));
        }
    }
    ends
}

/// Each trouble implies those after it, so a partition counts in those too.
fn partitions(broker: &Broker) -> Vec<(Labels, u64)> {
    let counts = Trouble::count(broker);
    let states = ["offline", "under_min_isr", "under_replicated"].into_iter().enumerate();
    states.map(|(n, state)| (vec![label("state", state)], counts[..=n].iter().sum())).collect()
}

/// What is wrong with a partition. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Offline,
    UnderMinIsr,
    UnderReplicated,
}

impl Trouble {
    pub const ALL: [Trouble; 3] = [Self::Offline, Self::UnderMinIsr, Self::UnderReplicated];

    pub fn of(broker: &Broker, topic: &Topic, id: PartitionId, it: &Partition) -> Option<Trouble> {
        match it.isr.len() {
            _ if broker.named_leader(id, it).is_none() => Some(Trouble::Offline),
            in_sync if in_sync < topic.min_in_sync(it) => Some(Trouble::UnderMinIsr),
            in_sync if in_sync < it.replication_factor() => Some(Trouble::UnderReplicated),
            _ => None,
        }
    }

    /// How many partitions have each trouble as their worst.
    pub fn count(broker: &Broker) -> [u64; 3] {
        let (image, mut counts) = (broker.image(), [0; 3]);
        for topic in image.topics() {
            let each = topic.partitions_with_ids();
            for trouble in each.filter_map(|(id, it)| Trouble::of(broker, topic, id, it)) {
                counts[trouble as usize] += 1;
            }
        }
        counts
    }

    pub fn words(self) -> &'static str {
        ["offline", "below minimum", "under-replicated"][self as usize]
    }
}
