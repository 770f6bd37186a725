//! Groups whose bytes a backend delivers, in place of the store and the transports.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::{fmt, thread};

use farcall_link::fork::Private;
use farcall_link::transport::relay;
use farcall_proto::WorkerId;
use farcall_proto::card::Card;

use crate::{Agent, Config, Error, Runtime};

/// Carries bytes between the workers of a fixed-size group, reliably and in order.
pub trait Carrier: Send + Sync + 'static {
    /// Takes `bytes` to the worker of rank `to`, where they go to [`Inlet::deliver`]. It may block. It
    /// is called on one thread for each peer, and an error loses that peer.
    fn send(&self, to: u32, bytes: &[u8]) -> io::Result<()>;
}

/// Where a backend hands in what has come for this worker.
#[derive(Clone)]
pub struct Inlet(Arc<BTreeMap<u32, Private<UnixStream>>>);

impl fmt::Debug for Inlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inlet").field("ranks", &self.0.keys()).finish()
    }
}

impl Inlet {
    /// Takes in bytes that the worker of rank `from` sent. Waits while the agent catches up.
    pub fn deliver(&self, from: u32, bytes: &[u8]) -> io::Result<()> {
        let unknown = || io::Error::new(io::ErrorKind::InvalidInput, format!("rank {from} is not a peer"));
        match (&**self.0.get(&from).ok_or_else(unknown)?).write_all(bytes) {
            // The peer is lost, or this worker has shut down, and nothing more is wanted.
            Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => Ok(()),
            other => other,
        }
    }

    /// Says that nothing more will come from the worker of rank `from`.
    pub fn lose(&self, from: u32) {
        if let Some(relay) = self.0.get(&from) {
            let _already_closed = relay.shutdown(Shutdown::Both);
        }
    }
}

impl Agent {
    /// Starts an agent in a group whose members are `names`, by rank. A group of one opens no socket.
    /// Requests queue until [`serve`](Self::serve).
    pub fn carried(
        mut config: Config,
        runtime: Arc<dyn Runtime>,
        names: &[String],
        carrier: Arc<dyn Carrier>,
    ) -> Result<(Arc<Self>, Inlet), Error> {
        if names.get(config.rank as usize) != Some(&config.name) {
            return Err(Error::Start(format!(
                "{:?} is not the worker of rank {} in {names:?}",
                config.name, config.rank
            )));
        }
        if let Some(repeated) =
            names.iter().enumerate().find_map(|(rank, name)| names[..rank].contains(name).then_some(name))
        {
            return Err(Error::Start(format!("the name {repeated:?} is not unique")));
        }
        config.size = Some(names.len() as u32);
        // No worker of such a group restarts, so all can know each other's incarnation.
        let agent = Self::launch(config, runtime, 0, Vec::new(), None)?;
        match agent.attach(names, &carrier) {
            Ok(inlet) => Ok((agent, inlet)),
            Err(error) => {
                agent.stop();
                Err(Error::Start(format!("{} cannot start: {error}", agent.local.name())))
            }
        }
    }

    fn attach(&self, names: &[String], carrier: &Arc<dyn Carrier>) -> io::Result<Inlet> {
        let mut relays = BTreeMap::new();
        for (name, rank) in names.iter().zip(0..).filter(|(_, rank)| *rank != self.id().rank) {
            let card = Card {
                id: WorkerId { rank, incarnation: 0 },
                name: name.clone(),
                device_maps: BTreeMap::new(),
                definitions: Default::default(),
                drops_abandoned_calls: false,
                ..Card::clone(self.card())
            };
            let (peer, _) =
                self.members.enrol(&card, None).map_err(|refusal| io::Error::other(format!("{refusal:?}")))?;
            let (near, far) = relay::pair()?;
            self.network.adopt_link(&peer, near, "backend");
            relays.insert(rank, far);
        }
        let inlet = Inlet(Arc::new(relays));
        for &rank in inlet.0.keys() {
            let (inlet, carrier, runtime) = (inlet.clone(), carrier.clone(), self.local.runtime.clone());
            thread::Builder::new().name("farcall-carry".into()).spawn(move || {
                let mut bytes = vec![0; farcall_proto::limits::FRAME];
                while let Ok(count @ 1..) = (&*inlet.0[&rank]).read(&mut bytes)
                    && carrier.send(rank, &bytes[..count]).is_ok()
                {}
                inlet.lose(rank);
                runtime.retire_thread();
            })?;
        }
        Ok(inlet)
    }
}
