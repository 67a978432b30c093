//! Does the same for many replicas side by side, where each waits for the disk more than it works.

use crate::workers::pool;

/// Each thread gets at least this many replicas.
const REPLICAS_PER_THREAD: usize = 16;
const THREADS_MAX: usize = 16;

/// Gives what `work` made of each of `all`, in their order, or the first error.
pub(super) fn spread<T: Sync, U: Send, E: Send>(
    all: &[T],
    work: impl Fn(&T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    let work_on = &|share: &[T]| share.iter().map(&work).collect::<Result<Vec<U>, E>>();
    let mut shares = all.chunks(all.len().div_ceil(THREADS_MAX).max(REPLICAS_PER_THREAD));
    let own = shares.next().unwrap_or_default();
    std::thread::scope(|scope| {
        let spawn = |share| {
            let work = move || {
                // Left to the one thread that closes files, they would pile up without a bound.
                pool::allow_waiting();
                work_on(share)
            };
            (share, std::thread::Builder::new().spawn_scoped(scope, work))
        };
        let others = Vec::from_iter(shares.map(spawn));
        let mut made = work_on(own)?;
        for (share, thread) in others {
            made.extend(match thread {
                Ok(thread) => thread.join().expect("a panic ends the process"),
                Err(_) => work_on(share),
            }?);
        }
        Ok(made)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_their_order_and_the_first_error_wins() {
        for count in [0, 1, 17, 1000] {
            let all = Vec::from_iter(0..count);
            assert_eq!(spread(&all, |&it| Ok::<_, ()>(it)), Ok(all.clone()));
        }
        let all = Vec::from_iter(0..1000);
        assert_eq!(spread(&all, |&it| if it < 700 { Ok(it) } else { Err(it) }), Err(700));
    }

    #[test]
    fn every_thread_closes_its_own_files() {
        pool::allow_waiting();
        assert_eq!(spread(&[(); 100], |()| Ok::<_, ()>(pool::may_wait())), Ok(vec![true; 100]));
    }
}
