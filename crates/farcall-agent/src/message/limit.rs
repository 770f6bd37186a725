//! Ends a channel's waits for its hardware, when the message that they are for is no longer wanted.

use std::cell::OnceCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farcall_link::channel::WaitLimit;

use crate::Error;
use crate::local::{Local, deadline};
use crate::net::Peer;

/// A block that came in time has this long to be copied, even if its sender has died or its call is due meanwhile.
const GRACE: Duration = Duration::from_secs(1);

/// While this lives, the waits of channels on this thread are limited.
pub(crate) struct Limit {
    _waits: WaitLimit,
    /// Why a wait was ended.
    cause: Rc<OnceCell<Error>>,
}

impl Limit {
    pub fn of_sending(local: &Arc<Local>, peer: &Arc<Peer>, due: Option<Instant>) -> Self {
        Self::new(local, peer, due, Duration::ZERO)
    }

    /// Without `due`, the agent's timeout counts.
    pub fn of_receiving(local: &Arc<Local>, peer: &Arc<Peer>, due: Option<Instant>) -> Self {
        Self::new(local, peer, due.or_else(|| deadline(local.timeout())), GRACE)
    }

    fn new(local: &Arc<Local>, peer: &Arc<Peer>, due: Option<Instant>, grace: Duration) -> Self {
        let (local, peer, began) = (local.clone(), peer.clone(), Instant::now());
        let check = move || {
            if local.runtime.is_interruptible() && local.runtime.interrupted() {
                return Err(Error::Interrupted);
            }
            if began.elapsed() < grace {
                return Ok(());
            }
            local.check_running()?;
            peer.check_live()?;
            if due.is_some_and(|due| Instant::now() >= due) { Err(Error::Timeout("the device".into())) } else { Ok(()) }
        };
        let cause = Rc::new(OnceCell::new());
        let noted = cause.clone();
        let note = move |error: Error| io::Error::other(noted.get_or_init(|| error).clone());
        Self { _waits: WaitLimit::new(move || check().map_err(&note)), cause }
    }

    /// What a channel's error means. `failure` says what could not be done.
    pub fn explain(&self, failure: &str, error: io::Error) -> Error {
        // A channel in Python passes on only the text of an error. An interruption travels by itself.
        if let Some(cause) = self.cause.get().filter(|cause| **cause != Error::Interrupted) {
            return cause.clone();
        }
        error.downcast::<Error>().unwrap_or_else(|error| {
            let text = format!("{failure}: {error}");
            if error.kind() == io::ErrorKind::OutOfMemory { Error::Memory(text) } else { Error::Message(text) }
        })
    }
}
