//! Backends bring a group together and deliver its bytes.
//!
//! [`Native`] is the built-in one. Another crate's backend either sets up a `Native` and hands over to
//! it, or delivers the bytes itself as a [`Carrier`].

mod native;

use std::fmt;
use std::sync::Arc;

use farcall_agent::{Agent, Config, Runtime};
pub use farcall_agent::{Carrier, Inlet};

use crate::Error;
use crate::error::convert;
pub use native::Native;

/// A way to join a group. The type that implements it holds the backend's options.
pub trait Backend {
    /// Joins the group, by [`Startup::carry`] or through another backend.
    fn start(self, startup: Startup) -> Result<Started, Error>;
}

/// A worker that is about to start.
pub struct Startup {
    pub(crate) config: Config,
    pub(crate) runtime: Arc<dyn Runtime>,
}

/// A worker that has started. It serves calls once the backend has returned this.
#[must_use]
pub struct Started(pub(crate) Arc<Agent>);

impl Startup {
    /// The worker's name.
    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// The worker's rank.
    pub fn rank(&self) -> u32 {
        self.config.rank
    }

    /// The size of the group, if the builder fixed one.
    pub fn world_size(&self) -> Option<u32> {
        self.config.size
    }

    /// Starts the worker in a group whose members are `names`, by rank. What it sends goes to `carrier`,
    /// and the backend gives what comes for it to the inlet. All members must have the same channels.
    pub fn carry(self, names: &[String], carrier: impl Carrier) -> Result<(Started, Inlet), Error> {
        if let Some(size) = self.config.size.filter(|size| *size as usize != names.len()) {
            return Err(Error::Start(format!("the world size is {size}, but the backend's group is {names:?}")));
        }
        let (agent, inlet) = Agent::carried(self.config, self.runtime, names, Arc::new(carrier)).map_err(convert)?;
        Ok((Started(agent), inlet))
    }
}

impl fmt::Debug for Startup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Startup").field("name", &self.name()).field("rank", &self.rank()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Started {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Started").field(&self.0.card().name).finish()
    }
}
