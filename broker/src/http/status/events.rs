//! Changes in the cluster's health, as this broker has seen them since it started.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use larch_controller::{DirState, Image, LogDir};
use larch_protocol::{DirId, NodeId};
use larch_storage::health::State;

use super::{ROWS_MAX, SAMPLE_EVERY};
use crate::broker::Broker;
use crate::metrics::Trouble;

/// How something stands. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Bad,
    Unknown,
    Warning,
    Good,
}

impl From<State> for Tone {
    fn from(state: State) -> Tone {
        match state {
            State::Offline => Tone::Bad,
            State::Full | State::Draining => Tone::Warning,
            State::Online => Tone::Good,
        }
    }
}

impl From<Option<Trouble>> for Tone {
    fn from(trouble: Option<Trouble>) -> Tone {
        match trouble {
            Some(Trouble::Offline | Trouble::UnderMinIsr) => Tone::Bad,
            Some(Trouble::UnderReplicated) => Tone::Warning,
            None => Tone::Good,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub at: SystemTime,
    pub tone: Tone,
    pub text: String,
}

#[derive(Default)]
pub struct Events {
    /// The newest first.
    pub recent: VecDeque<Event>,
    conditions: Conditions,
}

type Conditions = BTreeMap<Subject, (Tone, String)>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Voters,
    Broker(NodeId),
    Dir(NodeId, DirId),
    Partitions,
}

/// Brokers are looked at whenever they change, and partitions, which are many, only at intervals.
pub async fn watch(broker: &Broker) {
    let (mut images, mut ticks) =
        (broker.controller.subscribe(), tokio::time::interval(SAMPLE_EVERY));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut seen, mut counted) = (broker.image(), Arc::downgrade(&broker.image()));
    let mut counts = Trouble::count(broker);
    broker.status.events.lock().note(Tone::Good, format!("Broker {} started", broker.node()));
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                let image = Arc::downgrade(&broker.image());
                if !image.ptr_eq(&counted) || counts != [0; 3] {
                    (counted, counts) = (image, Trouble::count(broker));
                }
            }
            Ok(()) = images.changed() => if broker.image().has_same_brokers(&seen) {
                continue;
            }
        }
        seen = broker.image();
        let mut now = of_brokers(&seen);
        now.insert(Subject::Voters, of_voters(broker));
        now.insert(Subject::Partitions, of_partitions(counts));
        broker.status.events.lock().compare(now);
    }
}

impl Events {
    /// What is well at the first look is no news.
    fn compare(&mut self, now: Conditions) {
        let before = std::mem::take(&mut self.conditions);
        for (subject, condition @ (tone, text)) in &now {
            if before.get(subject) != Some(condition) && !(before.is_empty() && *tone == Tone::Good)
            {
                self.note(*tone, text.clone());
            }
        }
        for subject in before.keys().filter(|it| !now.contains_key(it)) {
            if let Subject::Broker(node) = subject {
                self.note(Tone::Good, format!("Broker {node} was removed"));
            }
        }
        self.conditions = now;
    }

    fn note(&mut self, tone: Tone, text: String) {
        self.recent.push_front(Event { at: SystemTime::now(), tone, text });
        self.recent.truncate(ROWS_MAX);
    }
}

/// A directory's state and reason, as its broker last told the controller.
pub fn recorded(dir: &LogDir) -> (State, Option<&str>) {
    match &dir.state {
        DirState::Offline { reason } => (State::Offline, Some(reason)),
        _ if dir.draining => (State::Draining, None),
        DirState::Full => (State::Full, None),
        DirState::Online => (State::Online, None),
    }
}

fn of_brokers(image: &Image) -> Conditions {
    let mut all = Conditions::new();
    for broker in image.brokers() {
        let node = broker.id;
        let (tone, words) = match (broker.fenced, broker.draining) {
            (true, _) => (Tone::Bad, "fenced: it has stopped or gone silent"),
            (_, true) => (Tone::Warning, "draining"),
            _ => (Tone::Good, "up"),
        };
        all.insert(Subject::Broker(node), (tone, format!("Broker {node} is {words}")));
        for dir in &broker.dirs {
            let (state, reason) = recorded(dir);
            let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
            let text = format!("{} on broker {node} is {}{reason}", dir.path, state.name());
            all.insert(Subject::Dir(node, dir.id), (state.into(), text));
        }
    }
    all
}

fn of_voters(broker: &Broker) -> (Tone, String) {
    let (online, all) = (broker.controller.voters_online(), broker.controller.voter_count());
    let tone = match online {
        _ if online >= all => Tone::Good,
        _ if online > all / 2 => Tone::Warning,
        _ => Tone::Bad,
    };
    (tone, format!("Voters online: {online} of {all}"))
}

fn of_partitions(counts: [u64; 3]) -> (Tone, String) {
    let found = || Trouble::ALL.into_iter().zip(counts).filter(|&(_, count)| count > 0);
    let words = Vec::from_iter(found().map(|(it, count)| format!("{count} {}", it.words())));
    let words = if words.is_empty() { "all healthy".into() } else { words.join(", ") };
    (found().next().map(|(worst, _)| worst).into(), format!("Partitions: {words}"))
}
