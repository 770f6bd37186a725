//! A sender whose allocator refuses it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::ControlFlow;

use farcall_proto::frame::Fate;
use farcall_proto::limits::FRAME;
use farcall_proto::session::Pushed;

use crate::message::{Loan, Note};
use crate::pair::linked;

/// During a shortage, nothing of this size can be had.
const REFUSED: usize = 8 << 10;

thread_local!(static SHORT: Cell<bool> = const { Cell::new(false) });

struct Stingy;

// SAFETY: every block comes from the system's allocator and goes back to it, and null is a valid answer.
unsafe impl GlobalAlloc for Stingy {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= REFUSED && SHORT.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator gave the block.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Stingy = Stingy;

fn while_short<T>(work: impl FnOnce() -> T) -> T {
    SHORT.set(true);
    let outcome = work();
    SHORT.set(false);
    outcome
}

#[test]
fn a_small_message_with_no_memory_for_its_copy_is_withdrawn_and_the_next_arrives() {
    let (mut a, mut b) = linked();
    a.push(Note::new(0, 10, 1));
    assert_eq!(while_short(|| a.push(Note::new(1, REFUSED, 1))), Pushed::Withdrawn);
    a.push(Note::new(2, REFUSED, 1));
    a.send_all(&mut b);
    assert_eq!(b.arrived, [(0, Fate::Whole), (1, Fate::Withdrawn), (2, Fate::Whole)]);
}

#[test]
fn a_scattered_message_goes_although_there_is_no_memory_to_gather_it() {
    let ((mut a, mut b), note, loan) = (linked(), Note::new(0, 2 * FRAME, 1), Loan::default());
    let Pushed::Lent(id) = a.session.push(note.head(), &mut note.parts(&loan, 100, || true), note.label()) else {
        panic!("it is not lent");
    };
    let mut bytes = Vec::with_capacity(3 * FRAME);
    while a.session.wants_to_write() {
        let before = bytes.len();
        while_short(|| {
            a.session.to_write(|run| {
                bytes.extend_from_slice(run);
                ControlFlow::Continue(())
            })
        });
        assert!(bytes.len() > before, "it wants to write, and has nothing");
        a.session.wrote(bytes.len() - before);
    }
    loan.recall(&mut a.session, id);
    b.read(&bytes[..1000]);
    a.redial(&mut b);
    a.send_all(&mut b);
    assert_eq!(b.arrived, [(0, Fate::Whole)]);
}
