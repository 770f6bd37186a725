//! The ends of peer channels, and the parcels that are on loan. [`farcall_proto::pairing`] has the protocol.

use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use farcall_link::channel::{
    AnyChannel, Outcome, Pair, Parcel, PeerChannel, Receiver, SLACK, Sender, Services, Settlement,
};
use farcall_proto::envelope::Control;
use farcall_proto::pairing::{Choice, Course, Letter, Note, Pairings, Refusal};
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::chores::{Chores, End};
use super::limit::Limit;
use super::routes;
use crate::local::Local;
use crate::net::{Network, Peer, Urgency};
use crate::scheduler::{Scheduler, Stop};
use crate::{Error, Notify};

/// How long a worker that leaves in good order waits for its peers to take the blocks that it has sent.
const LAST_CALL: Duration = Duration::from_secs(5);
/// What senders have told this worker's receivers may wait to be heard, up to this many. More is discarded.
const MOST_UNHEARD: usize = 1024;

pub(super) type SendingEnd = Arc<End<dyn Sender>>;
pub(super) type ReceivingEnd = Arc<End<dyn Receiver>>;

/// A parcel that its receiver has not settled.
pub(super) struct Loan {
    pub settlement: Settlement,
    /// Is closed only after its parcels are settled.
    pub _sender: Option<SendingEnd>,
}

type Table = Pairings<SendingEnd, ReceivingEnd, Loan>;

pub(crate) struct Pairs {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    chores: Arc<Chores>,
    /// Nothing of a channel's is called or dropped under this lock.
    tables: Mutex<FxHashMap<WorkerId, Table>>,
    /// Notified when a greeting has been answered, or never will be.
    answered: Notify,
    unheard: AtomicUsize,
}

impl Pairs {
    pub(super) fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>, network: &Arc<Network>) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            chores: Chores::new(local, scheduler),
            tables: Mutex::default(),
            answered: Notify::default(),
            unheard: AtomicUsize::new(0),
        })
    }

    /// Gives `None` once the workers have parted.
    fn with_table<T>(&self, peer: &Peer, work: impl FnOnce(&mut Table) -> T) -> Option<T> {
        let mut tables = self.tables.lock();
        // Looked at under the lock, so that no table is made after `close` has taken it away.
        let have_parted = peer.is_gone() || self.local.is_stopped();
        (!have_parted).then(|| work(tables.entry(peer.id).or_default()))
    }

    fn now(&self) -> Duration {
        self.local.began.elapsed()
    }

    fn tell(&self, peer: &Arc<Peer>, note: Note, urgency: Urgency) {
        self.network.tell(peer, Control::Pairing(note.into()), urgency);
    }

    fn pair(self: &Arc<Self>, peer: &Arc<Peer>, course: &Course) -> Pair {
        let same_worker = peer.id == self.local.id();
        let (pairs, chores) = (Arc::downgrade(self), self.chores.clone());
        let services = Arc::new(PairServices { pairs, chores, peer: peer.clone(), course: course.clone() });
        let devices = [course.source.clone(), course.target.clone()];
        Pair::new(peer.name(), [same_worker || peer.is_near(), same_worker], devices, services)
    }

    /// Logs why an end could not be opened, and says whether to try again.
    fn refusal(&self, peer: &Peer, course: &Course, error: &io::Error) -> Refusal {
        let (me, peer, Course { channel, source, target }) = (self.local.name(), peer.name(), course);
        let text = format!("{me} does without channel {channel} for {peer}, from {source} to {target}: {error}");
        let is_passing = error.kind() == io::ErrorKind::OutOfMemory || error.get_ref().is_some_and(|e| e.is::<Error>());
        if is_passing || error.kind() == io::ErrorKind::Unsupported {
            tracing::info!("{text}");
        } else {
            tracing::warn!("{text}");
        }
        if is_passing { Refusal::ForNow } else { Refusal::Final }
    }

    /// Takes in what a peer says. Never waits.
    pub fn take_note(self: &Arc<Self>, peer: &Arc<Peer>, note: Note) -> Result<(), Violation> {
        match note {
            Note::Greet(letter) => self.take_greeting(peer, letter)?,
            Note::Tell(letter) => self.take_telling(peer, letter)?,
            Note::Answer(course, answer) => {
                let _refused =
                    self.with_table(peer, |table| table.take_answer(&course, answer, self.now())).transpose()?;
                self.answered.notify();
            }
            Note::Settle { loan, consumed } => {
                if let Some(loan) = self.with_table(peer, |table| table.settle(loan)).flatten() {
                    loan.settlement.settle(if consumed { Outcome::Consumed } else { Outcome::Discarded });
                }
            }
        }
        Ok(())
    }

    /// Waits until the live peers have taken what they were sent, since that may lie in this worker's memory.
    pub fn await_settlements(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let step = || {
            let is_owed = self.tables.lock().values().any(Table::has_loans);
            if is_owed { Continue(Duration::from_millis(1)) } else { Break(()) }
        };
        let last_call = Instant::now() + LAST_CALL;
        match self.scheduler.repeat(Some(deadline.map_or(last_call, |due| due.min(last_call))), step) {
            Err(Stop::Interrupted) => Err(Error::Interrupted),
            _ => Ok(()),
        }
    }

    /// Closes the ends for the peers that are `gone`.
    pub fn close(&self, gone: impl Fn(WorkerId) -> bool) {
        let mut tables: Vec<_> = self.tables.lock().extract_if(|id, _| gone(*id)).collect();
        for loan in tables.iter_mut().flat_map(|(_, table)| table.call_in()) {
            loan.settlement.settle(Outcome::PeerGone);
        }
        self.answered.notify();
    }

    /// Closes every end, and waits a while for that.
    pub fn stop(&self) {
        self.close(|_| true);
        self.chores.finish();
    }
}

