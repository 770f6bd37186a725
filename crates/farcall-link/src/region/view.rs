//! The file behind a region, as a reader has it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use farcall_proto::share::Location;
use rustix::fs::{self, FlockOperation, Mode, OFlags, SealFlags};
use rustix::mm::MapFlags;

use super::file::{File, STAMP};
use super::mapping::Mapping;
use crate::Buffer;
use crate::fork::Private;

/// A region's file, open for reading and locked against reuse.
pub struct View {
    descriptor: Private<OwnedFd>,
    size: u64,
}

/// Keeps a region's file from being retired or reused, without a descriptor.
pub struct Pin {
    _mapping: Mapping,
}

fn open(path: String, flags: OFlags) -> io::Result<Private<OwnedFd>> {
    Private::open(|| Ok(fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())?))
}

fn stale() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "the snapshot is not in that file")
}

impl View {
    /// Opens the region of `size` bytes that another process keeps.
    pub fn open(location: &Location, size: u64) -> io::Result<Self> {
        // This only names the file. Opening whatever else another process has there could disturb it.
        let path = open(format!("/proc/{}/fd/{}", location.pid, location.descriptor), OFlags::PATH)?;
        let status = fs::fstat(&path)?;
        if (status.st_dev, status.st_ino) != location.file || !fs::FileType::from_raw_mode(status.st_mode).is_file() {
            return Err(stale());
        }
        Self::lock(&path, location.stamp, size)
    }

    pub(super) fn of_own(file: &File, size: u64) -> io::Result<Self> {
        Self::lock(&file.descriptor, file.location().stamp, size)
    }

    fn lock(file: &OwnedFd, stamp: u64, size: u64) -> io::Result<Self> {
        let descriptor = open(format!("/proc/self/fd/{}", file.as_raw_fd()), OFlags::RDONLY | OFlags::NONBLOCK)?;
        let is_sealed = fs::fcntl_get_seals(&descriptor)?.contains(SealFlags::SHRINK);
        let capacity = (fs::fstat(&descriptor)?.st_size as u64).saturating_sub(STAMP as u64);
        fs::flock(&descriptor, FlockOperation::NonBlockingLockShared)?;
        let mut found = [0; STAMP];
        rustix::io::pread(&descriptor, &mut found, capacity)?;
        let is_right = is_sealed && size <= capacity && found == stamp.to_le_bytes();
        if is_right { Ok(Self { descriptor, size }) } else { Err(stale()) }
    }

    /// The region's bytes. What is written to them stays in this process.
    pub fn map(&self) -> io::Result<Buffer> {
        let mapping = Mapping::new(&self.descriptor, self.size as usize, MapFlags::PRIVATE)?;
        let start = mapping.start;
        // SAFETY: the mapping is new and private, and the file cannot shrink. Its keeper writes only the parts that
        // it has not handed out.
        Ok(unsafe { Buffer::within(Arc::new(Box::new(mapping)), start, self.size as usize) })
    }

    /// Makes the lock outlast this view and its buffers, in this process only.
    pub fn pin(&self) -> io::Result<Pin> {
        Ok(Pin { _mapping: Mapping::new(&self.descriptor, 1, MapFlags::PRIVATE)?.unforked()? })
    }
}
