//! The simulated disk as one process sees it, and the traps that a test sets on it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use larch_storage::Op;
use larch_storage::disk::sim::SimDisk;
use larch_storage::disk::{Disk, Entry, File, Open, Space};
use nix::libc::EIO;
use parking_lot::{Condvar, Mutex, RwLock};

/// Keeps the threads of a process that has died away from its successor's files.
#[derive(Debug)]
pub struct Process(RwLock<Option<SimDisk>>);

impl Process {
    pub fn on(disk: &SimDisk) -> Arc<Process> {
        Arc::new(Process(RwLock::new(Some(disk.clone()))))
    }

    pub fn end(&self) {
        *self.0.write() = None;
    }

    fn call<T>(&self, call: impl FnOnce(&SimDisk) -> io::Result<T>) -> io::Result<T> {
        self.0.read().as_ref().map_or(Err(io::Error::from_raw_os_error(EIO)), call)
    }
}

impl Disk for Process {
    fn open(&self, path: &Path, mode: Open) -> io::Result<Box<dyn File>> {
        self.call(|disk| disk.open(path, mode))
    }
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.call(|disk| disk.create_folder(path))
    }
    fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        self.call(|disk| disk.list(path))
    }
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.call(|disk| disk.rename(from, to))
    }
    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.call(|disk| disk.remove_file(path))
    }
    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        self.call(|disk| disk.remove_folder(path))
    }
    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        self.call(|disk| disk.sync_folder(path))
    }
    fn space(&self, path: &Path) -> io::Result<Space> {
        self.call(|disk| disk.space(path))
    }
}

/// What a trap does to the calls that it catches.
#[derive(Clone, Copy, Debug)]
pub enum Harm {
    /// The node dies in this call.
    Crash,
    /// So many calls fail with this errno.
    Fail(i32, usize),
    /// This call waits.
    Hold,
}

/// Springs at one of the calls that it watches, and is lifted when it is dropped.
pub struct Trap(Arc<(Mutex<Catch>, Condvar)>);

#[derive(Default)]
struct Catch {
    seen: usize,
    first: Option<PathBuf>,
    lifted: bool,
}

impl Trap {
    /// Lets `spared` watched calls pass first. The test's own calls do not count.
    pub fn set(
        disk: &SimDisk,
        harm: Harm,
        spared: usize,
        watched: impl Fn(Op, &Path) -> bool + Send + Sync + 'static,
    ) -> Trap {
        let trap = Trap(Arc::default());
        let (shared, machine, tester) = (trap.0.clone(), disk.clone(), thread::current().id());
        disk.fail_when(move |op, path, _| {
            let mut catch = shared.0.lock();
            if catch.lifted || thread::current().id() == tester || !watched(op, path) {
                return None;
            }
            catch.seen += 1;
            let caught_before = catch.seen.checked_sub(spared + 1)?;
            catch.first.get_or_insert_with(|| path.to_owned());
            match harm {
                Harm::Crash => {
                    machine.fail_from(0, EIO);
                    Some(EIO)
                }
                Harm::Fail(errno, calls) => (caught_before < calls).then_some(errno),
                Harm::Hold => {
                    shared.1.wait_while(&mut catch, |it| caught_before == 0 && !it.lifted);
                    None
                }
            }
        });
        trap
    }

    /// The path of the call at which it sprang.
    pub fn sprung(&self) -> Option<PathBuf> {
        self.0.0.lock().first.clone()
    }

    /// Returns as [`Trap::sprung`] does, for good.
    pub fn lift(&self) -> Option<PathBuf> {
        self.0.0.lock().lifted = true;
        self.0.1.notify_all();
        self.sprung()
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        self.lift();
    }
}

/// Whose calls a sweep counts. Apart from the others, whose number depends on timing, the move's
/// own come in nearly the same order each time, so that a sweep passes none over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller {
    Move,
    AppendsAndUpkeep,
}

impl Caller {
    pub fn now() -> Caller {
        match thread::current().name() {
            Some("larch-write" | "larch-sync" | "larch-marks" | "larch-keeper") => {
                Caller::AppendsAndUpkeep
            }
            _ => Caller::Move,
        }
    }
}

pub fn is_staged(path: &Path) -> bool {
    path.to_string_lossy().contains(".staging")
}
