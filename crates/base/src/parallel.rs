//! Threads for work on many items, with a bound on how far they run ahead.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crossbeam_channel::bounded;

use crate::lock;

/// Gives `consume` the results of `work` in the items' order. About `threads` results exist at a time, and no more
/// work is begun once `consume` has returned.
pub fn ordered<T, U: Send, R>(
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    threads: usize,
    work: impl Fn(T) -> U + Sync,
    consume: impl FnOnce(&mut dyn Iterator<Item = U>) -> R,
) -> R {
    let items = items.into_iter();
    if threads <= 1 {
        return consume(&mut items.map(work));
    }
    // Even a single item gets its thread, so that it overlaps with what `consume` does first.
    let threads = threads.min(items.size_hint().1.unwrap_or(usize::MAX)).max(1);
    let items = Mutex::new(items);
    thread::scope(|scope| {
        let (queue, queued) = bounded(threads);
        for queue in vec![queue; threads] {
            let (items, work) = (&items, &work);
            scope.spawn(move || {
                loop {
                    let (answer, answered) = bounded(1);
                    let mut items = lock(items);
                    let Some(item) = items.next().filter(|_| queue.send(answered).is_ok()) else { return };
                    drop(items);
                    let _ = answer.send(work(item));
                }
            });
        }
        consume(&mut queued.into_iter().map(|answered| answered.recv().expect("a worker panicked")))
    })
}

/// The results of `work` in the items' order, or the error of the first item that fails. After an error no more work is
/// begun.
pub fn map<T, U: Send, E: Send>(
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    threads: usize,
    work: impl Fn(T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    let items = items.into_iter();
    let threads = threads.min(items.size_hint().1.unwrap_or(usize::MAX)).max(1);
    if threads == 1 {
        return items.map(work).collect();
    }
    let (items, failed) = (Mutex::new(items.enumerate()), AtomicBool::new(false));
    let worker = || {
        let next = std::iter::from_fn(|| lock(&items).next().filter(|_| !failed.load(Relaxed)));
        let attempt = |item| work(item).inspect_err(|_| failed.store(true, Relaxed));
        next.map(|(index, item)| (index, attempt(item))).collect::<Vec<_>>()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a worker panicked")).collect()
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn ordered_work_stops_soon_after_its_consumer() {
        let begun = AtomicUsize::new(0);
        let work = |item: usize| (begun.fetch_add(1, Relaxed), item * 2).1;
        assert_eq!(ordered(0.., 3, work, |results| results.take(4).collect::<Vec<_>>()), [0, 2, 4, 6]);
        assert!(begun.into_inner() <= 4 + 3);
    }

    #[test]
    fn a_single_item_is_begun_before_its_result_is_asked_for() {
        let (begin, begun) = bounded(1);
        let wait = |_: &mut dyn Iterator<Item = _>| begun.recv_timeout(std::time::Duration::from_secs(60));
        assert_eq!(ordered([7], 2, |item| begin.send(item), wait), Ok(7));
    }

    #[test]
    fn mapping_keeps_order_and_reports_an_error() {
        assert_eq!(map(0..100, 4, Ok::<u32, ()>), Ok((0..100).collect()));
        assert_eq!(map(0.., 4, |item: u32| if item == 9 { Err(item) } else { Ok(()) }), Err(9));
    }

    #[test]
    fn of_several_errors_the_first_items_is_reported() {
        // Each thread gets one item, and then any of them can get the first that fails.
        let together = std::sync::Barrier::new(4);
        let work = |item: u32| (together.wait(), if item < 4 { Ok(()) } else { Err(item) }).1;
        for _ in 0..100 {
            assert_eq!(map(0..8, 4, work), Err(4));
        }
    }
}
