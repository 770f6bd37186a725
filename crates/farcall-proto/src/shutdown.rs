//! Detects that a fixed-size group has finished, whoever dies meanwhile.
//!
//! 1. The leader is the live member of lowest rank. Each member tells it on entering shutdown.
//! 2. Once all have, the leader probes them in waves. A member answers when it is idle, with a
//!    count of all the work that it has ever begun.
//! 3. Two successive waves with the same members and counts show a moment at which all were idle
//!    and no request was in flight, since a caller is not idle while it waits for a reply.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// What workers tell each other while shutting down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Note {
    /// To the leader: I have called shutdown.
    Entered,
    /// From a leader: answer this wave when idle.
    Probe(u64),
    /// The answer to a wave, with the count of work begun.
    Idle(u64, u64),
}

/// One worker's part in the detection.
#[derive(Clone, Debug, Default)]
pub struct Shutdown {
    entered: BTreeSet<WorkerId>,
    told: Option<WorkerId>,
    probes: BTreeMap<WorkerId, u64>,
    wave: u64,
    answers: BTreeMap<WorkerId, Option<u64>>,
    previous: BTreeMap<WorkerId, Option<u64>>,
    finished: bool,
}

impl Shutdown {
    /// Acts on a note. One may come before this worker has entered shutdown.
    pub fn receive(&mut self, from: WorkerId, note: Note) {
        match note {
            Note::Entered => drop(self.entered.insert(from)),
            Note::Probe(wave) => drop(self.probes.entry(from).and_modify(|old| *old = wave.max(*old)).or_insert(wave)),
            Note::Idle(wave, work) if wave == self.wave => {
                self.answers.entry(from).and_modify(|answer| *answer = Some(work));
            }
            Note::Idle(..) => {}
        }
    }

    /// Notes that a peer left because the group had finished.
    pub fn finish(&mut self) {
        self.finished = true;
    }

    /// Whether this worker has entered shutdown.
    pub fn is_entered(&self) -> bool {
        self.told.is_some()
    }

    /// Whether the group has finished. The agent tells every peer so as it leaves.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Whether progress waits for this worker to become idle.
    pub fn awaits_idle(&self) -> bool {
        !self.probes.is_empty()
    }

    /// The live members that this worker has not heard enter, if it leads.
    pub fn stragglers(&self, live: &BTreeSet<WorkerId>) -> Vec<WorkerId> {
        live.difference(&self.entered).copied().collect()
    }

    /// Advances a worker that has entered shutdown. `work` is its count if it is idle. Returns the
    /// notes to send, those to itself included. The leader must watch every member.
    pub fn step(&mut self, me: WorkerId, live: &BTreeSet<WorkerId>, work: Option<u64>) -> Vec<(WorkerId, Note)> {
        let mut notes = Vec::new();
        let leader = live.first().copied().unwrap_or(me);
        if self.told.replace(leader) != Some(leader) {
            notes.push((leader, Note::Entered));
        }
        if let Some(work) = work {
            notes.extend(std::mem::take(&mut self.probes).into_iter().map(|(to, wave)| (to, Note::Idle(wave, work))));
        }
        let unanswered = |id| self.answers.get(id) == Some(&None);
        if leader == me && !self.finished && live.is_subset(&self.entered) && !live.iter().any(unanswered) {
            self.finished = self.answers.keys().eq(live) && self.answers == self.previous;
            if !self.finished {
                self.previous = std::mem::replace(&mut self.answers, live.iter().map(|&id| (id, None)).collect());
                self.wave += 1;
                notes.extend(live.iter().map(|&id| (id, Note::Probe(self.wave))));
            }
        }
        notes
    }
}
