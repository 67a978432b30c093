//! A disk that knows which of its calls have not returned, and that can be shut.
//!
//! Invariants: once it is shut no new call reaches the disk, and a file is never closed on a
//! thread that may not wait.
//!
//! A sync waits behind all that the device has been asked to read. So while syncs are frequent,
//! reads are short, the kernel does not read ahead, and the readers' threads rest half of the time.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::pool::{self, Pool};
use crate::Op;
use crate::disk::{Disk, Entry, File, Open, Space};

/// Syncs are frequent if this many have ended within a second.
const FREQUENT_SYNCS: usize = 24;
const SHORT_READ_BYTES: usize = 128 << 10;
/// A shorter read is a lookup's or a small batch's, and is followed by no rest.
const BULK_READ_BYTES: usize = 32 << 10;
const REST_MAX: Duration = Duration::from_millis(5);

thread_local! {
    static GIVES_WAY: Cell<bool> = const { Cell::new(false) };
}

/// Runs a job that leaves the disk and its core to producers, while syncs are frequent.
pub(super) fn giving_way(job: impl FnOnce()) {
    GIVES_WAY.set(true);
    job();
    GIVES_WAY.set(false);
}

/// How long this thread rests after a short read.
fn rest_after(bytes: usize, took: Duration) -> Option<Duration> {
    (GIVES_WAY.get() && bytes >= BULK_READ_BYTES).then(|| took.min(REST_MAX))
}

/// A call that has not returned.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) began: Instant,
    pub(super) op: Op,
    pub(super) path: Arc<Path>,
    pub(super) position: Option<u64>,
}

/// How many calls of one kind have returned, and how long they took together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Timing {
    pub calls: u64,
    pub spent: Duration,
}

#[derive(Clone, Debug)]
pub(super) struct WatchedDisk {
    disk: Arc<dyn Disk>,
    watch: Arc<Watch>,
}

#[derive(Debug)]
struct Watch {
    calls: Mutex<Calls>,
    closer: Pool,
}

#[derive(Debug, Default)]
struct Calls {
    /// One place for each thread that has been inside a call at the same time as the others.
    places: Vec<Option<Call>>,
    timings: [Timing; Op::Close as usize + 1],
    /// When the last few syncs ended.
    syncs: VecDeque<Instant>,
    shut: bool,
}

impl WatchedDisk {
    pub(super) fn new(disk: Arc<dyn Disk>) -> WatchedDisk {
        let watch = Watch { calls: Mutex::default(), closer: Pool::new("larch-close", 1) };
        WatchedDisk { disk, watch: Arc::new(watch) }
    }

    pub(super) fn oldest_call(&self) -> Option<Call> {
        self.watch.calls.lock().places.iter().flatten().min_by_key(|call| call.began).cloned()
    }

    pub(super) fn timing(&self, op: Op) -> Timing {
        self.watch.calls.lock().timings[op as usize]
    }

    pub(super) fn are_syncs_frequent(&self) -> bool {
        self.watch.are_syncs_frequent()
    }

    pub(super) fn shut(&self) {
        self.watch.calls.lock().shut = true;
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.watch.closer.is_idle() && self.oldest_call().is_none()
    }

    fn call<T>(&self, op: Op, path: &Path, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.watch.call(op, &path.into(), None, call)
    }
}

impl Watch {
    fn call<T>(
        &self,
        op: Op,
        path: &Arc<Path>,
        position: Option<u64>,
        call: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let place = {
            let mut calls = self.calls.lock();
            if calls.shut && op != Op::Close {
                return Err(io::Error::other("its directory is offline"));
            }
            let free = calls.places.iter().position(Option::is_none).unwrap_or_else(|| {
                calls.places.push(None);
                calls.places.len() - 1
            });
            calls.places[free] =
                Some(Call { began: Instant::now(), op, path: path.clone(), position });
            free
        };
        let result = call();
        let (ended, mut calls) = (Instant::now(), self.calls.lock());
        let began = calls.places[place].take().map_or(ended, |call| call.began);
        let timing = &mut calls.timings[op as usize];
        *timing = Timing { calls: timing.calls + 1, spent: timing.spent + (ended - began) };
        if op == Op::Sync {
            calls.syncs.truncate(FREQUENT_SYNCS - 1);
            calls.syncs.push_front(ended);
        }
        result
    }

