//! A leader's log and a follower's, beside the list of every batch and marker that they were given.

use std::collections::{BTreeMap, BTreeSet};

use larch_protocol::batch::{
    self, Admitted, BatchBuilder, Marker, Outcome, ProducerStamp, Rules, admit,
};
use larch_protocol::compression::Codec;
use larch_protocol::{Offset, ProducerEpoch, ProducerId, TxnSerial};
use larch_storage::log::{CacheLimits, Log, LogError, Patience, ReadError, ReadLimits};

use crate::compaction::rig::{EAGER, ROOMY, Rig as Replica};
use crate::healing;
use crate::model::{NO_LIMITS, read};
use crate::rig::{self, make_durable, segments_of};

#[derive(Clone, Copy, Debug)]
enum Sent {
    /// One record, in a producer's transaction or in none.
    Record {
        producer: Option<u64>,
        key: u8,
    },
    Marker {
        producer: u64,
        outcome: Outcome,
    },
}

pub struct Rig {
    pub leader: Replica,
    /// It rolls in other places, and is never compacted.
    pub follower: rig::Rig,
    /// One for each offset.
    sent: Vec<Sent>,
    is_compacted: bool,
}

impl Rig {
    pub fn new(seed: u64, segment_bytes: u32) -> Rig {
        let follower = rig::Rig::new(seed, segments_of(5), CacheLimits::default());
        follower.log.follow().unwrap();
        let leader = Replica::new(seed, segment_bytes, EAGER);
        Rig { leader, follower, sent: Vec::new(), is_compacted: false }
    }

    pub fn log(&self) -> &Log {
        &self.leader.log
    }

    pub fn end(&self) -> u64 {
        self.sent.len() as u64
    }

    /// The serial of a producer's present transaction.
    pub fn serial(&self, id: u64) -> TxnSerial {
        let ended = |it: &&Sent| matches!(it, Sent::Marker { producer, .. } if *producer == id);
        self.sent.iter().filter(ended).fold(TxnSerial(0).next(), |serial, _| serial.next())
    }

    /// The batch that would come next, for which the coordinator has vouched.
    pub fn batch(&self, producer: Option<u64>, key: u8) -> Admitted {
        let mut builder = BatchBuilder::new();
        builder.push(self.leader.now_ms, Some(&[key]), Some(b"value"), &[]);
        let Some(id) = producer else {
            return admit(builder.build(Codec::None, None), &Rules::ANY, 0).unwrap();
        };
        let is_its =
            |it: &&Sent| matches!(it, Sent::Record { producer: by, .. } if *by == producer);
        let base_sequence = self.sent.iter().filter(is_its).count() as i32;
        let stamp = ProducerStamp { id: ProducerId(id), epoch: ProducerEpoch(0), base_sequence };
        let bytes = builder.build_transactional(Codec::None, stamp);
        let mut batch = admit(bytes, &Rules::ANY, self.leader.now_ms).unwrap();
        batch.vouched_for = Some(self.serial(id));
        batch
    }

    pub fn marker(&self, id: u64, outcome: Outcome) -> Admitted {
        let (producer, epoch, serial) = (ProducerId(id), ProducerEpoch(0), self.serial(id));
        Marker { producer, epoch, outcome, serial }.batch(self.leader.now_ms)
    }

    /// Offers a batch behind the model's back, and gives the offset that it is stored at.
    pub fn offer(&self, batch: &Admitted) -> Result<u64, LogError> {
        Ok(self.log().append(batch, self.leader.epoch, self.leader.now_ms)?.base.0)
    }

    pub fn put(&mut self, producer: Option<u64>, key: u8) {
        self.store(&self.batch(producer, key), Sent::Record { producer, key });
    }

    pub fn end_transaction(&mut self, producer: u64, outcome: Outcome) {
        self.store(&self.marker(producer, outcome), Sent::Marker { producer, outcome });
    }

    fn store(&mut self, batch: &Admitted, sent: Sent) {
        let Replica { dir, log, epoch, now_ms, .. } = &self.leader;
        assert_eq!(self.offer(batch).unwrap(), self.end());
        make_durable(dir, log).unwrap();
        self.follower.log.append_copies(&read(log, self.end()).unwrap(), *epoch, *now_ms).unwrap();
        self.sent.push(sent);
    }

    /// Commits all but the last `spared` offsets.
    pub fn commit(&mut self, spared: u64) {
        self.leader.committed = self.leader.committed.max(self.end().saturating_sub(spared));
        self.follower.log.sync().unwrap();
        self.logs().iter().for_each(|log| _ = log.commit(Offset(self.leader.committed)));
    }

    fn logs(&self) -> [&Log; 2] {
        [&self.leader.log, &self.follower.log]
    }

    /// Cuts what is not committed.
    pub fn truncate(&mut self) {
        self.follower.log.truncate(Offset(self.leader.committed), self.leader.now_ms).unwrap();
        self.leader.truncate();
        self.sent.truncate(self.leader.committed as usize);
    }

    pub fn trim(&self, start: u64) {
        for log in self.logs() {
            log.trim(Offset(start.min(self.leader.committed)), self.leader.now_ms).unwrap();
        }
    }

    pub fn compact(&mut self) {
        self.is_compacted = true;
        self.log().checkpoint(self.leader.now_ms).unwrap();
        self.leader.pass(ROOMY).unwrap();
    }

    pub fn move_on(&mut self, pieces_before_a_pass: usize) {
        self.is_compacted = true;
        self.leader.move_on(pieces_before_a_pass);
    }

