//! A bounded set of threads that take jobs in order. Threads start on demand and end when idle.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

const IDLE_LIMIT: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static MAY_WAIT: Cell<bool> = const { Cell::new(false) };
    /// `Some` within [`corked`]: the pools to wake at its end.
    static CORKED: RefCell<Option<Vec<Pool>>> = const { RefCell::new(None) };
}

/// Runs `work`, which does not wait, and only then wakes the writers for the appends that it has
/// queued. So what a client has pipelined costs one hop between threads, and one write.
pub fn corked<T>(work: impl FnOnce() -> T) -> T {
    struct Cork(Option<Vec<Pool>>);
    impl Drop for Cork {
        fn drop(&mut self) {
            CORKED.replace(self.0.take()).iter().flatten().for_each(Pool::wake);
        }
    }
    let _cork = Cork(CORKED.replace(Some(Vec::new())));
    work()
}

/// Whether this thread is one that may wait for a disk.
pub(crate) fn may_wait() -> bool {
    MAY_WAIT.get()
}

/// Makes this thread one that may wait for a disk, so that it closes its files itself.
pub(crate) fn allow_waiting() {
    MAY_WAIT.set(true);
}

#[derive(Clone)]
pub(super) struct Pool(Arc<Shared>);

struct Shared {
    name: &'static str,
    threads_max: usize,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    threads: usize,
    running: usize,
    stopped: bool,
}

impl Pool {
    pub(super) fn new(name: &'static str, threads_max: usize) -> Pool {
        Pool(Arc::new(Shared { name, threads_max, state: Mutex::default(), work: Condvar::new() }))
    }

    /// Queues a job. A stopped pool drops it.
    pub(super) fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        self.queue(job);
        self.wake();
    }

    /// As [`Pool::spawn`], but the job may wait until the pool is woken.
    pub(super) fn queue(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if !state.stopped {
            state.queue.push_back(Box::new(job));
        }
    }

    /// Wakes it, at the end of [`corked`] if this runs within that.
    pub(super) fn wake_soon(&self) {
        let is_noted = CORKED.with_borrow_mut(|corked| {
            let Some(pools) = corked else { return false };
            if !pools.iter().any(|pool| Arc::ptr_eq(&pool.0, &self.0)) {
                pools.push(self.clone());
            }
            true
        });
        if !is_noted {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        let mut state = self.0.state.lock();
        if state.queue.is_empty() {
            return;
        }
        let wanted = (state.running + state.queue.len()).min(self.0.threads_max);
        if state.threads < wanted {
            let shared = self.0.clone();
            let thread = std::thread::Builder::new().name(self.0.name.into());
            // If no thread can be had, the job waits for one that exists or for the next try.
            state.threads += usize::from(thread.spawn(move || shared.work()).is_ok());
        }
        drop(state);
        self.0.work.notify_one();
    }

    /// Runs `job` for every item, side by side, and waits for them all.
    pub(super) fn for_each<T: Send + 'static>(
        &self,
        mut items: Vec<T>,
        job: impl Fn(T) + Clone + Send + 'static,
    ) {
        let Some(own) = items.pop() else { return };
        let (running, all_ended) = mpsc::channel::<()>();
        for item in items {
            let (job, running) = (job.clone(), running.clone());
            self.spawn(move || {
                job(item);
                drop(running);
            });
        }
        drop(running);
        job(own);
        all_ended.iter().for_each(drop);
    }

    /// Drops the jobs that have not begun, and all later ones.
    pub(super) fn stop(&self) {
        let dropped = {
            let mut state = self.0.state.lock();
            state.stopped = true;
            std::mem::take(&mut state.queue)
        };
        self.0.work.notify_all();
        drop(dropped);
    }

    pub(super) fn is_idle(&self) -> bool {
        let state = self.0.state.lock();
        state.running == 0 && state.queue.is_empty()
    }
}

impl Shared {
    fn work(&self) {
        allow_waiting();
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.queue.pop_front() {
                state.running += 1;
                MutexGuard::unlocked(&mut state, job);
                state.running -= 1;
            } else if state.stopped
                || self.work.wait_for(&mut state, IDLE_LIMIT).timed_out() && state.queue.is_empty()
            {
                state.threads -= 1;
                return;
            }
        }
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pool({})", self.0.name)
    }
}