    fn are_syncs_frequent(&self) -> bool {
        let oldest = self.calls.lock().syncs.get(FREQUENT_SYNCS - 1).copied();
        oldest.is_some_and(|ended| ended.elapsed() < Duration::from_secs(1))
    }
}

impl Disk for WatchedDisk {
    fn open(&self, path: &Path, mode: Open) -> io::Result<Box<dyn File>> {
        let path: Arc<Path> = path.into();
        let file = self.watch.call(Op::Open, &path, None, || self.disk.open(&path, mode))?;
        Ok(Box::new(WatchedFile { file: Some(file), path, watch: self.watch.clone() }))
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.call(Op::Create, path, || self.disk.create_folder(path))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        self.call(Op::List, path, || self.disk.list(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.call(Op::Rename, from, || self.disk.rename(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.call(Op::Remove, path, || self.disk.remove_file(path))
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        self.call(Op::Remove, path, || self.disk.remove_folder(path))
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        self.call(Op::Sync, path, || self.disk.sync_folder(path))
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        self.call(Op::Stat, path, || self.disk.space(path))
    }
}

#[derive(Debug)]
struct WatchedFile {
    /// `None` only while it is dropped.
    file: Option<Box<dyn File>>,
    path: Arc<Path>,
    watch: Arc<Watch>,
}

impl WatchedFile {
    fn file(&self) -> &dyn File {
        self.file.as_deref().expect("it is open until it is dropped")
    }

    fn call<T>(
        &self,
        op: Op,
        position: Option<u64>,
        call: impl FnOnce(&dyn File) -> io::Result<T>,
    ) -> io::Result<T> {
        self.watch.call(op, &self.path, position, || call(self.file()))
    }
}

impl File for WatchedFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        if !self.watch.are_syncs_frequent() {
            return self.call(Op::Read, Some(position), |file| file.read_at(buffer, position));
        }
        let (bytes, began) = (buffer.len().min(SHORT_READ_BYTES), Instant::now());
        let count = self.call(Op::Read, Some(position), |file| {
            file.fetch_exactly(position, bytes);
            file.read_at(&mut buffer[..bytes], position)
        })?;
        if let Some(rest) = rest_after(count, began.elapsed()) {
            std::thread::sleep(rest);
        }
        Ok(count)
    }

    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        self.call(Op::Write, Some(position), |file| file.write_at(parts, position))
    }

    fn size(&self) -> io::Result<u64> {
        self.call(Op::Stat, None, |file| file.size())
    }

    fn set_size(&self, bytes: u64) -> io::Result<()> {
        self.call(Op::Truncate, Some(bytes), |file| file.set_size(bytes))
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        self.call(Op::Write, None, |file| file.allocate(bytes))
    }

    fn sync(&self) -> io::Result<()> {
        self.call(Op::Sync, None, |file| file.sync())
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.call(Op::Lock, None, |file| file.try_lock())
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> Option<usize> {
        self.file().read_cached_at(buffer, position)
    }

    fn is_cached(&self, position: u64, bytes: u64) -> bool {
        self.file().is_cached(position, bytes)
    }

    fn send_to(&self, socket: BorrowedFd<'_>, position: u64, bytes: usize) -> io::Result<usize> {
        self.call(Op::Read, Some(position), |file| file.send_to(socket, position, bytes))
    }
}

impl Drop for WatchedFile {
    fn drop(&mut self) {
        let (file, path, watch) = (self.file.take(), self.path.clone(), self.watch.clone());
        let close = move || {
            let _cannot_fail = watch.call(Op::Close, &path, None, || {
                drop(file);
                Ok(())
            });
        };
        if pool::may_wait() { close() } else { self.watch.closer.spawn(close) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bulk_reads_that_give_way_rest_and_never_for_long() {
        let took = Duration::from_micros(300);
        giving_way(|| {
            assert_eq!(rest_after(SHORT_READ_BYTES, took), Some(took));
            assert_eq!(rest_after(SHORT_READ_BYTES, Duration::from_secs(9)), Some(REST_MAX));
            assert_eq!(rest_after(4096, took), None);
        });
        assert_eq!(rest_after(SHORT_READ_BYTES, took), None);
    }
}
