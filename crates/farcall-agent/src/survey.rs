//! Asks the workers of a group for their [`Status`], from outside it.

use std::sync::Arc;
use std::time::Duration;

use farcall_link::host::{self, Beacon};
use farcall_proto::card::Card;
use farcall_proto::handshake::Purpose;
use serde::de::DeserializeOwned;

use crate::group::Directory;
use crate::net::{DialError, Dialer, Distance};
use crate::status::{Stacks, Status};
use crate::{Error, Settings, Store, parallel};

/// Bytes in one worker's answer.
const MOST_BYTES: u64 = 16 << 20;
/// Workers asked at once.
const AT_ONCE: usize = 32;
const WRONG_SECRET: &str = "it has another secret; set FARCALL_SECRET or FARCALL_SECRET_FILE as for the workers";

/// What one worker has said.
pub struct Answer {
    /// The worker.
    pub card: Card,
    /// Its status, or the reason that it gave none.
    pub status: Result<Status, String>,
    /// Set if they were asked for, and it has given its status.
    pub stacks: Option<Stacks>,
}

/// Asks each worker that `store` lists for its status, and `with_stacks` for those too, allowing each answer `limit`.
/// Gives the answers by rank.
pub fn survey(
    store: Arc<dyn Store>,
    settings: &Settings,
    limit: Duration,
    with_stacks: bool,
) -> Result<Vec<Answer>, Error> {
    let directory = Directory { store, secret: settings.secret.clone() };
    let cards = directory.listed().map_err(|error| Error::Start(format!("cannot read the store: {error}")))?;
    let (host, transports, handshakes) = (host::id(), &settings.transports(), &Arc::default());
    let beacon = Beacon::light(u64::from_le_bytes(farcall_link::random())).ok();
    let answer = |(target, sealed): &(Card, bool)| {
        let (name, distance) = ("farcall status", Distance::of(target, &host, beacon.as_ref()));
        let dialer = Dialer { name, secret: &settings.secret, transports, handshakes, target, distance, limit };
        let status = if *sealed { ask(&dialer, &Purpose::Status) } else { Err(WRONG_SECRET.to_owned()) };
        let stacks = (with_stacks && status.is_ok()).then(|| ask::<Stacks>(&dialer, &Purpose::Stacks)?);
        Answer { card: target.clone(), status, stacks }
    };
    Ok(parallel::map(&cards, AT_ONCE, answer))
}

fn ask<T: DeserializeOwned>(dialer: &Dialer<'_>, purpose: &Purpose) -> Result<T, String> {
    dialer.ask(purpose).and_then(|asked| asked.read(MOST_BYTES)).map_err(|error| match error {
        DialError::Refused(_) => WRONG_SECRET.to_owned(),
        other => other.explain(dialer.target, &dialer.target.name),
    })
}
