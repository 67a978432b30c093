//! What a plan of rebuilds needs and the metadata does not hold: times, sizes and room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use larch_controller::{Findings, Image};
use larch_protocol::DirId;
use tokio::time::Instant;

use crate::broker::Broker;
use crate::http::status;

/// How long the brokers' answers are used. It doubles while no rebuild comes of them.
const FRESH_FOR: Duration = Duration::from_secs(1);
const FRESH_FOR_MAX: Duration = Duration::from_secs(16);

/// Since when this process has seen each directory out of service.
pub(super) struct Outages {
    /// `None` is never.
    patience: Option<Duration>,
    since: BTreeMap<DirId, Instant>,
}

impl Outages {
    pub fn new(patience: Option<Duration>) -> Outages {
        Outages { patience, since: BTreeMap::new() }
    }

    /// Gives the directories that have been out for long enough, and when the next one will have.
    pub fn note(&mut self, image: &Image, now: Instant) -> (BTreeSet<DirId>, Option<Instant>) {
        let since = |dir| (dir, self.since.get(&dir).copied().unwrap_or(now));
        self.since = image.dirs_out_of_service().into_iter().map(since).collect();
        let due = |(&dir, since): (_, &Instant)| Some((dir, since.checked_add(self.patience?)?));
        let (past, coming): (Vec<_>, _) =
            self.since.iter().filter_map(due).partition(|&(_, at)| at <= now);
        (past.iter().map(|&(dir, _)| dir).collect(), coming.iter().map(|&(_, at)| at).min())
    }
}

/// What the brokers last said of their directories' room and their partitions' sizes.
#[derive(Default)]
pub(super) struct Survey {
    found: Findings,
    /// When they were asked, and the metadata then.
    made: Option<(Instant, Arc<Image>)>,
    fresh_for: Duration,
}

impl Survey {
    pub async fn findings(
        &mut self,
        broker: &Arc<Broker>,
        image: &Arc<Image>,
        overdue: BTreeSet<DirId>,
    ) -> Findings {
        if self.made.as_ref().is_some_and(|(_, then)| !then.has_same_brokers(image))
            || overdue != self.found.overdue
        {
            self.hasten();
        }
        if self.made.as_ref().is_none_or(|(at, _)| at.elapsed() >= self.fresh_for) {
            let reports = join_all(image.brokers().map(|it| status::report_of(broker, it))).await;
            self.found = Findings::default();
            for report in reports.iter().flatten() {
                let rooms = report.dirs.iter().filter_map(|dir| dir.id.zip(dir.fill_bytes));
                self.found.room.extend(rooms);
                self.found.bytes.extend(report.led.iter().map(|(id, extent)| (*id, extent.bytes)));
            }
            self.made = Some((Instant::now(), image.clone()));
            self.fresh_for = (self.fresh_for * 2).clamp(FRESH_FOR, FRESH_FOR_MAX);
        }
        self.found.overdue = overdue;
        self.found.clone()
    }

    /// Things are changing, so the next answers are wanted soon.
    pub fn hasten(&mut self) {
        self.fresh_for = FRESH_FOR;
    }
}