    /// Cuts the leader's power. With `bare`, it loses every file that can be rebuilt.
    pub fn crash(&mut self, bare: bool) {
        self.leader.disk.power_cut();
        for path in self.leader.disk.files("/").iter().filter(|_| bare) {
            if path.ends_with("producers") || path.extension().is_some_and(|it| it == "idx") {
                self.leader.disk.erase(path);
            }
        }
        self.leader.recover();
    }

    /// Flips a bit in the leader's batch at `offset`, and has that found.
    pub fn rot(&self, offset: u64) {
        let Replica { disk, dir, log, now_ms, .. } = &self.leader;
        log.checkpoint(*now_ms).unwrap();
        let bytes = read(log, offset).unwrap();
        let batch = batch::batches(&bytes).next().unwrap().unwrap();
        for path in disk.files(dir.root()).iter().filter(|path| rig::is_segment(path)) {
            let mut stored = disk.contents(path).unwrap();
            if let Some(at) = stored.windows(batch.bytes().len()).position(|it| it == batch.bytes())
            {
                stored[at + batch.bytes().len() - 1] ^= 1;
                disk.overwrite(path, &stored);
            }
        }
        healing::scrub_dir(dir, *now_ms);
        assert!(log.damage().iter().any(|it| it.offsets.contains(&Offset(offset))));
    }

    /// A crash forgets damage that no checkpoint has saved, so this looks for it again.
    pub fn repair(&self) {
        healing::scrub_dir(&self.leader.dir, self.leader.now_ms);
        healing::repair(&self.leader.log, &self.follower.log, false, self.leader.now_ms).unwrap();
        assert_eq!(self.log().damage(), []);
    }

    pub fn discard(&self) {
        healing::scrub_dir(&self.leader.dir, self.leader.now_ms);
        let nobody = rig::Rig::after(1, &[]);
        healing::repair(&self.leader.log, &nobody.log, true, self.leader.now_ms).unwrap();
    }

    /// The marker that decides the record at `offset`.
    fn marker_of(&self, offset: u64, id: u64) -> Option<(u64, Outcome)> {
        (offset..).zip(&self.sent[offset as usize..]).find_map(|(at, sent)| match *sent {
            Sent::Marker { producer, outcome } if producer == id => Some((at, outcome)),
            _ => None,
        })
    }

    /// The first record from `from` on whose outcome is not committed, or the high watermark.
    fn unstable_from(&self, from: u64) -> u64 {
        let committed = self.leader.committed;
        let is_unstable = |&at: &u64| match self.sent[at as usize] {
            Sent::Record { producer: Some(id), .. } => {
                self.marker_of(at, id).is_none_or(|(marker, _)| marker >= committed)
            }
            _ => false,
        };
        (from..committed).find(is_unstable).unwrap_or(committed)
    }

    pub fn last_stable(&self) -> u64 {
        self.log().last_stable(Offset(self.leader.committed)).0
    }

    /// The offsets that a read-committed consumer of the leader gets.
    pub fn visible(&self) -> Result<Vec<u64>, ReadError> {
        consume(self.log(), self.log().positions().start.0, self.last_stable(), usize::MAX)
    }

    /// Holds both logs to the model, for a consumer that starts `skipped` offsets in.
    pub fn check(&self, skipped: u64, bytes_max: usize) {
        for (log, is_compacted) in self.logs().into_iter().zip([self.is_compacted, false]) {
            let (start, stable) =
                (log.positions().start.0, log.last_stable(Offset(self.leader.committed)).0);
            assert_eq!(log.positions().end.0, self.end());
            // A transaction whose first records are trimmed may hold the offset back from the start.
            let allowed = self.unstable_from(0).max(start)..=self.unstable_from(start);
            assert!(allowed.contains(&stable), "stable up to {stable}, not {allowed:?}");

            let from = (start + skipped).min(stable);
            let key_of = |at: u64| match self.sent[at as usize] {
                Sent::Record { producer: None, key } => Some((at, key)),
                Sent::Record { producer: Some(id), key } => {
                    (self.marker_of(at, id)?.1 == Outcome::Commit).then_some((at, key))
                }
                Sent::Marker { .. } => None,
            };
            let committed = BTreeMap::from_iter((from..stable).filter_map(key_of));
            let got = consume(log, from, stable, bytes_max).unwrap();
            assert!(got.iter().all(|at| committed.contains_key(at)), "{got:?} in {committed:?}");
            for (at, key) in &committed {
                let is_replaced = committed.range(at + 1..).any(|(_, later)| later == key);
                assert!(got.contains(at) || (is_compacted && is_replaced), "{at} is lost");
            }
        }
    }
}

/// Reads as Kafka's consumers do: what is listed as aborted is dropped up to its producer's marker.
fn consume(log: &Log, mut next: u64, end: u64, bytes_max: usize) -> Result<Vec<u64>, ReadError> {
    let (limits, mut got) = (ReadLimits { end: Offset(end), bytes_max, ..NO_LIMITS }, Vec::new());
    while next < end {
        let mut slice = log.read_committed(Offset(next), limits, Patience::Wait)?;
        // Only empty batches are left.
        let Some(region) = slice.region else { break };
        let (bytes, mut dropping) = (region.read_all().unwrap(), BTreeSet::new());
        for batch in batch::batches(&bytes).map(Result::unwrap) {
            let header = batch.header;
            let begun = slice.aborted.extract_if(.., |it| it.first < header.end_offset());
            dropping.extend(begun.map(|it| it.producer));
            if let Some(Marker { producer, outcome: Outcome::Abort, .. }) = Marker::of(&batch) {
                dropping.remove(&producer);
            }
            let is_dropped = header.transaction().is_some_and(|it| dropping.contains(&it.id));
            if header.record_count > 0 && !header.is_control() && !is_dropped {
                got.push(header.base_offset.0);
            }
            next = header.end_offset().0;
        }
    }
    Ok(got)
}
