//! This host, as the sharing machine sees it.

use std::io;
use std::sync::Arc;

use farcall_link::region::{Region, Regions};
use farcall_proto::WorkerId;
use farcall_proto::share::{Host, Location};

use crate::local::Local;
use crate::net::Network;

pub(super) type Memory = Arc<Region>;

pub(super) struct ThisHost {
    local: Arc<Local>,
    network: Arc<Network>,
    regions: Regions,
}

impl ThisHost {
    pub fn new(local: &Arc<Local>, network: &Arc<Network>, regions: &Regions) -> Self {
        Self { local: local.clone(), network: network.clone(), regions: regions.clone() }
    }
}

pub(super) fn shortage(local: &Local, size: u64, error: &io::Error) -> String {
    format!("{} has no memory for a snapshot of {size} bytes: {error}", local.name())
}

impl Host for ThisHost {
    type Memory = Memory;

    fn allocate(&self, size: u64) -> Result<Memory, String> {
        self.regions.take(size).map(Arc::new).map_err(|error| shortage(&self.local, size, &error))
    }

    fn write(&self, region: &Memory, offset: u64, bytes: &[u8]) -> Result<(), String> {
        // SAFETY: the machine writes each piece once, under its lock, and hands it out only afterwards.
        let written =
            unsafe { region.write(offset..offset + bytes.len() as u64, |piece| piece.copy_from_slice(bytes)) };
        written.map_err(|error| shortage(&self.local, region.size(), &error))
    }

    fn locate(&self, region: &Memory) -> Option<Location> {
        region.location()
    }

    fn retire(&self, region: &Memory) -> bool {
        Arc::strong_count(region) == 1 && region.retire()
    }

    fn host_of(&self, worker: WorkerId) -> String {
        self.network.peer(worker).card().map(|card| card.host.clone()).unwrap_or_default()
    }

    fn is_near(&self, worker: WorkerId) -> bool {
        self.network.find(worker).is_some_and(|peer| peer.is_near())
    }
}
