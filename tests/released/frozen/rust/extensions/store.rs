use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use farcall::Worker;
use farcall::backend::Native;
use farcall::store::Store;

use crate::{both, builder, exercise};

#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Store for MemoryStore {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }

    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn compare_set(&self, key: &str, expected: Option<&[u8]>, value: &[u8]) -> io::Result<bool> {
        let mut entries = self.0.lock().unwrap();
        let matches = entries.get(key).map(Vec::as_slice) == expected;
        if matches {
            entries.insert(key.into(), value.into());
        }
        Ok(matches)
    }
}

#[test]
fn workers_meet_in_another_store_and_then_do_without_it() {
    let store = MemoryStore::default();
    let workers: [Worker; 2] = both(|rank| builder(rank).join(Native::new(store.clone()).listen("127.0.0.1")));
    assert!(!std::mem::take(&mut *store.0.lock().unwrap()).is_empty());
    exercise(&workers);
}
