//! Byte-rate quotas (KIP-13, KIP-219). The metadata says which quota applies; this keeps the count.
//!
//! Invariant: a connection is never more than one request ahead of its quota. It waits for its own
//! last request to be paid for, and a newcomer to a bucket for all that was taken before it came.

mod bucket;
mod table;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use larch_controller::{Image, QuotaEntity, QuotaKind};
use larch_protocol::versions::Api;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::time::timeout;

use crate::broker::Broker;
use bucket::Mark;
use table::Table;

/// Nobody sees a client leave while its connection is not read, so that cannot go on for ever.
const HOLD_MAX: Duration = Duration::from_secs(600);

type Seconds = Counter<f64, AtomicU64>;
type ByKind = Family<[(&'static str, &'static str); 1], Seconds>;

/// What all connections share.
#[derive(Default)]
pub struct Quotas {
    table: Mutex<Table>,
    throttled: ByKind,
}

impl Quotas {
    /// The sum of the throttle times in replies.
    pub fn throttled_seconds(&self) -> ByKind {
        // A series that starts at zero lets an alert see its first rise.
        let _created = [QuotaKind::Produce, QuotaKind::Fetch].map(|kind| self.throttled(kind));
        self.throttled.clone()
    }

    fn throttled(&self, kind: QuotaKind) -> Seconds {
        let name = match kind {
            QuotaKind::Produce => "produce",
            QuotaKind::Fetch => "fetch",
        };
        self.throttled.get_or_create(&[("kind", name)]).clone()
    }
}

/// The kind of quota that a request counts against.
pub fn kind_of(api: Api) -> Option<QuotaKind> {
    match api {
        Api::Produce => Some(QuotaKind::Produce),
        Api::Fetch => Some(QuotaKind::Fetch),
        _ => None,
    }
}

/// Counts a request's bytes against its quota, if it has one.
#[derive(Clone, Default)]
pub struct Meter(Option<Arc<Tab>>);

impl Meter {
    /// Takes `bytes` from the quota, and returns the reply's `throttle_time_ms`.
    pub fn charge(&self, bytes: usize) -> i32 {
        let Some(tab) = self.0.as_ref().filter(|_| bytes > 0) else { return 0 };
        let (now, mut bucket) = (Instant::now(), tab.bucket.lock());
        let mark = bucket.take(now, bytes);
        let wait_ms = bucket.time_to(now, mark).as_millis().min(i32::MAX as u128) as i32;
        drop(bucket);
        *tab.owed.lock() = Some(mark);
        tab.throttled.inc_by(f64::from(wait_ms) / 1000.0);
        wait_ms
    }

    /// Cuts a fetch's `max_bytes` down to one burst.
    pub fn cut(&self, max_bytes: i32) -> i32 {
        let burst = |tab: &Arc<Tab>| tab.bucket.lock().burst_bytes() as i32;
        self.0.as_ref().map_or(max_bytes, |tab| max_bytes.min(burst(tab)))
    }
}

/// One connection's standing with its quotas.
#[derive(Default)]
pub struct Account {
    produce: Meter,
    fetch: Meter,
}

impl Account {
    /// Whether its last fetch had a quota.
    pub fn has_fetched(&self) -> bool {
        self.fetch.0.is_some()
    }

    /// Waits until the connection's requests are paid for. An error says why it must close.
    pub async fn settle(&self, broker: &Broker, user: &str) -> Result<(), String> {
        for tab in [&self.produce, &self.fetch].into_iter().filter_map(|it| it.0.as_ref()) {
            // Boxed, so that a connection without a quota has no room set aside for it.
            Box::pin(tab.settle(broker, user)).await?;
        }
        Ok(())
    }

    /// Gives the meter for the next request, once that may be read.
    pub async fn meter(
        &mut self,
        broker: &Broker,
        user: &str,
        client_id: &str,
        kind: QuotaKind,
    ) -> Result<Meter, String> {
        loop {
            let meter = match kind {
                QuotaKind::Produce => &mut self.produce,
                QuotaKind::Fetch => &mut self.fetch,
            };
            let Some((entity, rate)) = broker.image().security().quota(user, client_id, kind)
            else {
                *meter = Meter::default();
                return Ok(Meter::default());
            };
            if let Some(tab) = meter.0.as_ref().filter(|tab| tab.entity == entity) {
                tab.bucket.lock().set_rate(Instant::now(), rate);
                return Ok(meter.clone());
            }
            *meter = Meter(Some(Tab::open(&broker.quotas, user, client_id, kind, entity, rate)));
            // The quota may be another by the time that this returns.
            self.settle(broker, user).await?;
        }
    }
}

/// What one connection owes to one bucket.
struct Tab {
    client_id: Box<str>,
    kind: QuotaKind,
    entity: QuotaEntity,
    bucket: table::Shared,
    owed: Mutex<Option<Mark>>,
    throttled: Seconds,
}

impl Tab {
    fn open(
        quotas: &Quotas,
        user: &str,
        client_id: &str,
        kind: QuotaKind,
        entity: QuotaEntity,
        rate: f64,
    ) -> Arc<Tab> {
        let bucket =
            quotas.table.lock().bucket(Instant::now(), (&entity, kind), (user, kind), rate);
        let (owed, throttled) = (Some(bucket.lock().mark()).into(), quotas.throttled(kind));
        Arc::new(Tab { client_id: client_id.into(), kind, entity, bucket, owed, throttled })
    }

    async fn settle(&self, broker: &Broker, user: &str) -> Result<(), String> {
        let Some(mark) = self.owed.lock().take() else { return Ok(()) };
        let (mut images, began) = (broker.controller.subscribe(), Instant::now());
        loop {
            let image = images.borrow_and_update().clone();
            let wait = self.time_to(mark, &image, user);
            drop(image);
            if wait.is_zero() {
                return Ok(());
            }
            let Some(patience) = HOLD_MAX.checked_sub(began.elapsed()) else {
                return Err("its quota has held it back for ten minutes".into());
            };
            if let Ok(Err(_)) = timeout(wait.min(patience), images.changed()).await {
                return Err("the broker is stopping".into());
            }
        }
    }

    /// Nothing is owed to a quota that no longer applies.
    fn time_to(&self, mark: Mark, image: &Image, user: &str) -> Duration {
        let quota = image.security().quota(user, &self.client_id, self.kind);
        quota.filter(|(entity, _)| *entity == self.entity).map_or(Duration::ZERO, |(_, rate)| {
            let (now, mut bucket) = (Instant::now(), self.bucket.lock());
            bucket.set_rate(now, rate);
            bucket.time_to(now, mark)
        })
    }
}
