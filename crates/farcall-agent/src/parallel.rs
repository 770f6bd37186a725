//! Waits for several slow things at once.

use std::thread;

/// Applies `work` to each item, `at_once` at a time. An item that gets no thread is done on this one.
pub(crate) fn map<T: Sync, R: Send>(items: &[T], at_once: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (mut results, work) = (Vec::with_capacity(items.len()), &work);
    for batch in items.chunks(at_once) {
        thread::scope(|scope| {
            let start =
                |item| thread::Builder::new().name("farcall-ask".into()).spawn_scoped(scope, move || work(item));
            let threads: Vec<_> = batch.iter().map(start).collect();
            for (item, thread) in batch.iter().zip(threads) {
                results.push(match thread {
                    Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                    Err(_) => work(item),
                });
            }
        });
    }
    results
}
