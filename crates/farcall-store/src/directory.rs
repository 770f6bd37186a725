//! A store of files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use farcall_agent::Store;
use rustix::fs::{FlockOperation, flock};

/// How long a writer waits for the lock, whose holder may be suspended.
const PATIENCE: Duration = Duration::from_secs(10);

/// A store in a directory that every worker can reach, on a file system with `flock`.
///
/// A missing directory is made, for this user alone. It can serve one group after another, and needs
/// no cleaning in between. Python workers cannot meet here: this is not torch's `FileStore`.
#[derive(Clone, Debug)]
pub struct DirectoryStore {
    path: PathBuf,
}

impl DirectoryStore {
    /// A store in `path`, which is not touched until the store is used.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    fn file(&self, key: &str) -> PathBuf {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_:".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02x}"),
        };
        self.path.join(key.bytes().map(escape).collect::<String>() + ".value")
    }

    /// The kernel releases the lock when the file is dropped, or its holder dies.
    fn lock(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let (file, began) = (File::options().create(true).append(true).open(self.path.join("lock"))?, Instant::now());
        loop {
            match flock(&file, FlockOperation::NonBlockingLockExclusive) {
                Err(rustix::io::Errno::WOULDBLOCK) if began.elapsed() < PATIENCE => {
                    thread::sleep(Duration::from_millis(1));
                }
                outcome => return outcome.map(|()| file).map_err(Into::into),
            }
        }
    }

    /// Needs the lock. Readers need none, since they see a whole file or the one before it.
    fn write(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let draft = self.path.join("draft");
        fs::write(&draft, value)?;
        fs::rename(draft, self.file(key))
    }

    fn read(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        match fs::read(self.file(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    fn name_in(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{}: {error}", self.path.display()))
    }
}

impl Store for DirectoryStore {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.read(key).map_err(|error| self.name_in(error))
    }

    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.lock().and_then(|_lock| self.write(key, value)).map_err(|error| self.name_in(error))
    }

    fn compare_set(&self, key: &str, expected: Option<&[u8]>, value: &[u8]) -> io::Result<bool> {
        let exchange = |_lock| match self.read(key)?.as_deref() == expected {
            true => self.write(key, value).map(|()| true),
            false => Ok(false),
        };
        self.lock().and_then(exchange).map_err(|error| self.name_in(error))
    }
}
