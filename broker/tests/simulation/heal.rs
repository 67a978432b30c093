//! Whoever reads stored records: consumers, the scrubber, and a repair with its donors. Each
//! question to a donor, and each piece of a repair, is a step.

use std::ops::Range;
use std::sync::Arc;

use larch_protocol::Offset;
use larch_storage::Scrubber;
use larch_storage::log::{
    Gift, Log, Need, Patch, Patience, ReadError, ReadLimits, Repair, RewriteError, Slice,
};

use crate::reconcile::placed;
use crate::schedule::{Hold, Scope};
use crate::world::{World, node_index, partition_id};

const RETRY_AFTER_MS: u64 = 200;

type Read = fn(&Log, Offset, ReadLimits, Patience) -> Result<Slice, ReadError>;

/// One try at a log's damage.
struct Attempt {
    at: (usize, usize),
    p: usize,
    scope: Scope,
    log: Arc<Log>,
    /// The damage before this has been tried.
    from: Offset,
    unmended: Vec<Range<Offset>>,
}

impl World {
    /// The batches from an offset on, checked as for any send from a cold cache.
    pub fn read_verified(
        &mut self,
        log: &Log,
        read: Read,
        from: Offset,
        limits: ReadLimits,
    ) -> Result<Slice, ReadError> {
        let now_ms = self.schedule.wall_ms();
        let read = || {
            let mut slice = read(log, from, limits, Patience::Wait)?;
            slice.region.as_mut().map_or(Ok(()), |region| region.verify(now_ms)).map(|()| slice)
        };
        // A second look stops short of the damage that the first has found.
        read().or_else(|error| if let ReadError::Damaged(_) = error { read() } else { Err(error) })
    }

    /// What one verified read finds in a range, and its bytes.
    pub fn read_whole(
        &mut self,
        log: &Log,
        read: Read,
        Range { start, end }: Range<Offset>,
        bytes_max: usize,
    ) -> Option<(Slice, Vec<u8>)> {
        let limits = ReadLimits { end, bytes_max, at_least_one: true };
        let slice = self.read_verified(log, read, start, limits);
        if let Err(ReadError::Damaged(_)) = slice {
            self.count("read refused at damage");
        }
        let slice = slice.ok()?;
        let region = slice.region.as_ref()?;
        let mut bytes = vec![0; region.len()];
        region.read(&*region.open().ok()?, &mut bytes).ok()?;
        Some((slice, bytes))
    }

    /// Has a consumer read from somewhere below the high watermark of one of the replicas.
    pub fn consume(&mut self, p: usize) {
        let n =
            self.random.choice(Vec::from_iter(self.partition(p).nodes())).map(node_index).unwrap();
        let Some(seat) = self.seat(n, p).filter(|seat| seat.serves()) else { return };
        let (log, scope) = (seat.log.clone(), seat.scope);
        self.soon(scope, "consume", move |world| {
            let (start, end) = (log.positions().start, log.committed());
            if start >= end {
                return;
            }
            let from = Offset(world.random.u64(start.0..end.0));
            if world.coordinated.is_some() {
                let bytes_max = world.random.usize(..400);
                world.read_committed((n, p), &log, from, bytes_max);
            }
            if let Some((_, bytes)) = world.read_whole(&log, Log::read, from..end, usize::MAX) {
                world.check_reading((n, p), from, &bytes);
            }
        });
    }

    /// Begins a pass over a directory, unless it is offline or has one under way.
    pub fn scrub(&mut self, n: usize, d: usize) {
        let Some(scope) = self.dir_scope(n, d) else { return };
        if !std::mem::replace(&mut self.run(n, d).is_scrubbing, true) {
            self.scrub_on((n, d), scope, None);
        }
    }

    fn scrub_on(&mut self, (n, d): (usize, usize), scope: Scope, scrubber: Option<Scrubber>) {
        self.soon(scope, "scrub", move |world| {
            let dir = world.run(n, d).dir.clone();
            let begin = || world.heard((n, d), Scrubber::open(&dir));
            let is_new = scrubber.is_none();
            let Some(mut scrubber) = scrubber.or_else(begin) else {
                return world.run(n, d).is_scrubbing = false;
            };
            if is_new {
                scrubber.begin();
            }
            let damage = || Vec::from_iter(dir.logs().iter().map(|log| log.damage()));
            let (before, stepped) = (damage(), scrubber.step(&dir, world.schedule.wall_ms()));
            if damage() != before {
                world.count("scrub that found damage");
            }
            match world.rewritten((n, d), stepped).and(scrubber.read_bytes()) {
                Some(_) => world.scrub_on((n, d), scope, Some(scrubber)),
                None => world.run(n, d).is_scrubbing = false,
            }
        });
    }

