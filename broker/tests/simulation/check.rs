//! The invariants. A failure's message begins with the one that was broken.

use std::collections::BTreeMap;
use std::ops::Range;

use larch_protocol::batch::{Admitted, Header};
use larch_protocol::{LeaderEpoch, Offset};

use crate::clients::batch_id;
use crate::stored::{Stored, find_batch, good_batches};
use crate::world::{World, node_id, node_index};

const NO_LOSS: &str = "no acknowledged record is lost or moved";
const NO_WRONG_BYTES: &str = "no reader gets wrong bytes";

/// What has happened to a partition, as no single replica knows it.
#[derive(Default)]
pub struct History {
    /// Every batch that a high watermark has passed, from offset zero.
    committed: Vec<Header>,
    /// Where each of them is, by its id.
    places: BTreeMap<i64, Offset>,
    /// How far the leader of each epoch has committed.
    reached: BTreeMap<LeaderEpoch, Offset>,
    /// The lineage of the log that has led in each epoch.
    leaders: BTreeMap<LeaderEpoch, u64>,
    /// The highest start that a client has asked for.
    pub trimmed: Offset,
    /// It does not sync its appends, and every copy that counts has lost its page cache. So its
    /// records are promised no longer, and all else still is.
    pub is_waived: bool,
    /// The committed offsets that have ever rotted on some replica, or may be blamed for rot.
    pub rotted: Vec<Range<Offset>>,
}

impl History {
    pub fn end(&self) -> Offset {
        self.committed.last().map_or(Offset(0), Header::end_offset)
    }

    /// The committed batches that begin in a range.
    pub fn within(&self, range: &Range<Offset>) -> &[Header] {
        let place = |offset| self.committed.partition_point(|it| it.base_offset < offset);
        &self.committed[place(range.start)..place(range.end)]
    }

    pub fn at(&self, base: Offset) -> Option<&Header> {
        let found = self.committed.binary_search_by_key(&base, |it| it.base_offset);
        found.ok().map(|at| &self.committed[at])
    }

    /// Where a batch is, if it is committed.
    pub fn place(&self, id: i64) -> Option<Offset> {
        self.places.get(&id).copied()
    }

    /// Compares a replica's batches with the committed ones, and adds those that it has just
    /// committed as the leader of an epoch.
    fn compare(&mut self, stored: &mut Stored, committed: Offset, leads: Option<LeaderEpoch>) {
        while let Some(&next) = stored.batches.get(stored.agreed) {
            if let Some(epoch) = leads
                && next.base_offset == self.end()
                && next.end_offset() <= committed
            {
                let first = self.places.insert(next.base_timestamp, next.base_offset);
                assert!(first.is_none(), "no batch is stored twice: {next:?} is also at {first:?}");
                self.committed.push(next);
                self.reached.insert(epoch, next.end_offset());
            }
            if self.at(next.base_offset) != Some(&next) {
                return;
            }
            stored.agreed += 1;
        }
    }
}

impl World {
    pub fn check_partition(&mut self, p: usize) {
        (0..self.nodes.len()).for_each(|n| self.check_replica(n, p));
        self.review_harms(p);
    }

