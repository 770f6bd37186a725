//! Moves bytes on every open link. Any thread may, and none waits for another.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use farcall_link::transport::Stream;
use farcall_link::{Buffer, Poller};
use farcall_proto::frame::Assembler;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Peer;
use crate::Agent;
use crate::call::Ending;

/// Bytes read from one link before the others get their turn.
const TURN: usize = 512 << 10;
/// With only links in memory, the kernel is asked on one poll in this many, to notice deaths.
const KERNEL_POLLS: u64 = 256;
/// How long a peer's other link may go on delivering after one has failed.
const GRACE: Duration = Duration::from_millis(500);

pub(crate) struct Link {
    token: u64,
    peer: Arc<Peer>,
    stream: Arc<dyn Stream>,
    pub transport: String,
    /// `None` once the link has ended.
    assembler: Mutex<Option<Assembler<Buffer>>>,
    /// Whether the peer writes to this link.
    used_by_peer: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Links {
    by_token: RwLock<FxHashMap<u64, Arc<Link>>>,
    in_memory: RwLock<Arc<[Arc<Link>]>>,
    /// The one link that is not in memory, if there is just one. Reading it blindly saves asking epoll first.
    lone_socket: RwLock<Option<Arc<Link>>>,
    sockets: AtomicUsize,
    tokens: AtomicU64,
    polls: AtomicU64,
    /// The peers with bytes that are ready to be written.
    backlogged: Mutex<Vec<Arc<Peer>>>,
    any_backlog: AtomicBool,
}

/// How soon queued bytes must be written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    /// With the next message to the peer, or within a tick.
    Soon,
}

impl Links {
    pub fn has_sockets(&self) -> bool {
        self.sockets.load(Relaxed) > 0
    }

    /// Asks every link to signal when it needs attention. Returns whether one does already.
    pub fn arm(&self, poller: &Poller) -> bool {
        let mut due = self.in_memory.read().iter().fold(false, |due, link| due | link.stream.arm(false));
        if self.any_backlog.load(Relaxed) {
            for link in self.backlogged.lock().iter().filter_map(|peer| peer.connection.lock().links.first().cloned()) {
                if link.stream.in_memory() {
                    due |= link.stream.arm(true);
                } else {
                    poller.watch_writes(link.stream.fd(), link.token, true);
                }
            }
        }
        due
    }

    pub fn disarm(&self) {
        self.in_memory.read().iter().for_each(|link| link.stream.disarm());
    }

    fn edit(&self, change: impl FnOnce(&mut FxHashMap<u64, Arc<Link>>)) {
        let mut links = self.by_token.write();
        change(&mut links);
        let in_memory: Arc<[_]> = links.values().filter(|link| link.stream.in_memory()).cloned().collect();
        self.sockets.store(links.len() - in_memory.len(), Relaxed);
        let lone = links.values().find(|link| !link.stream.in_memory()).filter(|_| links.len() == in_memory.len() + 1);
        *self.lone_socket.write() = lone.cloned();
        *self.in_memory.write() = in_memory;
    }
}

impl Agent {
    /// Starts using `stream`. `greet` may write to it first, and the peer cannot be lost meanwhile.
    pub(crate) fn add_link(
        &self,
        peer: &Arc<Peer>,
        stream: Arc<dyn Stream>,
        transport: &str,
        greet: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let link = Arc::new(Link {
            token: self.links.tokens.fetch_add(1, Relaxed),
            peer: peer.clone(),
            stream,
            transport: transport.to_owned(),
            assembler: Mutex::new(Some(Assembler::default())),
            used_by_peer: AtomicBool::new(false),
        });
        {
            let _no_loss = peer.delivery.lock();
            if peer.is_gone() {
                return Err(ErrorKind::ConnectionAborted.into());
            }
            greet()?;
            self.links.edit(|links| drop(links.insert(link.token, link.clone())));
            peer.connection.lock().links.push(link.clone());
            if peer.outbox.attach(&link.stream) {
                peer.costly_writes.store(!link.stream.in_memory(), Relaxed);
            }
            peer.linked.store(true, Relaxed);
        }
        match self.scheduler.poller.add(link.stream.fd(), link.token) {
            // The handshake may have read ahead, and the kernel will not report those bytes again.
            Ok(()) => drop(self.read_link(&link)),
            Err(error) => self.lose(peer, Ending::failure(format!("its link cannot be watched: {error}"))),
        }
        self.flush(peer, Urgency::Now);
        self.ensure_attention();
        self.changed.notify();
        Ok(())
    }

    pub(crate) fn close_links(&self, peer: &Peer) {
        peer.outbox.close();
        let links = std::mem::take(&mut peer.connection.lock().links);
        links.iter().for_each(|link| self.close_link(link));
    }

    fn close_link(&self, link: &Link) {
        self.scheduler.poller.remove(link.stream.fd());
        link.stream.close();
        self.links.edit(|links| drop(links.remove(&link.token)));
    }

