//! The group coordinator, on the shards of the offsets topic.

pub mod metrics;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};
use std::time::Instant;

use larch_controller::Image;
use larch_coordinator::groups::{Answer, Catalog, Groups, Record, Store};
use larch_coordinator::{BadRecord, Now};
use larch_protocol::topic_name;
use parking_lot::Mutex;

use crate::broker::Broker;
use crate::shards::{Desk, Machine, Shards};

#[derive(Default)]
pub struct Coordinator {
    shards: Shards<Groups>,
    /// The topics, and the last image that they were compared with.
    catalog: Mutex<(Weak<Image>, Arc<Catalog>)>,
}

impl Machine for Groups {
    const TOPIC: &str = topic_name::OFFSETS;
    const KEEPS: &str = "groups";
    type Store = Store;
    type Answer = Answer;

    fn shards(broker: &Broker) -> &Shards<Groups> {
        &broker.groups.shards
    }

    fn replay(store: &mut Store, key: &[u8], value: Option<&[u8]>) -> Result<(), BadRecord> {
        Record::decode(key, value).map(|record| store.apply(record))
    }

    fn take_over(broker: &Broker, store: Store, now: Now) -> Groups {
        let (settings, seed) = (broker.config.groups.settings(), RandomState::new().hash_one(0));
        Groups::new(settings, store, catalog(broker), now, seed)
    }

    fn deadline(&self) -> Option<Instant> {
        Groups::deadline(self)
    }

    fn begin_round(&mut self, broker: &Broker, now: Now) {
        self.set_catalog(now, catalog(broker));
    }

    fn end_round(desk: &mut Desk<Groups>, _: &Arc<Broker>, now: Now) {
        desk.machine.tick(now);
        let output = desk.machine.take_output();
        for change in output.changes {
            desk.write(now, change.iter().map(Record::encode));
        }
        output.answers.into_iter().for_each(|(waiter, answer)| desk.answer(waiter, answer));
    }
}

/// The topics as they are now. It is the same `Arc` for as long as they are the same.
fn catalog(broker: &Broker) -> Arc<Catalog> {
    let (compared, catalog) = &mut *broker.groups.catalog.lock();
    // Read under the lock, so that the catalog never goes back.
    let image = broker.image();
    if compared.as_ptr() != Arc::as_ptr(&image) {
        *compared = Arc::downgrade(&image);
        let topics = || image.topics().map(|it| (&*it.name, it.id, it.partitions.len() as u32));
        let is_same = image.topics().len() == catalog.topics().len()
            && topics().all(|(name, id, count)| catalog.topic(name) == Some((id, count)));
        if !is_same {
            *catalog = Arc::new(topics().collect());
        }
    }
    catalog.clone()
}