    pub fn check_replica(&mut self, n: usize, p: usize) {
        let (partition, node) = (self.partition(p), &self.nodes[n]);
        let member = partition.replica(node_id(n)).filter(|it| partition.is_member(it.node));
        let vouched = member.filter(|it| !it.doubted).and_then(|it| it.dir);
        let vouched = node.dirs.iter().position(|dir| Some(dir.id) == vouched);

        let (node, history) = (&mut self.nodes[n], &mut self.histories[p]);
        let Some(seat) = node.process.as_mut().and_then(|it| it.seats[p].as_mut()) else { return };
        let leads = seat.machine.leading().map(|(epoch, _)| epoch);
        // A stranded leader serves nobody, and still commits what its followers store.
        let commits = leads.or(seat.led.filter(|_| seat.machine.is_stranded()));
        seat.led = commits;
        if let Some(epoch) = leads {
            let first = *history.leaders.entry(epoch).or_insert(seat.lineage);
            assert!(first == seat.lineage, "one leader per epoch: n{n} p{p} is {epoch}'s second");
        }
        let is_open = seat.log.check_open().is_ok();
        if is_open {
            seat.stored.catch_up(&node.dirs[seat.d].disk, p, &seat.log, history);
            for damage in seat.log.damage() {
                let (Range { start, end }, rotted) = (damage.offsets, &history.rotted);
                let is_rotten = |at| rotted.iter().any(|range| range.contains(&Offset(at)));
                assert!(
                    (start.0..end.0).all(is_rotten),
                    "damage does not spread: n{n} p{p} {start}..{end}"
                );
            }
        }
        let is_vouched_for = is_open && vouched == Some(seat.d) && !seat.log.is_doubted();
        if is_vouched_for {
            self.harms.remove(&(p, n));
        }
        if history.is_waived {
            return;
        }
        let (standing, end_before) = (seat.log.standing(), history.end());
        history.compare(&mut seat.stored, standing.committed, commits);
        let (agreed, end) = (seat.stored.agreed_end(), history.end());
        assert!(
            standing.start <= history.trimmed,
            "{NO_LOSS}: n{n} p{p} has trimmed to {standing:?}"
        );
        if is_open {
            assert!(
                standing.committed <= agreed.max(standing.start),
                "replicas agree below the high watermark: n{n} p{p} to {agreed}: {standing:?}"
            );
            let owed =
                leads.and_then(|epoch| history.reached.range(..=epoch).map(|it| *it.1).max());
            assert!(owed <= Some(agreed), "{NO_LOSS}: n{n} leads p{p} with {agreed} of {owed:?}");
        }
        if is_vouched_for {
            assert!(
                agreed.min(standing.stored_end) >= end,
                "{NO_LOSS}: n{n} may lead p{p}, and has {agreed} of {end}: {standing:?}"
            );
        }
        if end > end_before {
            self.check_partition(p);
        }
    }

    pub fn check_acknowledgement(&mut self, p: usize, batch: &Admitted, base: Offset) {
        self.count("acknowledged batch");
        let (history, id) = (&self.histories[p], batch_id(batch));
        let place = history.place(id);
        // A marker is also acknowledged by an earlier copy, or by the producer's next.
        let marks = |it: &Header| it.producer.filter(|_| it.is_control()).map(|it| it.id);
        let is_marked =
            marks(batch.header()).is_some_and(|it| history.at(base).and_then(marks) == Some(it));
        let is_kept = history.is_waived || place == Some(base) || is_marked;
        assert!(
            is_kept,
            "{NO_LOSS}: p{p} acknowledges batch {id} at {base}, and it is at {place:?}"
        );
    }

    /// A log may forget a trimmed batch. So no trim passes one that its producer still retries, and
    /// no request is slow enough to arrive after its batch has been trimmed.
    pub fn trimmable(&self, p: usize) -> Offset {
        if self.coordinated == Some(p) {
            return Offset(0);
        }
        let (history, retried) = (&self.histories[p], &self.clients.producers[p].unacknowledged);
        let places = retried.iter().filter_map(|batch| history.places.get(&batch_id(batch)));
        places.copied().fold(history.end(), Offset::min)
    }

    pub fn is_trimmed(&self, p: usize, id: i64) -> bool {
        let history = &self.histories[p];
        !history.is_waived && history.places.get(&id).is_some_and(|&base| base < history.trimmed)
    }