/// The sending side.
impl Pairs {
    /// The sender for `course`, unless the next channel must serve. Opens it if need be, and waits for the answer.
    pub(super) fn sender(
        self: &Arc<Self>,
        channel: &dyn PeerChannel,
        peer: &Arc<Peer>,
        course: &Course,
        deadline: Option<Instant>,
    ) -> Result<Option<SendingEnd>, Error> {
        let choose = || self.with_table(peer, |table| table.choose(course, self.now())).unwrap_or(Choice::PassOver);
        let mut choice = choose();
        loop {
            choice = match choice {
                Choice::Use(sender) => return Ok(Some(sender)),
                Choice::PassOver => return Ok(None),
                Choice::Open => {
                    self.open_sender(channel, peer, course)?;
                    choose()
                }
                Choice::Wait(until) => {
                    let until = self.local.began + until;
                    let due = Some(deadline.map_or(until, |due| due.min(until)));
                    let changed = || Some(choose()).filter(|choice| !matches!(choice, Choice::Wait(_)));
                    match self.scheduler.wait_for_arrival(&self.answered, due, "", changed) {
                        Err(Error::Timeout(_)) => Choice::PassOver,
                        other => other?,
                    }
                }
            }
        }
    }

    /// Fails only if the wait for the channel was ended.
    fn open_sender(
        self: &Arc<Self>,
        channel: &dyn PeerChannel,
        peer: &Arc<Peer>,
        course: &Course,
    ) -> Result<(), Error> {
        let opened = channel.open_sender(self.pair(peer, course)).and_then(|(sender, greeting)| {
            let sender = End::new(sender, &self.chores);
            Ok((self.letter(peer, course, greeting, Some(sender.clone()))?, sender))
        });
        match opened {
            Ok((greeting, sender)) => {
                self.with_table(peer, |table| table.greet(course, sender.clone(), self.now()));
                self.tell(peer, Note::Greet(greeting), Urgency::Now);
                Ok(())
            }
            Err(error) => {
                let refusal = self.refusal(peer, course, &error);
                self.with_table(peer, |table| table.give_up(course, refusal, self.now()));
                self.answered.notify();
                error.downcast::<Error>().map_or(Ok(()), Err)
            }
        }
    }

    fn letter(&self, peer: &Peer, course: &Course, parcel: Parcel, sender: Option<SendingEnd>) -> io::Result<Letter> {
        let (bytes, settlement) = parcel.into_parts();
        if bytes.len() as u64 > SLACK {
            return Err(io::Error::other(format!("it has {} bytes to say, and may say {SLACK}", bytes.len())));
        }
        let loan = settlement.and_then(|settlement| self.lend(peer, Loan { settlement, _sender: sender }));
        Ok(Letter { course: course.clone(), bytes, loan })
    }

    /// Keeps `loan` until `peer` settles it under the number that is returned. That number must now reach the peer.
    pub(super) fn lend(&self, peer: &Peer, loan: Loan) -> Option<u64> {
        let mut loan = Some(loan);
        let number = self.with_table(peer, |table| loan.take().map(|loan| table.lend(loan))).flatten();
        if let Some(loan) = loan {
            loan.settlement.settle(Outcome::PeerGone);
        }
        number
    }

