//! Where a session stands: which link serves it, and how long it has gone without word.
//!
//! Either end may dial, and both may at once. They agree on one link by these rules:
//!
//! 1. Each offer to link has a serial number. An end has at most one offer out, and none while it has a link.
//! 2. An offer is stale if its number, or a later one, has been seen. A welcome tells the dialer the
//!    acceptor's latest number, so an offer that the acceptor has dropped is stale when it arrives.
//! 3. When offers cross, the end that wins ties declines the other's, and the other drops its own.
//! 4. Any other offer replaces the present link, which its sender has evidently given up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long a refusal is doubted while nothing is known of the peer's address. A live peer dials back
/// within this, even if one of its packets is lost.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(1400);
/// Heartbeats within the patience of whichever end has less: four in each spell that would end a link.
const HEARTBEATS: u32 = 16;
/// A peer cannot ask for heartbeats as if it had less patience than this.
const LEAST_PATIENCE: Duration = Duration::from_millis(100);

/// Tells a session's links apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(u64);

/// Where a session stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has no link, and needs none yet.
    Idle,
    /// It needs a link. This end dials, and may be dialed.
    Seeking,
    /// This end has made an offer, and waits for the answer.
    Offering,
    /// A link serves it.
    Linked {
        /// Which.
        link: LinkId,
        /// Whether another link may follow this one.
        resumable: bool,
    },
    /// It is over, for good.
    Ended,
}

/// What each end tells the other when a link begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    /// The number of this end's latest offer.
    pub serial: u64,
    /// Bytes that it has read, and so where the other end goes on.
    pub read: u64,
    /// How long it bears silence.
    pub patience: Duration,
}

/// Why an offer is not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declined {
    /// Another link serves, or is about to.
    Crossed,
    /// The session is over.
    Ended,
}

/// What must be done about a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// Nothing.
    Nothing,
    /// Close its link, and dial.
    Redial,
    /// Give the peer up.
    GiveUp,
}

/// What this end knows of the peer's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Nothing.
    Untried,
    /// The peer has answered there, so a refusal means that it is dead.
    Reached,
    /// It could not be reached there while it was alive, so a refusal means nothing.
    Barred,
}

pub(super) struct Contact {
    pub phase: Phase,
    pub reach: Reach,
    /// Whether bytes have come since the last tick.
    pub heard: bool,
    wins_ties: bool,
    patience: Duration,
    peer_patience: Duration,
    serial: u64,
    peer_serial: u64,
    links: u64,
    dial_failed: bool,
    silence: Duration,
    /// Time since the latest link began or ended.
    age: Duration,
    /// Whether the latest link ended since the last tick, most of whose step therefore lay before that.
    just_ended: bool,
    /// Whether it ended by falling silent. The peer may then not know, and so not dial back soon.
    fell_silent: bool,
}

impl Contact {
    pub fn new(wins_ties: bool, patience: Duration) -> Self {
        Self {
            phase: Phase::Idle,
            reach: Reach::Untried,
            heard: false,
            wins_ties,
            patience,
            peer_patience: patience,
            serial: 0,
            peer_serial: 0,
            links: 0,
            dial_failed: false,
            silence: Duration::ZERO,
            age: Duration::ZERO,
            just_ended: false,
            fell_silent: false,
        }
    }

    pub fn has_linked(&self) -> bool {
        self.links > 0
    }

    pub fn heartbeat_interval(&self) -> Duration {
        self.least_patience() / HEARTBEATS
    }

    fn least_patience(&self) -> Duration {
        self.patience.min(self.peer_patience)
    }

    fn bookmark(&self, read: u64) -> Bookmark {
        Bookmark { serial: self.serial, read, patience: self.patience }
    }

    pub fn offer(&mut self, read: u64) -> Option<Bookmark> {
        if !matches!(self.phase, Phase::Idle | Phase::Seeking) {
            return None;
        }
        (self.phase, self.serial) = (Phase::Offering, self.serial + 1);
        Some(self.bookmark(read))
    }

    pub fn is_offering(&self, offer: &Bookmark) -> bool {
        self.phase == Phase::Offering && self.serial == offer.serial
    }

    /// Gives the answer to an offer that should be taken.
    pub fn consider(&mut self, offer: &Bookmark, read: u64) -> Result<Bookmark, Declined> {
        let stale = offer.serial <= self.peer_serial;
        self.peer_serial = self.peer_serial.max(offer.serial);
        match self.phase {
            Phase::Ended => Err(Declined::Ended),
            Phase::Linked { resumable: false, .. } => Err(Declined::Crossed),
            Phase::Offering if self.wins_ties => Err(Declined::Crossed),
            _ if stale => Err(Declined::Crossed),
            _ => Ok(self.bookmark(read)),
        }
    }

    pub fn link(&mut self, theirs: &Bookmark, resumable: bool) -> LinkId {
        // A later handshake is no word from the peer: some paths pass only small packets.
        if !self.has_linked() {
            self.silence = Duration::ZERO;
        }
        self.links += 1;
        self.peer_serial = self.peer_serial.max(theirs.serial);
        self.peer_patience = theirs.patience.max(LEAST_PATIENCE);
        (self.age, self.dial_failed, self.just_ended) = (Duration::ZERO, false, false);
        let link = LinkId(self.links);
        self.phase = Phase::Linked { link, resumable };
        link
    }

    pub fn link_ended(&mut self, ended: LinkId) -> Due {
        match self.phase {
            Phase::Linked { link, resumable: true } if link == ended => {
                (self.phase, self.age) = (Phase::Seeking, Duration::ZERO);
                (self.just_ended, self.fell_silent) = (true, false);
                Due::Redial
            }
            Phase::Linked { link, resumable: false } if link == ended => Due::GiveUp,
            _ => Due::Nothing,
        }
    }

    /// `refused` says that nobody listens at the peer's address, or that another worker does.
    pub fn dial_failed(&mut self, refused: bool) -> Due {
        if self.phase != Phase::Seeking {
            return Due::Nothing;
        }
        self.dial_failed = true;
        let means_death = match self.reach {
            _ if !self.has_linked() => true,
            Reach::Reached => true,
            Reach::Untried => !self.fell_silent && self.age >= BENEFIT_OF_DOUBT,
            Reach::Barred => false,
        };
        if refused && means_death { Due::GiveUp } else { Due::Nothing }
    }

    pub fn rest(&mut self) {
        if self.phase != Phase::Ended {
            (self.phase, self.silence, self.dial_failed) = (Phase::Idle, Duration::ZERO, false);
        }
    }

    pub fn is_cut_off(&self) -> bool {
        self.has_linked() && self.dial_failed && self.phase == Phase::Seeking
    }

    pub fn tick(&mut self, step: Duration, afar: bool) -> Due {
        if matches!(self.phase, Phase::Idle | Phase::Ended) {
            return Due::Nothing;
        }
        if !std::mem::take(&mut self.just_ended) {
            self.age += step;
        }
        if !afar {
            return Due::Nothing;
        }
        self.silence = if std::mem::take(&mut self.heard) { Duration::ZERO } else { self.silence + step };
        // A first dial may have had to wait for its turn.
        if self.silence >= self.patience && (self.has_linked() || self.dial_failed) {
            return Due::GiveUp;
        }
        match self.phase {
            Phase::Linked { link, resumable: true } if self.silence.min(self.age) >= self.least_patience() / 4 => {
                let due = self.link_ended(link);
                self.fell_silent = true;
                due
            }
            _ => Due::Nothing,
        }
    }
}