    /// A reader has been given these bytes, from an offset on.
    pub fn check_reading(&mut self, (n, p): (usize, usize), from: Offset, bytes: &[u8]) {
        self.count("read by a consumer");
        let (history, headers) = (&self.histories[p], Vec::from_iter(good_batches(bytes)));
        let (mut length, mut next) = (0, from);
        for header in headers {
            let is_right = history.at(header.base_offset) == Some(&header)
                && (header.base_offset..header.end_offset()).contains(&next);
            assert!(
                is_right || history.is_waived,
                "{NO_WRONG_BYTES}: n{n} p{p} gives {header:?} for {next}"
            );
            (length, next) = (length + header.batch_bytes, header.end_offset());
        }
        assert!(length == bytes.len(), "{NO_WRONG_BYTES}: n{n} p{p} gives a bad batch for {next}");
    }

    /// Damage that is left on a replica, known or not. It has that one scrubbed.
    fn unhealed(&mut self, p: usize) -> Option<String> {
        if self.histories[p].rotted.is_empty() {
            return None;
        }
        let (trimmed, mut why) = (self.histories[p].trimmed, None);
        for n in self.partition(p).clone().nodes().map(node_index) {
            let Some(seat) = self.seat(n, p).filter(|it| it.log.check_open().is_ok()) else {
                continue;
            };
            let (d, damage, standing) = (seat.d, seat.log.damage(), seat.log.standing());
            // No copy of trimmed records is promised, so a client's trim that was lost is repeated.
            if seat.machine.leading().is_some() && standing.start < trimmed.min(standing.committed)
            {
                self.trim(n, p, trimmed.min(standing.committed));
            }
            let (history, disk) = (&self.histories[p], &self.nodes[n].dirs[d].disk);
            let rotted = history.rotted.iter().flat_map(|range| history.within(range));
            let bad = rotted
                .filter(|it| (trimmed..standing.committed).contains(&it.base_offset))
                .find(|it| find_batch(disk, p, it.base_offset).as_ref() != Some(*it))
                .map(|it| it.base_offset);
            if bad.is_some() || !damage.is_empty() {
                self.scrub(n, d);
                why =
                    Some(format!("no damage is left: n{n} p{p} at {bad:?}, knowing of {damage:?}"));
            }
        }
        why
    }

    /// What keeps a partition from being whole again, if anything does.
    pub fn unsettled(&mut self, p: usize) -> Option<String> {
        let partition = self.partition(p).clone();
        if let Some(why) = self.unhealed(p) {
            return Some(why);
        }
        if !self.clients.producers[p].unacknowledged.is_empty() {
            return Some(format!("every partition takes writes again: p{p} is {partition:?}"));
        }
        let is_changing = partition.reassignment.is_some()
            || partition.replicas.iter().any(|it| it.moving.is_some() || it.rebuild.is_some());
        if partition.trusted().count() < partition.replicas.len() || is_changing {
            return Some(format!("the in-sync set fills: p{p} is {partition:?}"));
        }
        let (leader, trimmed) = (node_index(partition.leader?), self.histories[p].trimmed);
        let mut view = |n| {
            let seat = self.seat(n, p).filter(|seat| seat.log.check_open().is_ok())?;
            let (standing, batches) = (seat.log.standing(), seat.stored.from(trimmed).to_vec());
            let from = |it: &Header| it.base_offset.max(trimmed);
            let epochs_fit =
                batches.iter().all(|it| seat.log.epoch_at(from(it)) == it.leader_epoch);
            Some((standing, batches)).filter(|_| epochs_fit && standing.committed == standing.end)
        };
        let led = view(leader);
        partition.nodes().map(node_index).find_map(|n| match (view(n), &led) {
            (Some((own, batches)), Some((led, same)))
                if batches == *same && own.end == led.end && own.start >= led.start =>
            {
                None
            }
            (own, led) => {
                let [own, led] = [own.as_ref(), led.as_ref()].map(|it| it.map(|it| it.0));
                Some(format!(
                    "all replicas become equal: n{n} p{p} has {own:?}, its leader {led:?}"
                ))
            }
        })
    }
}