    /// Whether `course` will never serve for `peer`.
    pub(super) fn is_refused(&self, peer: &Peer, course: &Course) -> bool {
        self.tables.lock().get(&peer.id).is_some_and(|table| table.is_refused(course))
    }
}

/// The receiving side.
impl Pairs {
    pub(super) fn receiver(&self, peer: &Peer, course: &Course) -> Option<ReceivingEnd> {
        self.tables.lock().get(&peer.id)?.receiver(course)
    }

    /// The duty to settle `loan`, if there is one.
    pub(super) fn receipt(self: &Arc<Self>, peer: &Arc<Peer>, loan: Option<u64>) -> Receipt {
        Receipt { pairs: self.clone(), peer: peer.clone(), loan }
    }

    fn take_greeting(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        Letter { course, bytes, loan }: Letter,
    ) -> Result<(), Violation> {
        Violation::check("a greeting", bytes.len() as u64, SLACK)?;
        let channel = routes::channel_of(&self.local, peer, &course).cloned();
        let channel = channel.ok_or(Violation::Malformed("greeting: no such channel serves those devices"))?;
        self.with_table(peer, |table| table.take_greeting(&course)).transpose()?;
        let (pairs, peer, receipt) = (self.clone(), peer.clone(), self.receipt(peer, loan));
        self.chores.spawn(move || {
            let _limit = Limit::of_receiving(&pairs.local, &peer, None);
            let opened = match &*channel {
                AnyChannel::Peer(channel) => channel.open_receiver(pairs.pair(&peer, &course), &bytes),
                AnyChannel::Plain(_) => Err(io::Error::other("the channel of that name here is of another kind")),
            };
            let opened = opened.map(|receiver| End::new(receiver, &pairs.chores));
            let opened = opened.map_err(|error| pairs.refusal(&peer, &course, &error));
            receipt.settle(opened.is_ok());
            if let Some(answer) = pairs.with_table(&peer, |table| table.answer(&course, opened.clone())) {
                pairs.tell(&peer, answer, Urgency::Now);
            }
        });
        Ok(())
    }

    fn take_telling(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        Letter { course, bytes, loan }: Letter,
    ) -> Result<(), Violation> {
        Violation::check("a channel's note", bytes.len() as u64, SLACK)?;
        let receipt = self.receipt(peer, loan);
        let receiver = self.receiver(peer, &course).filter(|_| self.unheard.load(Relaxed) < MOST_UNHEARD);
        let Some(receiver) = receiver else { return Ok(()) };
        self.unheard.fetch_add(1, Relaxed);
        let (pairs, peer) = (self.clone(), peer.clone());
        self.chores.spawn(move || {
            let _limit = Limit::of_receiving(&pairs.local, &peer, None);
            let heard = receiver.get().hear(&bytes);
            if let Err(error) = &heard {
                tracing::info!(
                    "channel {} on {} cannot hear {}: {error}",
                    course.channel,
                    pairs.local.name(),
                    peer.name()
                );
            }
            pairs.unheard.fetch_sub(1, Relaxed);
            receipt.settle(heard.is_ok());
        });
        Ok(())
    }
}

/// The duty to tell a sender what became of a parcel. Dropping it says that the parcel was discarded.
pub(super) struct Receipt {
    pairs: Arc<Pairs>,
    peer: Arc<Peer>,
    loan: Option<u64>,
}

impl Receipt {
    pub fn settle(mut self, consumed: bool) {
        let urgency = if self.peer.has_costly_writes() { Urgency::Soon } else { Urgency::Now };
        self.send(consumed, urgency);
    }

    fn send(&mut self, consumed: bool, urgency: Urgency) {
        if let Some(loan) = self.loan.take().filter(|_| !self.pairs.local.is_stopped()) {
            self.pairs.tell(&self.peer, Note::Settle { loan, consumed }, urgency);
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // A message may be dropped under a lock, where no link may be written.
        self.send(false, Urgency::Soon);
    }
}

struct PairServices {
    pairs: Weak<Pairs>,
    chores: Arc<Chores>,
    peer: Arc<Peer>,
    course: Course,
}

impl Services for PairServices {
    fn tell(&self, parcel: Parcel) {
        let Some(pairs) = self.pairs.upgrade().filter(|pairs| !pairs.local.is_inherited()) else { return };
        match pairs.letter(&self.peer, &self.course, parcel, None) {
            Ok(_) if pairs.local.is_stopped() => {}
            Ok(letter) => pairs.tell(&self.peer, Note::Tell(letter), Urgency::Soon),
            Err(error) => tracing::warn!("channel {} cannot tell its receiver: {error}", self.course.channel),
        }
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        self.chores.spawn(job);
    }
}