    /// Reads and writes whatever can be, and returns about how many bytes that was. `signalled` says
    /// that the kernel has news.
    pub(crate) fn poll_links(&self, signalled: bool) -> usize {
        let links = &self.links;
        let mut moved = if links.any_backlog.load(Relaxed) { self.write_backlogs() } else { 0 };
        let polls = links.polls.load(Relaxed);
        links.polls.store(polls + 1, Relaxed);
        let ask_kernel = signalled || polls.is_multiple_of(KERNEL_POLLS);
        let lone = if ask_kernel || !links.has_sockets() { None } else { links.lone_socket.read().clone() };
        if let Some(link) = lone {
            moved += self.read_link(&link);
        } else if ask_kernel || links.has_sockets() {
            self.scheduler.poller.ready(|token, writable| {
                let Some(link) = links.by_token.read().get(&token).cloned() else { return };
                if writable {
                    self.scheduler.poller.watch_writes(link.stream.fd(), token, false);
                }
                link.stream.signalled();
                moved += self.read_link(&link);
            });
        }
        let ready: SmallVec<[_; 4]> =
            links.in_memory.read().iter().filter(|link| link.stream.has_input()).cloned().collect();
        moved + ready.iter().map(|link| self.read_link(link)).sum::<usize>()
    }

    fn read_link(&self, link: &Link) -> usize {
        let Some(mut slot) = link.assembler.try_lock() else { return 0 };
        let Some(assembler) = slot.as_mut() else { return 0 };
        let mut moved = 0;
        let ending = loop {
            if moved >= TURN && (link.stream.in_memory() || !link.stream.has_input()) {
                break None;
            }
            let count = match link.stream.read(assembler.target()) {
                Ok(0) => break Some(Ending::closed("its connection closed; the process has probably died".into())),
                Ok(count) => count,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break None,
                Err(error) => break Some(Ending::closed(format!("its connection failed: {error}"))),
            };
            moved += count;
            match assembler.advance(count, &mut |length| self.pool.take(length)) {
                Ok(None) => {}
                Ok(Some(message)) => {
                    if let Err(ending) = self.receive(&link.peer, message) {
                        break Some(ending);
                    }
                }
                Err(violation) => break Some(violation.into()),
            }
        };
        if moved > 0 {
            link.used_by_peer.store(true, Relaxed);
            link.peer.heard.store(true, Relaxed);
        }
        if let Some(ending) = ending {
            *slot = None;
            drop(slot);
            self.end_link(link, ending);
        }
        moved
    }

    fn end_link(&self, link: &Link, ending: Ending) {
        let alone = link.peer.connection.lock().links.len() <= 1;
        if alone || !ending.concerns_only_the_link || link.used_by_peer.load(Relaxed) {
            return self.lose_after_asking(&link.peer, ending);
        }
        // The peer's last words may still be on the other link.
        self.close_link(link);
        link.peer.connection.lock().links.retain(|other| other.token != link.token);
        self.doom(&link.peer, GRACE, ending.cause);
    }

    /// Gives a peer up after `delay`, unless it is lost sooner.
    pub(crate) fn doom(&self, peer: &Peer, delay: Duration, cause: String) {
        peer.connection.lock().doom.get_or_insert((Instant::now() + delay, cause));
    }

    /// Makes one write. Returns whether the link took anything, and whether more is ready.
    fn write(&self, peer: &Peer) -> (bool, bool) {
        peer.outbox.pump().unwrap_or_else(|error| {
            peer.outbox.close();
            self.doom(peer, GRACE, format!("its connection failed: {error}"));
            (false, false)
        })
    }

    fn write_backlogs(&self) -> usize {
        let peers: SmallVec<[_; 4]> = self.links.backlogged.lock().iter().cloned().collect();
        let (mut moved, mut any_done) = (0, false);
        for peer in &peers {
            let (wrote, more) = self.write(peer);
            moved += if wrote && more { farcall_proto::limits::FRAME } else { usize::from(wrote) };
            any_done |= !more;
        }
        if any_done {
            let mut backlogged = self.links.backlogged.lock();
            backlogged.retain(|peer| peer.outbox.wants_to_write());
            self.links.any_backlog.store(!backlogged.is_empty(), Relaxed);
        }
        moved
    }

    /// Sees to it that what was pushed to a peer's outbox gets written. Never waits.
    pub(crate) fn flush(&self, peer: &Arc<Peer>, urgency: Urgency) {
        if !peer.linked.load(Relaxed) {
            self.connect(peer);
        }
        if urgency == Urgency::Now && !self.write(peer).1 {
            return;
        }
        let mut backlogged = self.links.backlogged.lock();
        if !backlogged.iter().any(|other| Arc::ptr_eq(other, peer)) {
            backlogged.push(peer.clone());
            self.links.any_backlog.store(true, Relaxed);
            drop(backlogged);
            self.ensure_attention();
        }
    }
}
