//! One GPU, as this process reaches it.

use std::any::Any;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Framework;
use crate::runtime::{Runtime, Stream};

/// They last as long as the process, since torch's allocator keeps memory for each stream that it has seen.
static OWN_STREAMS: Mutex<BTreeMap<u16, Stream>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub struct Gpu {
    pub runtime: &'static Runtime,
    pub framework: Arc<dyn Framework>,
    pub index: u16,
    /// torch's streams come from a pool, which it also hands out to the program.
    pub own_stream: Stream,
}

impl Gpu {
    pub fn open(framework: Arc<dyn Framework>, index: u16) -> io::Result<Self> {
        let mut gpu = Self { runtime: Runtime::get()?, framework, index, own_stream: Stream(0) };
        let _current = gpu.enter()?;
        gpu.own_stream = match OWN_STREAMS.lock().entry(index) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown.insert(gpu.runtime.new_stream()?),
        };
        Ok(gpu)
    }

    /// Makes this the current device, for as long as the result lives.
    pub fn enter(&self) -> io::Result<Option<Box<dyn Any>>> {
        if self.runtime.is_current(self.index)? {
            return Ok(None);
        }
        let guard = self.framework.enter_device(self.index)?;
        // torch puts off telling CUDA of a device on which it has not started.
        self.runtime.make_current(self.index)?;
        Ok(Some(guard))
    }
}
