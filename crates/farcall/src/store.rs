//! Stores are where workers meet. Nothing else depends on one: a group outlives its store.
//!
//! ```
//! use farcall::store::{DirectoryStore, Store};
//!
//! let folder = tempfile::tempdir()?;
//! let store = DirectoryStore::new(folder.path());
//! assert!(store.compare_set("leader", None, b"w0")?);
//! assert!(!store.compare_set("leader", None, b"w1")?);
//! assert_eq!(store.get("leader")?.as_deref(), Some(&b"w0"[..]));
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A [`TcpStore`] is shared with Python:
//!
//! ```no_run
//! use farcall::store::{Store, TcpStore};
//!
//! let store = TcpStore::new("localhost", 29500);
//! store.set("epoch", b"3")?; // Python's `store.get("epoch")` now returns b"3"
//! # Ok::<(), std::io::Error>(())
//! ```

pub use farcall_agent::Store;
pub use farcall_store::{DirectoryStore, TcpStore};
