//! Barriers and all-gathers: drives their machine, and carries out what it asks for.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use farcall_proto::card::Card;
use farcall_proto::envelope::Control;
use farcall_proto::gather::{Gathers, Note, Outcome, Progress, Ticket};
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;

use crate::local::Local;
use crate::net::{Network, Urgency};
use crate::scheduler::Scheduler;
use crate::{Call, Error, Notify, Reply, Value};

/// Starts the call that posts this worker's value, with the ticket, to one member.
pub type Deposit<'a> = &'a mut dyn FnMut(Ticket, WorkerId) -> Result<Arc<Call>, Error>;

/// Each other member that took part, with its value if it had one.
pub type Gathered = Vec<(Arc<Card>, Option<Value>)>;

pub(crate) struct Gathering {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    machine: Mutex<Gathers<Value>>,
    changed: Notify,
}

impl Gathering {
    pub fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>, network: &Arc<Network>) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            machine: Mutex::new(Gathers::new(local.id())),
            changed: Notify::default(),
        })
    }

    pub fn add_member(&self, card: &Card) {
        self.update(|machine| machine.join(card.id, &card.name));
    }

    pub fn lose(&self, id: WorkerId) {
        self.update(|machine| machine.lose(id));
    }

    pub fn receive(&self, from: WorkerId, note: Note) -> Result<(), Violation> {
        self.update(|machine| machine.receive(from, note))
    }

    pub fn post(&self, from: WorkerId, ticket: Ticket, value: Value) -> Result<(), Error> {
        self.local.check_running()?;
        let posted = self.update(|machine| machine.post(from, ticket, value));
        posted.map_err(|violation| {
            Error::Message(format!("{} is too many gathers behind: {violation}", self.local.name()))
        })
    }

    /// Drops the values that nobody will take, once the worker has stopped.
    pub fn clear(&self) {
        let machine = std::mem::replace(&mut *self.machine.lock(), Gathers::new(self.local.id()));
        self.scheduler.discard(Arc::new(machine));
        self.changed.notify();
    }

    /// Takes part in the next gather of `names`, or of the group. Without `deposit` this worker gives no value.
    pub fn gather(
        self: &Arc<Self>,
        names: Option<BTreeSet<String>>,
        deadline: Option<Instant>,
        deposit: Option<Deposit<'_>>,
    ) -> Result<Gathered, Error> {
        self.local.check_running()?;
        let entered = self.update(|machine| machine.enter(names, deposit.is_some()));
        let ticket = entered.map_err(|violation| Error::Message(format!("cannot begin a gather: {violation}")))?;
        let outcome = self.see_through(ticket, deadline, deposit)?;
        let with_card = |(id, value)| Some((self.network.find(id)?.card()?.clone(), value));
        Ok(outcome.into_iter().filter_map(with_card).collect())
    }

    fn see_through(
        self: &Arc<Self>,
        ticket: Ticket,
        deadline: Option<Instant>,
        mut deposit: Option<Deposit<'_>>,
    ) -> Result<Outcome<Value>, Error> {
        let failure = Arc::new(OnceLock::new());
        loop {
            let progress = self.await_progress(ticket, deadline, &failure);
            match (progress.inspect_err(|_| self.update(|machine| machine.give_up(ticket)))?, &mut deposit) {
                (Progress::Deposit(to), Some(deposit)) => {
                    let call = deposit(ticket, to).inspect_err(|_| self.update(|machine| machine.withdraw(ticket)))?;
                    self.follow_deposit(ticket, &call, &failure);
                }
                (Progress::Done(outcome), _) => {
                    let Some(error) = failure.get() else { return Ok(outcome) };
                    self.scheduler.discard(Arc::new(outcome));
                    return Err(error.clone());
                }
                _ => return Err(Error::Stopped),
            }
        }
    }

    fn await_progress(
        &self,
        ticket: Ticket,
        deadline: Option<Instant>,
        failure: &OnceLock<Error>,
    ) -> Result<Progress<Value>, Error> {
        let ready = || match self.update(|machine| machine.poll(ticket)) {
            Progress::Waiting => failure.get().cloned().map(Err),
            progress => Some(Ok(progress)),
        };
        self.scheduler.wait(&self.changed, deadline, "the other workers of a gather or barrier", ready)?
    }

    /// Tells the machine when a deposit ends. Its failure fails the gather, unless the member is gone.
    fn follow_deposit(self: &Arc<Self>, ticket: Ticket, call: &Arc<Call>, failure: &Arc<OnceLock<Error>>) {
        let (gathering, ended, failure) = (self.clone(), call.clone(), failure.clone());
        call.on_done(move || {
            let error = match ended.take() {
                Some(Ok(Reply { fault, .. })) => fault.map(Error::Fault),
                Some(Err(Error::Lost { .. })) | None => None,
                Some(Err(error)) => Some(error),
            };
            if let Some(error) = error {
                failure.get_or_init(|| error);
                gathering.changed.notify();
            }
            gathering.update(|machine| machine.deposited(ticket));
        });
    }

    fn update<T>(&self, change: impl FnOnce(&mut Gathers<Value>) -> T) -> T {
        let mut machine = self.machine.lock();
        let (result, effects) = (change(&mut machine), machine.take_effects());
        // Sent under the lock, so that a worker which leaves right after a gather has queued all that it owes.
        for (to, note) in effects.notes {
            self.network.tell_worker(to, Control::Gather(note), Urgency::Now);
        }
        drop(machine);
        for worker in effects.watch {
            self.network.watch(worker);
        }
        for value in effects.dropped {
            self.scheduler.discard(value);
        }
        if effects.wake {
            self.changed.notify();
        }
        result
    }
}
