//! A disk in memory that fails on request, and that forgets in a power cut all that it may.
//!
//! The same seed and the same calls in the same order give the same results. A file takes as much
//! room as it is long, until it has neither a name nor an open handle; folders take none.

mod content;
mod file;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use self::file::SimFile;
use self::tree::{FileRef, Inode, Node, Tree};
use super::{Disk, Entry, File, Open, Space};
use crate::Op;

type Rule = dyn Fn(Op, &Path, Option<Range<u64>>) -> Option<i32> + Send + Sync;

/// A disk in memory. Clones share it.
#[derive(Clone)]
pub struct SimDisk {
    /// Taken before any inode's lock.
    state: Arc<Mutex<State>>,
}

struct State {
    random: Rng,
    tree: Tree,
    faults: Faults,
    operations: u64,
    faults_fired: u64,
    short_io: bool,
    capacity_bytes: u64,
    used_bytes: u64,
    /// Rises each time that the process dies.
    process: u64,
    last_handle: u64,
}

#[derive(Default)]
struct Faults {
    once: BTreeMap<u64, i32>,
    from: Option<(u64, i32)>,
    rules: Vec<Arc<Rule>>,
}

enum Fault {
    /// The call fails, and a write or a sync does its damage.
    Midway(i32),
    /// The machine died before the call, which has no effect.
    Dead(i32),
}

fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

impl SimDisk {
    /// An empty disk of 1 TiB that holds only `/`.
    pub fn new(seed: u64) -> SimDisk {
        let state = State {
            random: Rng::with_seed(seed),
            tree: Tree::default(),
            faults: Faults::default(),
            operations: 0,
            faults_fired: 0,
            short_io: false,
            capacity_bytes: 1 << 40,
            used_bytes: 0,
            process: 0,
            last_handle: 0,
        };
        SimDisk { state: Arc::new(Mutex::new(state)) }
    }

    /// How many calls the disk and its files have had, which is the number of the next one.
    pub fn operations(&self) -> u64 {
        self.state.lock().operations
    }

    /// Fails the call with this number.
    pub fn fail_operation(&self, n: u64, errno: i32) {
        self.state.lock().faults.once.insert(n, errno);
    }

    /// Fails the call with this number, and all later ones, which have no effect at all.
    pub fn fail_from(&self, n: u64, errno: i32) {
        self.state.lock().faults.from = Some((n, errno));
    }

    /// Adds a lasting rule, which gives the errno for a call to fail with. It sees the current
    /// path (both, in turn, for a rename), and the byte range of a read or a write. It runs with
    /// no lock held, so it may block, to stand for a disk that hangs.
    pub fn fail_when(
        &self,
        rule: impl Fn(Op, &Path, Option<Range<u64>>) -> Option<i32> + Send + Sync + 'static,
    ) {
        self.state.lock().faults.rules.push(Arc::new(rule));
    }

    /// Withdraws all that the three `fail_` methods asked for.
    pub fn clear_faults(&self) {
        let faults = std::mem::take(&mut self.state.lock().faults);
        // A rule may own a file, and closing that takes the lock.
        drop(faults);
    }

    /// How many calls the `fail_` methods have failed since the disk was made.
    pub fn faults_fired(&self) -> u64 {
        self.state.lock().faults_fired
    }

    /// Whether reads and writes return random short counts.
    pub fn set_short_io(&self, short: bool) {
        self.state.lock().short_io = short;
    }

    /// Sets the size of the volume, which may be less than its files take already.
    pub fn set_capacity(&self, bytes: u64) {
        self.state.lock().capacity_bytes = bytes;
    }

    /// The process dies: its handles fail from now on, its locks are released, and the faults are
    /// cleared. The page cache is kept.
    pub fn kill(&self) {
        self.state.lock().end_process();
        self.clear_faults();
    }

    /// As [`kill`](Self::kill), and only a random part of what was not synced is kept.
    pub fn power_cut(&self) {
        {
            let state = &mut *self.state.lock();
            state.tree.power_cut(&mut state.random);
            for (_, file) in state.tree.files(Path::new("/")) {
                file.lock().content.power_cut(&mut state.random);
            }
            state.end_process();
        }
        self.clear_faults();
    }

    /// A file's bytes, as the page cache has them. Counts no operation.
    pub fn contents(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        let file = self.state.lock().tree.file(path.as_ref()).ok()?;
        let content = &file.lock().content;
        let mut bytes = vec![0; content.size() as usize];
        content.read(&mut bytes, 0);
        Some(bytes)
    }

