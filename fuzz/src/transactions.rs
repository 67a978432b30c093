//! Keys and values of the transaction topic in turn, replayed and then taken over by a coordinator.
//! An empty value is a tombstone.

use std::time::{Duration, Instant};

use larch_coordinator::Now;
use larch_coordinator::transactions::{Ending, Joining, Record, Settings, Store, Transactions};
use larch_protocol::batch::Outcome;
use larch_protocol::{PartitionId, PartitionIndex, ProducerId, TopicId};

use crate::{SEPARATOR, split};

const ID: &str = "x";

pub fn seed() -> Vec<u8> {
    let records = Vec::from_iter(go_on(Store::default()).iter().map(Record::encode));
    assert!(records.len() >= 4);
    let parts = records.into_iter().flat_map(|(key, value)| [key, value.unwrap_or_default()]);
    Vec::from_iter(parts).join(SEPARATOR)
}

pub fn run(input: &[u8]) -> Option<()> {
    let (mut store, mut parts) = (Store::default(), split(input));
    while let Some(key) = parts.next() {
        store.apply(Record::decode(key, parts.next().filter(|value| !value.is_empty())).ok()?);
    }
    go_on(store);
    Some(())
}

/// A new producer, a commit, and a transaction that times out. Gives what they wrote.
fn go_on(store: Store) -> Vec<Record> {
    let now = Now { instant: Instant::now(), wall_ms: 1000 };
    let (mut all, mut records) = (Transactions::new(Settings::default(), store, now), Vec::new());
    all.init(now, ID, 1000, None, ProducerId(1)).ok();
    for commits in [true, false] {
        let output = all.take_output();
        records.extend(output.records);
        output.deliveries.iter().for_each(|it| all.delivered(now, &it.id, it.marker));
        let Some(producer) = all.store().get(ID).map(|it| it.producer) else { break };
        let partitions = vec![PartitionId { topic: TopicId([6; 16]), index: PartitionIndex(0) }];
        all.join(now, &Joining { id: ID.into(), producer, partitions, adds: true }).ok();
        if commits {
            all.end(now, ID, producer, Outcome::Commit, Ending::NewEpoch { spare: None }).ok();
        }
    }
    all.tick(Now { instant: now.instant + Duration::from_secs(2), wall_ms: 3000 });
    records.extend(all.take_output().records);
    records
}
