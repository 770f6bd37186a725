//! All-gather among the live members, on which barriers are built.
//!
//! Each member deposits its value with every other, and takes the next value from each. There is no
//! leader to lose, and no counter that a newcomer would have to learn. The price is a message for each pair.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use farcall_proto::WorkerId;
use farcall_proto::card::Card;

use super::Target;
use crate::{Agent, Call, Error, Value};

/// Gathers that one member may be ahead of this worker.
const MOST_AHEAD: usize = 4096;

/// Each other member's value.
type Gathered = Vec<(Arc<Card>, Value)>;

/// By the gather's key and the member.
pub(super) type Mail = BTreeMap<(String, WorkerId), Mailbox>;

#[derive(Default)]
pub(super) struct Mailbox {
    values: VecDeque<Value>,
    /// Values still to come for gathers that this worker gave up.
    stale: usize,
}

impl Agent {
    /// Takes in another member's value. The runtime calls this from the function that `deposit` names.
    pub fn post(&self, key: &str, from: WorkerId, value: Value) -> Result<(), Error> {
        let mut mail = self.group.mail.lock();
        let mailbox = mail.entry((key.to_owned(), from)).or_default();
        if mailbox.values.len() >= MOST_AHEAD {
            return Err(Error::Message(format!("{} is more than {MOST_AHEAD} gathers behind", self.card.name)));
        } else if mailbox.stale > 0 {
            mailbox.stale -= 1;
        } else {
            mailbox.values.push_back(value.clone());
        }
        drop(mail);
        self.changed.notify();
        Ok(())
    }

    /// Waits for a value from each other live member of `names`, or of the group. `deposit` starts the
    /// call that posts this worker's value, under the key that it is given, to one member.
    pub fn gather(
        &self,
        names: Option<&[String]>,
        deadline: Option<Instant>,
        mut deposit: impl FnMut(&str, WorkerId) -> Result<Arc<Call>, Error>,
    ) -> Result<Gathered, Error> {
        let key = self.gather_key(names)?;
        let mut asked: BTreeMap<WorkerId, (Arc<Card>, Arc<Call>)> = BTreeMap::new();
        let newcomers = |asked: &BTreeMap<_, _>| -> Vec<Arc<Card>> {
            let wanted =
                |card: &Arc<Card>| card.id != self.id() && names.is_none_or(|names| names.contains(&card.name));
            self.members().into_iter().filter(|card| wanted(card) && !asked.contains_key(&card.id)).collect()
        };
        let mut run = || loop {
            for card in newcomers(&asked) {
                let (call, agent) = (deposit(&key, card.id)?, self.handle());
                call.on_done(move || agent.changed.notify());
                asked.insert(card.id, (card, call));
            }
            let step = || if newcomers(&asked).is_empty() { self.collect(&key, &asked).map(Some) } else { Some(None) };
            if let Some(outcome) =
                self.wait(&self.changed, deadline, "the other workers of a gather or barrier", step)?
            {
                return outcome;
            }
        };
        run().inspect_err(|_| {
            let mut mail = self.group.mail.lock();
            let mailboxes = asked.keys().filter_map(|id| {
                let mailbox = mail.entry((key.clone(), *id)).or_default();
                mailbox.stale += usize::from(mailbox.values.is_empty());
                mailbox.values.pop_front()
            });
            let unwanted: Vec<Value> = mailboxes.collect();
            drop(mail);
            unwanted.into_iter().for_each(|value| self.discard(value));
        })
    }

    fn gather_key(&self, names: Option<&[String]>) -> Result<String, Error> {
        let Some(names) = names else { return Ok(String::new()) };
        if !names.contains(&self.card.name) {
            return Err(Error::Message(format!(
                "{} cannot take part in a gather or barrier of only {names:?}",
                self.card.name
            )));
        }
        names.iter().try_for_each(|name| self.find(Target::Name(name)).map(drop))?;
        let names: std::collections::BTreeSet<&str> = names.iter().map(String::as_str).collect();
        let everyone = self.card.size == Some(names.len() as u32);
        Ok(if everyone { String::new() } else { names.into_iter().collect::<Vec<_>>().join(" ") })
    }

    /// The outcome, once every member has taken this worker's value and given its own, or is gone.
    fn collect(
        &self,
        key: &str,
        asked: &BTreeMap<WorkerId, (Arc<Card>, Arc<Call>)>,
    ) -> Option<Result<Gathered, Error>> {
        let mut pending = false;
        for (_, call) in asked.values() {
            pending |= !call.is_done();
            match call.take() {
                Some(Ok(crate::Reply { fault: Some(fault), .. })) => return Some(Err(Error::Fault(fault))),
                Some(Err(error)) if !matches!(error, Error::Lost(_)) => return Some(Err(error)),
                _ => {}
            }
        }
        let live: Vec<WorkerId> = asked.keys().copied().filter(|id| self.check_member(*id).is_ok()).collect();
        let mut mail = self.group.mail.lock();
        if pending
            || live.iter().any(|id| mail.get(&(key.to_owned(), *id)).is_none_or(|mailbox| mailbox.values.is_empty()))
        {
            return None;
        }
        let mut take =
            |card: &Arc<Card>| Some((card.clone(), mail.get_mut(&(key.to_owned(), card.id))?.values.pop_front()?));
        let values = asked.values().filter_map(|(card, _)| take(card)).collect();
        mail.retain(|_, mailbox| mailbox.stale > 0 || !mailbox.values.is_empty());
        Some(Ok(values))
    }
}
