use farcall_proto::WorkerId;
use farcall_proto::contexts::{ContextId, Contexts, Note};
use proptest::prelude::*;

use crate::worker;

const WORKERS: usize = 4;

enum Packet {
    Call(ContextId),
    Note(Note),
}

/// Each context's state is its own id.
struct Group {
    rng: fastrand::Rng,
    tables: Vec<Contexts<ContextId>>,
    dead: [bool; WORKERS],
    lost: [[bool; WORKERS]; WORKERS],
    network: Vec<(usize, usize, Packet)>,
    open: Vec<ContextId>,
}

impl Group {
    fn send_notes(&mut self, from: usize) {
        let notes = self.tables[from].notes();
        self.network.extend(notes.into_iter().map(|(to, note)| (from, to.rank as usize, Packet::Note(note))));
    }

    fn deliver(&mut self) {
        let Some(index) = self.rng.choice(0..self.network.len()) else { return };
        let (from, to, packet) = self.network.swap_remove(index);
        match packet {
            _ if self.dead[to] || self.lost[to][from] => {}
            Packet::Call(id) if self.lost[to][id.creator.rank as usize] => {}
            Packet::Call(id) => {
                let met = self.tables[to].meet(id, || id).copied();
                assert_eq!(met, (id.creator != worker(to as u32) || self.open.contains(&id)).then_some(id));
            }
            Packet::Note(note) => {
                let dropped = self.tables[to].receive(worker(from as u32), note);
                assert!(dropped.is_none_or(|id| !self.open.contains(&id)), "an open context was dropped");
            }
        }
        self.send_notes(to);
    }

    fn release(&mut self) {
        let Some(index) = self.rng.choice(0..self.open.len()) else { return };
        let id = self.open.swap_remove(index);
        assert_eq!(self.tables[id.creator.rank as usize].release(id.number), Some(id));
        self.send_notes(id.creator.rank as usize);
    }

    fn notice(&mut self, by: usize, peer: usize) {
        if self.dead[peer] && !self.dead[by] {
            self.lost[by][peer] = true;
            let dropped = self.tables[by].lose(|id| id == worker(peer as u32));
            assert!(dropped.iter().all(|id| id.creator == worker(peer as u32)));
        }
    }

    fn step(&mut self, serial: u64) {
        let (me, peer) = (self.rng.usize(..WORKERS), self.rng.usize(..WORKERS));
        match self.rng.u8(..100) {
            _ if self.dead[me] => {}
            0 => {
                self.dead[me] = true;
                self.open.retain(|id| id.creator != worker(me as u32));
            }
            1..10 => {
                let id = ContextId { number: (me as u64) << 48 | serial, creator: worker(me as u32) };
                self.tables[me].open(id.number, id);
                self.open.push(id);
            }
            10..17 => self.release(),
            17..25 => self.notice(me, peer),
            25..55 => {
                self.network.extend(self.rng.choice(self.tables[me].states()).map(|&id| (me, peer, Packet::Call(id))))
            }
            _ => self.deliver(),
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_context_ends_early_or_leaks_in_any_order_and_with_deaths(seed: u64, steps in 0..400u64) {
        let tables = (0..WORKERS as u32).map(|rank| Contexts::new(worker(rank))).collect();
        let (dead, lost, network, open) = Default::default();
        let mut group = Group { rng: fastrand::Rng::with_seed(seed), tables, dead, lost, network, open };
        (0..steps).for_each(|serial| group.step(serial));
        while !group.open.is_empty() || !group.network.is_empty() {
            group.release();
            group.deliver();
        }
        for by in 0..WORKERS {
            (0..WORKERS).for_each(|peer| group.notice(by, peer));
            prop_assert!(group.dead[by] || group.tables[by].states().len() == 0);
        }
    }
}

#[test]
fn two_lives_of_a_worker_never_share_a_context_of_the_same_number() {
    let (old, new) = (worker(0), WorkerId { incarnation: 2, ..worker(0) });
    let mut table = Contexts::new(worker(1));
    assert_eq!(table.meet(ContextId { number: 0, creator: new }, || "new"), Some(&"new"));
    assert_eq!(table.meet(ContextId { number: 0, creator: old }, || "old"), None);
    assert_eq!(table.receive(old, Note::Release(0)), None);
    assert_eq!(table.receive(new, Note::Release(0)), Some("new"));
}