    /// Durably gives a file these bytes, making it and its folders if need be. Open handles see
    /// the new bytes. Counts no operation, and ignores the capacity.
    ///
    /// # Panics
    /// If `path` is a folder, or lies under a file.
    pub fn overwrite(&self, path: impl AsRef<Path>, bytes: &[u8]) {
        let (path, state) = (path.as_ref(), &mut *self.state.lock());
        for folder in path.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
            if state.tree.node(folder).is_err() {
                state.tree.create_folder(folder).expect("a folder can be made there");
            }
        }
        let file = state.tree.file(path).or_else(|_| state.tree.create_file(path));
        let file = file.expect("a file can be made there");
        let content = &mut file.lock().content;
        state.used_bytes = state.used_bytes - content.size() + bytes.len() as u64;
        content.set_size(0);
        content.write(bytes, 0);
        content.sync();
        state.tree.sync_route(path);
    }

    /// Durably removes a file, or a folder with all that it holds, if it exists. Counts no
    /// operation.
    pub fn erase(&self, path: impl AsRef<Path>) {
        let (path, mut state) = (path.as_ref(), self.state.lock());
        let files = state.tree.files(path);
        if state.tree.remove(path).is_ok() {
            files.iter().for_each(|(_, file)| state.unlinked(file));
            state.tree.sync_route(path);
        }
    }

    /// Every file under a folder, at any depth, in order. Counts no operation.
    pub fn files(&self, root: impl AsRef<Path>) -> Vec<PathBuf> {
        self.state.lock().tree.files(root.as_ref()).into_iter().map(|(path, _)| path).collect()
    }

    /// Counts a call, and says whether it is to fail.
    fn fault(
        &self,
        op: Op,
        paths: &[&Path],
        range: Option<Range<u64>>,
        process: Option<u64>,
    ) -> Option<Fault> {
        let mut state = self.state.lock();
        let number = state.operations;
        state.operations += 1;
        if process.is_some_and(|process| process != state.process) {
            return Some(Fault::Dead(libc::EBADF));
        }
        let planned = match state.faults.from {
            Some((first, code)) if number > first => Some(Fault::Dead(code)),
            Some((first, code)) if number == first => Some(Fault::Midway(code)),
            _ => state.faults.once.remove(&number).map(Fault::Midway),
        };
        let rules = state.faults.rules.clone();
        drop(state);
        let ask = |rule: &Arc<Rule>| paths.iter().find_map(|path| rule(op, path, range.clone()));
        let fault = planned.or_else(|| rules.iter().find_map(ask).map(Fault::Midway))?;
        self.state.lock().faults_fired += 1;
        Some(fault)
    }

    fn begin(&self, op: Op, paths: &[&Path]) -> io::Result<MutexGuard<'_, State>> {
        match self.fault(op, paths, None, None) {
            Some(Fault::Midway(code) | Fault::Dead(code)) => Err(errno(code)),
            None => Ok(self.state.lock()),
        }
    }
}

impl State {
    fn free_bytes(&self) -> u64 {
        self.capacity_bytes.saturating_sub(self.used_bytes)
    }

    fn unlinked(&mut self, file: &FileRef) {
        let mut inode = file.lock();
        inode.linked = false;
        self.reclaim(&inode);
    }

    fn reclaim(&mut self, inode: &Inode) {
        if !inode.linked && inode.handles == 0 {
            self.used_bytes -= inode.content.size();
        }
    }

    fn end_process(&mut self) {
        self.process += 1;
        self.used_bytes = 0;
        for (path, file) in self.tree.files(Path::new("/")) {
            let mut inode = file.lock();
            (inode.path, inode.linked, inode.handles, inode.locked_by) = (path, true, 0, None);
            self.used_bytes += inode.content.size();
        }
    }
}

impl Disk for SimDisk {
    fn open(&self, path: &Path, mode: Open) -> io::Result<Box<dyn File>> {
        let creates = |state: &State| {
            mode == Open::CreateNew || mode == Open::WriteOrCreate && state.tree.node(path).is_err()
        };
        let op = if creates(&self.state.lock()) { Op::Create } else { Op::Open };
        let mut state = self.begin(op, &[path])?;
        let inode =
            if creates(&state) { state.tree.create_file(path) } else { state.tree.file(path) }?;
        inode.lock().handles += 1;
        state.last_handle += 1;
        let (id, process) = (state.last_handle, state.process);
        Ok(Box::new(SimFile { disk: self.clone(), inode, mode, id, process }))
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.begin(Op::Create, &[path])?.tree.create_folder(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let entries = self.begin(Op::List, &[path])?.tree.list(path)?.into_iter();
        let entry = |(name, node)| Entry { name, is_folder: matches!(node, Node::Folder(_)) };
        Ok(entries.map(entry).collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.begin(Op::Rename, &[from, to])?;
        if let Some(replaced) = state.tree.rename(from, to)? {
            state.unlinked(&replaced);
        }
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let mut state = self.begin(Op::Remove, &[path])?;
        let file = state.tree.file(path)?;
        state.tree.remove(path)?;
        state.unlinked(&file);
        Ok(())
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        let mut state = self.begin(Op::Remove, &[path])?;
        if !state.tree.list(path)?.is_empty() {
            return Err(errno(libc::ENOTEMPTY));
        }
        state.tree.remove(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        self.begin(Op::Sync, &[path])?.tree.sync_folder(path)
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let state = self.begin(Op::Stat, &[path])?;
        state.tree.node(path)?;
        Ok(Space { total_bytes: state.capacity_bytes, free_bytes: state.free_bytes() })
    }
}

impl fmt::Debug for SimDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimDisk").finish_non_exhaustive()
    }
}
