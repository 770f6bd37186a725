use std::io;
use std::sync::{Arc, OnceLock};

use farcall::backend::{Backend, Carrier, Inlet, Native, Started, Startup};
use farcall::codec::MessagePack;
use farcall::{Error, Worker};

use crate::store::MemoryStore;
use crate::{DEADLINE, both, builder, exercise};

/// Delivers bytes between two workers of one process, with no store or listener.
#[derive(Clone, Default)]
struct Switchboard(Arc<[OnceLock<Inlet>; 2]>);

struct Line {
    from: u32,
    board: Switchboard,
}

impl Backend for Switchboard {
    fn start(self, startup: Startup) -> Result<Started, Error> {
        let from = startup.rank();
        let (started, inlet) = startup.carry(&["w0".into(), "w1".into()], Line { from, board: self.clone() })?;
        self.0[from as usize].set(inlet).map_err(|_| Error::Start(format!("rank {from} is taken")))?;
        Ok(started)
    }
}

impl Carrier for Line {
    fn send(&self, to: u32, bytes: &[u8]) -> io::Result<()> {
        self.board.0[to as usize].wait().deliver(self.from, bytes)
    }
}

#[test]
fn another_backend_carries_calls_and_references() {
    let board = Switchboard::default();
    exercise::<MessagePack>(&both(|rank| builder(rank).join(board.clone())));
}

#[test]
fn another_backend_reports_a_loss() {
    let board = Switchboard::default();
    let [w0, w1]: [Worker; 2] = both(|rank| builder(rank).join(board.clone()));
    assert_eq!(w0.call("w1", "add", (1, 2)), Ok(3));
    board.0[0].wait().lose(1);
    assert!(matches!(w0.call::<i64>("w1", "add", (1, 2)), Err(Error::Lost { worker, .. }) if worker == "w1"));
    w0.shutdown_within(DEADLINE).unwrap();
    w1.stop();
}

#[test]
fn a_backend_checks_the_builder_against_its_group() {
    let outcome = builder::<MessagePack>(0).world_size(3).join(Switchboard::default());
    assert!(matches!(outcome, Err(Error::Start(text)) if text.contains("world size is 3")));
}

#[test]
fn a_backend_can_hand_over_to_the_native_one() {
    struct Cluster {
        store: MemoryStore,
        transport: &'static str,
    }
    impl Backend for Cluster {
        fn start(self, startup: Startup) -> Result<Started, Error> {
            Native::new(self.store).listen("127.0.0.1").transports([self.transport]).start(startup)
        }
    }
    let store = MemoryStore::default();
    let workers: [Worker; 2] = both(|rank| builder(rank).join(Cluster { store: store.clone(), transport: "tcp" }));
    assert_eq!(workers[0].transport("w1"), Ok(Some("tcp".into())));
    exercise(&workers);
}
