//! The transaction machine. After every step, its records are replayed.

use std::time::{Duration, Instant};

use larch_coordinator::transactions::*;
use larch_coordinator::{Now, Waiter};
use larch_protocol::batch::Outcome::{Abort, Commit};
use larch_protocol::*;

const ID: &str = "x";
const PARTITION: PartitionId = PartitionId { topic: TopicId([1; 16]), index: PartitionIndex(0) };
const TIMEOUT_MS: i32 = 10_000;

struct Scene {
    all: Transactions,
    settings: Settings,
    now: Now,
    replayed: Store,
    ids_made: u64,
    deliveries: Vec<Delivery>,
    woken: Vec<Waiter>,
}

impl Scene {
    fn new(settings: Settings) -> Scene {
        let now = Now { instant: Instant::now(), wall_ms: 1000 };
        let all = Transactions::new(settings.clone(), Store::default(), now);
        let (replayed, deliveries, woken) = Default::default();
        Scene { all, settings, now, replayed, ids_made: 0, deliveries, woken }
    }

    fn step<T>(&mut self, step: impl FnOnce(&mut Transactions, Now) -> T) -> T {
        let result = step(&mut self.all, self.now);
        let output = self.all.take_output();
        for (key, value) in output.records.iter().map(Record::encode) {
            self.replayed.apply(Record::decode(&key, value.as_deref()).unwrap());
        }
        assert_eq!(*self.all.store(), self.replayed);
        self.deliveries.extend(output.deliveries);
        self.woken.extend(output.woken);
        result
    }

    fn pass(&mut self, ms: u64) {
        let instant = self.now.instant + Duration::from_millis(ms);
        self.now = Now { instant, wall_ms: self.now.wall_ms + ms as i64 };
        self.step(|all, now| all.tick(now));
    }

    fn fail_over(&mut self) {
        self.deliveries.clear();
        self.all = Transactions::new(self.settings.clone(), self.replayed.clone(), self.now);
        self.pass(0);
    }

    fn spare(&mut self) -> ProducerId {
        self.ids_made += 1;
        ProducerId(self.ids_made)
    }

    fn init(&mut self, id: &str, was: Option<Producer>) -> Result<Producer, ErrorCode> {
        let spare = self.spare();
        self.step(|all, now| all.init(now, id, TIMEOUT_MS, was, spare))
    }

    fn join(&mut self, id: &str, producer: Producer) -> Result<TxnSerial, ErrorCode> {
        let joining = Joining { id: id.into(), producer, partitions: vec![PARTITION], adds: true };
        self.step(|all, now| all.join(now, &joining))
    }

    fn end(&mut self, producer: Producer, outcome: batch::Outcome) -> Result<Producer, ErrorCode> {
        let ending = Ending::NewEpoch { spare: Some(self.spare()) };
        self.step(|all, now| all.end(now, ID, producer, outcome, ending))
    }

    fn deliver(&mut self) -> batch::Marker {
        let [delivery] = std::mem::take(&mut self.deliveries).try_into().unwrap();
        let Delivery { id, marker, partitions } = delivery;
        assert_eq!(partitions, [PARTITION]);
        self.step(|all, now| all.delivered(now, &id, marker));
        marker
    }

    /// A producer that has used up its epochs, and has a transaction open.
    fn at_the_last_epoch() -> (Scene, Producer) {
        let mut scene = Scene::new(Settings::default());
        let last = (0..=EPOCH_LAST.0).map(|_| scene.init(ID, None).unwrap()).last().unwrap();
        assert_eq!(last, Producer { id: ProducerId(1), epoch: EPOCH_LAST });
        scene.join(ID, last).unwrap();
        (scene, last)
    }
}

#[test]
fn a_new_coordinator_sends_the_same_marker_and_keeps_the_same_deadline() {
    let mut scene = Scene::new(Settings::default());
    let first = scene.init(ID, None).unwrap();
    let serial = scene.join(ID, first).unwrap();
    let second = scene.end(first, Commit).unwrap();
    let sent = scene.deliveries[0].marker;
    scene.fail_over();
    assert_eq!(scene.join(ID, second), Err(ErrorCode::CONCURRENT_TRANSACTIONS));
    assert_eq!(scene.deliver(), sent);
    assert_eq!((sent.outcome, sent.serial, sent.epoch), (Commit, serial, second.epoch));

    assert!(scene.join(ID, second).unwrap().is_after(serial));
    // Word of the last one's markers may come twice.
    scene.step(|all, now| all.delivered(now, ID, sent));
    scene.pass(6000);
    scene.fail_over();
    scene.pass(3999);
    assert_eq!(scene.deliveries, []);
    scene.pass(1);
    assert_eq!(scene.deliver().outcome, Abort);
    assert_eq!(scene.end(second, Commit), Err(ErrorCode::INVALID_TXN_STATE));
    let third = scene.end(second, Abort).unwrap();
    assert!(third.epoch > second.epoch && scene.join(ID, third).is_ok());
}