    /// As `heard`, for a repair or a scrub.
    fn rewritten<T>(&mut self, at: (usize, usize), outcome: Result<T, RewriteError>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(RewriteError::Log(error)) => self.heard(at, Err::<T, _>(error)),
            Err(RewriteError::Read(ReadError::Unusable(error))) => {
                self.heard(at, Err::<T, _>(error))
            }
            Err(error) => {
                let is_the_disks = matches!(error, RewriteError::Read(ReadError::File { .. }));
                self.excuse(at, &error, is_the_disks);
                None
            }
        }
    }

    /// Begins a repair of a replica that has damage, unless one is under way.
    pub fn heal_soon(&mut self, n: usize, p: usize) {
        if self.histories[p].rotted.is_empty() {
            return;
        }
        let Some(seat) = self.seat(n, p).filter(|it| !it.log.damage().is_empty()) else { return };
        let (at, scope, log) = ((n, seat.d), seat.scope, seat.log.clone());
        if self.process(n).repairs.insert((scope, p)) {
            self.mend(Attempt { at, p, scope, log, from: Offset(0), unmended: Vec::new() });
        }
    }

    fn mend(&mut self, mut it: Attempt) {
        self.soon(it.scope, "repair", move |world| {
            let next = it.log.damage().into_iter().find(|damage| damage.offsets.end > it.from);
            let Some(Range { start, end }) = next.map(|damage| damage.offsets) else {
                return world.end_attempt(it);
            };
            let offsets = start.max(it.from)..end;
            if world.seek(&it, offsets.start..end.min(it.log.committed())).is_none() {
                world.count("repair without a copy");
                it.from = end;
                it.unmended.push(offsets);
                return world.mend(it);
            }
            let begun = Repair::begin(&it.log, offsets.start, world.schedule.wall_ms());
            match world.rewritten(it.at, begun) {
                Some(repair) => world.rewrite(it, repair, Need::Step(0)),
                None => world.end_attempt(it),
            }
        });
    }

    fn rewrite(&mut self, it: Attempt, mut repair: Repair, need: Need) {
        self.soon(it.scope, "repair", move |world| {
            let placed = match need {
                Need::Step(_) => Ok(()),
                Need::Batches(wanted) => match world.seek(&it, wanted.clone()) {
                    Some(patch) => repair.fill(&patch),
                    None => repair.leave(wanted.end),
                },
                Need::Finish => {
                    let finished = repair.finish(world.schedule.wall_ms());
                    if world.rewritten(it.at, finished) != Some(true) {
                        return world.end_attempt(it);
                    }
                    world.count("repair");
                    return world.mend(it);
                }
            };
            match world.rewritten(it.at, placed.and_then(|()| repair.step())) {
                Some(need) => world.rewrite(it, repair, need),
                None => {
                    world.heard(it.at, repair.abandon());
                    world.end_attempt(it);
                }
            }
        });
    }

    fn end_attempt(&mut self, Attempt { at: (n, _), p, scope, log, unmended, .. }: Attempt) {
        if let Some(seat) = self.seat(n, p).filter(|seat| Arc::ptr_eq(&seat.log, &log)) {
            seat.unmended = unmended;
        }
        self.after(RETRY_AFTER_MS, scope, "repair", move |world| {
            world.process(n).repairs.remove(&(scope, p));
        });
    }

    /// The checked patch that begins earliest, from any open copy on a broker that answers.
    fn seek(&mut self, it: &Attempt, wanted: Range<Offset>) -> Option<Patch> {
        let (asker, id, image) = (it.at.0, partition_id(it.p), self.image_at(it.at.0));
        let mut patches = Vec::new();
        for n in image.partition(id)?.nodes().map(node_index).filter(|_| !wanted.is_empty()) {
            let answers = self.talk(asker, n) && !self.schedule.has(n, Hold::Disks);
            for d in (0..2).filter(|_| answers) {
                let dir = &self.nodes[n].dirs[d];
                let Some(log) = dir.run.as_ref().and_then(|run| run.dir.log(id)) else { continue };
                let former = placed(&image, n, it.p).and_then(|replica| replica.former());
                let is_former = former.is_some_and(|former| former.dir == dir.id);
                if let Ok(Gift::Batches(bytes)) = log.donate(wanted.clone()) {
                    let patch = it.log.check_patch(wanted.clone(), &bytes);
                    patches.extend(patch.map(|patch| (patch, is_former)));
                }
            }
        }
        let (patch, is_former) =
            patches.into_iter().min_by_key(|it| (it.0.offsets().start, it.1))?;
        if is_former {
            self.count("repair from a former copy");
        }
        Some(patch)
    }
}
