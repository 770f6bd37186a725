//! Finding out which of the workers that a dynamic group's store lists have gone.
//!
//! A host that is switched off answers nothing, so dialing it takes a whole timeout. Any live member can say
//! at once who has left, so a newcomer asks them, one after another without waiting for each.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use farcall_proto::WorkerId;
use farcall_proto::card::Card;

use super::{Rendezvous, Setback};
use crate::group::Directory;
use crate::net::DialError;
use crate::scheduler::Stop;
use crate::{Error, parallel};

/// How long a newcomer waits for any member to answer.
const LIMIT: Duration = Duration::from_secs(3);
/// How long it waits for those that it has asked before it asks one more.
const STAGGER: Duration = Duration::from_millis(50);
/// So many ids fit in a step of the handshake.
const MOST_NAMED: usize = 4000;
/// How long a worker that one member has lost gets to show that it is alive, as it may be for the others.
const SECOND_CHANCE: Duration = Duration::from_secs(1);
/// Those that get that chance at once.
const AT_ONCE: usize = 64;

/// What the threads that ask have come to.
#[derive(Default)]
struct Answers {
    /// Who has gone, and whether each left in good order.
    first: OnceLock<Vec<(WorkerId, bool)>>,
    ended: AtomicUsize,
}

impl Rendezvous {
    /// Writes off the listed workers that have gone, and vacates their entries.
    pub(super) fn clear_departed(&self, directory: &Directory) -> Result<(), Setback> {
        let mut listed = directory.cards(directory.ranks()?)?;
        listed.retain(|card| card.size.is_none() && card.id != self.local.id());
        let (mut gone, mut doubted) = (Vec::new(), Vec::new());
        for (id, orderly) in self.call_roll(&listed)? {
            let Some(card) = listed.iter().find(|card| card.id == id && !self.knows(card)) else { continue };
            if orderly { gone.push((card, true)) } else { doubted.push(card) }
        }
        let answers = parallel::map(&doubted, AT_ONCE, |card| self.network.probe(card, SECOND_CHANCE));
        for (card, answer) in doubted.into_iter().zip(answers) {
            if matches!(answer, Err(DialError::Absent(_) | DialError::Silent(_))) {
                gone.push((card, false));
            }
        }
        for (card, orderly) in &gone {
            self.network.write_off(card.id, *orderly);
        }
        if !gone.is_empty() {
            directory.vacate(&gone.into_iter().map(|(card, _)| card.clone()).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// What the first of `listed` to answer says of them all. Nothing, if none does.
    fn call_roll(&self, listed: &[Card]) -> Result<Vec<(WorkerId, bool)>, Error> {
        let ids: Vec<WorkerId> = listed.iter().map(|card| card.id).take(MOST_NAMED).collect();
        let answers = Arc::new(Answers::default());
        let (mut asked, mut last_asked) = (0, Instant::now());
        let step = || {
            let ended = answers.ended.load(SeqCst);
            if answers.first.get().is_some() || ended == listed.len() {
                return Break(());
            }
            if let Some(card) = listed.get(asked).filter(|_| ended == asked || last_asked.elapsed() >= STAGGER) {
                self.ask_in_background(card, &ids, &answers);
                (asked, last_asked) = (asked + 1, Instant::now());
            }
            Continue(STAGGER)
        };
        match self.scheduler.repeat(Some(Instant::now() + LIMIT), step) {
            Err(Stop::Interrupted) => Err(Error::Interrupted),
            _ => Ok(answers.first.get().cloned().unwrap_or_default()),
        }
    }

    fn ask_in_background(&self, card: &Card, ids: &[WorkerId], answers: &Arc<Answers>) {
        let (local, network) = (self.local.clone(), self.network.clone());
        let (card, ids, answers) = (card.clone(), ids.to_vec(), answers.clone());
        let ask = move || {
            if let Ok(gone) = network.call_roll(&card, ids, LIMIT) {
                answers.first.get_or_init(|| gone);
            }
            answers.ended.fetch_add(1, SeqCst);
            local.news.notify();
        };
        if thread::Builder::new().name("farcall-ask".into()).spawn(ask.clone()).is_err() {
            ask();
        }
    }
}