#[test]
fn a_fenced_producer_cannot_abort_its_successors_transaction() {
    let mut scene = Scene::new(Settings::default());
    let [old, new] = [(); 2].map(|()| scene.init(ID, None).unwrap());
    scene.join(ID, new).unwrap();
    assert_eq!(scene.init(ID, Some(old)), Err(ErrorCode::PRODUCER_FENCED));
    assert_eq!(scene.end(old, Abort), Err(ErrorCode::PRODUCER_FENCED));
    assert_eq!(scene.replayed.get(ID).unwrap().phase, Phase::Ongoing);
}

#[test]
fn a_producer_that_has_used_up_its_epochs_gets_a_new_id_however_its_transaction_ends() {
    type Way = fn(&mut Scene, Producer) -> Result<Producer, ErrorCode>;
    let ways: [(Way, Way); 3] = [
        (|it, last| it.end(last, Commit), |it, last| it.end(last, Commit)),
        (|it, _| it.init(ID, None), |it, _| it.init(ID, None)),
        (
            |it, last| {
                it.pass(TIMEOUT_MS as u64);
                it.end(last, Abort)
            },
            |it, last| it.end(last, Abort),
        ),
    ];
    for (end, again) in ways {
        let (mut scene, last) = Scene::at_the_last_epoch();
        let early = end(&mut scene, last);
        let marker = scene.deliver();
        assert_eq!((marker.producer, marker.epoch.0), (last.id, i16::MAX as u16));
        let next = again(&mut scene, last).unwrap();
        assert!(early == Ok(next) || early == Err(ErrorCode::CONCURRENT_TRANSACTIONS));
        assert!(next.id != last.id && next.epoch == ProducerEpoch(0));
        assert_eq!(scene.join(ID, last), Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING));
        scene.join(ID, next).unwrap();
    }
}

#[test]
fn a_request_waits_for_the_markers_but_not_for_long() {
    let mut scene = Scene::new(Settings::default());
    let producer = scene.init(ID, None).unwrap();
    scene.join(ID, producer).unwrap();
    scene.end(producer, Commit).unwrap();
    scene.step(|all, now| all.await_markers(now, ID, Waiter(1)));
    scene.pass(999);
    assert_eq!(scene.woken, []);
    scene.pass(1);
    scene.step(|all, now| all.await_markers(now, ID, Waiter(2)));
    assert_eq!(scene.woken, [Waiter(1)]);
    scene.deliver();
    scene.step(|all, now| all.await_markers(now, ID, Waiter(3)));
    assert_eq!(scene.woken, [1, 2, 3].map(Waiter));
}

#[test]
fn idle_ids_expire_by_age_or_for_room_and_open_transactions_never_do() {
    let id_expiry = Duration::from_secs(5);
    let mut scene = Scene::new(Settings { id_expiry, state_bytes_max: 900, ..Settings::default() });
    let kept = |scene: &Scene| String::from_iter(scene.replayed.entries().map(|(id, _)| &**id));
    for id in ["a", "c", "b", "d"] {
        let producer = scene.init(id, None).unwrap();
        if id == "a" {
            scene.join(id, producer).unwrap();
        }
        scene.pass(1);
    }
    assert_eq!(kept(&scene), "abd");
    scene.pass(5000);
    assert_eq!(kept(&scene), "a");

    for id in ["e", "f"] {
        let producer = scene.init(id, None).unwrap();
        scene.join(id, producer).unwrap();
    }
    assert_eq!(scene.init("g", None), Err(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS));
    assert_eq!(kept(&scene), "aef");
}

#[test]
fn only_a_request_that_is_granted_makes_ids_expire_early_and_a_partition_counts_once() {
    let mut scene = Scene::new(Settings { state_bytes_max: 900, ..Settings::default() });
    let producer = ["a", "b", ID].map(|id| scene.init(id, None).unwrap())[2];
    let mut join = |indexes: Vec<u32>| {
        let at = |index| PartitionId { index: PartitionIndex(index), ..PARTITION };
        let partitions = indexes.into_iter().map(at).collect();
        let joining = Joining { id: ID.into(), producer, partitions, adds: true };
        (scene.step(|all, now| all.join(now, &joining)).err(), scene.replayed.entries().count())
    };
    assert_eq!(join(Vec::from_iter(0..25)), (Some(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS), 3));
    assert_eq!(join(vec![0; 25]), (None, 3));
    assert_eq!(join(Vec::from_iter(0..10)), (None, 2));
}
