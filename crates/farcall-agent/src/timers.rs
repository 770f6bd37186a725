//! Wakes a runtime's tasks at their deadlines, so that it needs no executor's timers. The housekeeper keeps the time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use crate::local::Local;

pub(crate) struct Timers {
    local: Arc<Local>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    wakers: BTreeMap<(Instant, u64), Waker>,
    made: u64,
    /// When the housekeeper will next look.
    alarm: Option<Instant>,
}

/// Dropping it withdraws the wakening.
#[must_use]
pub struct Timer {
    timers: Arc<Timers>,
    key: (Instant, u64),
}

impl Timers {
    pub fn new(local: &Arc<Local>) -> Arc<Self> {
        Arc::new(Self { local: local.clone(), table: Mutex::default() })
    }

    pub fn set(self: &Arc<Self>, due: Instant, waker: Waker) -> Timer {
        let mut table = self.table.lock();
        table.made += 1;
        let key = (due, table.made);
        table.wakers.insert(key, waker);
        if table.alarm.is_none_or(|alarm| due < alarm) {
            table.alarm = Some(due);
            self.local.alarm.ring();
        }
        Timer { timers: self.clone(), key }
    }

    /// Wakes those that are due. Returns when to look again, which is by `latest`.
    pub fn fire(&self, latest: Instant) -> Instant {
        let mut table = self.table.lock();
        let later = table.wakers.split_off(&(Instant::now(), u64::MAX));
        let next = later.keys().next().map_or(latest, |(due, _)| latest.min(*due));
        let due = std::mem::replace(&mut table.wakers, later);
        table.alarm = Some(next);
        drop(table);
        due.into_values().for_each(Waker::wake);
        next
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let _waker = self.timers.table.lock().wakers.remove(&self.key);
    }
}
