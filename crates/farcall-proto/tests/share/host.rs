//! A host's memory, in which a piece is just a tag.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use farcall_proto::share::{Host, Location};
use farcall_proto::{WorkerId, limits};

pub struct Region {
    /// For each piece, its tag, or 0 before it is written.
    pub tags: RefCell<Vec<u64>>,
    stamp: u64,
}

pub type Memory = Rc<Region>;

/// What a piece holds on its owner.
pub fn tag_of(piece: u32) -> u64 {
    u64::from(piece) * 7 + 1
}

/// The regions that can be mapped, by stamp.
#[derive(Clone, Default)]
pub struct Files(Rc<RefCell<BTreeMap<u64, Weak<Region>>>>);

impl Files {
    pub fn create(&self, tags: Vec<u64>) -> Memory {
        let mut files = self.0.borrow_mut();
        let region = Rc::new(Region { tags: RefCell::new(tags), stamp: files.len() as u64 });
        files.insert(region.stamp, Rc::downgrade(&region));
        region
    }

    pub fn open(&self, location: &Location) -> Option<Memory> {
        self.0.borrow()[&location.stamp].upgrade()
    }
}

pub struct SimulatedHost {
    pub me: WorkerId,
    pub workers_per_host: u32,
    pub files: Files,
    /// Whether it has no memory for another piece.
    pub is_full: Rc<Cell<bool>>,
}

impl Host for SimulatedHost {
    type Memory = Memory;

    fn allocate(&self, size: u64) -> Result<Memory, String> {
        Ok(self.files.create(vec![0; size.div_ceil(limits::PIECE) as usize]))
    }

    fn write(&self, memory: &Memory, offset: u64, bytes: &[u8]) -> Result<(), String> {
        if self.is_full.get() {
            return Err("full".into());
        }
        let tag = u64::from_le_bytes(*bytes.first_chunk().unwrap());
        let earlier = std::mem::replace(&mut memory.tags.borrow_mut()[(offset / limits::PIECE) as usize], tag);
        assert_eq!(earlier, 0, "a piece is written twice");
        Ok(())
    }

    fn locate(&self, memory: &Memory) -> Option<Location> {
        Some(Location { pid: 0, descriptor: 0, file: (0, 0), stamp: memory.stamp })
    }

    fn retire(&self, memory: &Memory) -> bool {
        Rc::strong_count(memory) == 1
    }

    fn host_of(&self, worker: WorkerId) -> String {
        (worker.rank / self.workers_per_host).to_string()
    }

    fn is_near(&self, worker: WorkerId) -> bool {
        self.host_of(worker) == self.host_of(self.me)
    }
}
