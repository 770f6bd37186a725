use farcall_proto::credit::{Credit, Ledger, Window};
use farcall_proto::limits::{BUDGET, MESSAGE};
use proptest::collection::vec;
use proptest::prelude::*;

fn size() -> impl Strategy<Value = u64> {
    prop_oneof![0..4096u64, 0..BUDGET / 2, BUDGET / 2 - 1..BUDGET / 2 + 2, BUDGET..MESSAGE]
}

fn any_of<T>(rng: &mut fastrand::Rng, items: &mut Vec<T>) -> Option<T> {
    rng.choice(0..items.len()).map(|index| items.swap_remove(index))
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_honest_caller_is_bounded_and_never_refused_or_starved(mut queued in vec(size(), 0..100), seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut window, mut ledger) = (Window::default(), Ledger::default());
        let (mut sent, mut waiting, mut grants) = (Vec::new(), Vec::new(), Vec::new());
        loop {
            while let Some(size) = queued.pop_if(|size| window.admit(Credit::cost(*size))) {
                sent.push(size);
            }
            let (oversized, ordinary): (Vec<u64>, Vec<u64>) =
                sent.iter().chain(&waiting).partition(|&&size| Credit::cost(size).is_oversized());
            prop_assert!(oversized.len() <= 1 && ordinary.iter().sum::<u64>() < BUDGET + BUDGET / 2);
            if sent.is_empty() && waiting.is_empty() && grants.is_empty() {
                break;
            }
            match rng.u8(..5) {
                0 => grants.extend(any_of(&mut rng, &mut waiting).and_then(|size| ledger.start(Credit::cost(size)))),
                1 => any_of(&mut rng, &mut grants).into_iter().for_each(|grant| window.refund(grant)),
                _ => if let Some(size) = any_of(&mut rng, &mut sent) {
                    ledger.arrive(Credit::cost(size))?;
                    waiting.push(size);
                },
            }
        }
        prop_assert!(queued.is_empty(), "never admitted: {queued:?}");
    }

    #[test]
    fn a_caller_that_ignores_its_window_is_refused(size in size()) {
        let mut ledger = Ledger::default();
        let accepted = (0..1 << 20).take_while(|_| ledger.arrive(Credit::cost(size)).is_ok()).count() as u64;
        prop_assert!(accepted == 1 || accepted * size.max(256) <= 2 * BUDGET);
    }
}

#[test]
fn an_oversized_request_neither_waits_for_small_ones_nor_holds_them_up() {
    let mut window = Window::default();
    assert!(window.admit(Credit::cost(MESSAGE)) && window.admit(Credit::cost(1)));
    let mut window = Window::default();
    while window.admit(Credit::cost(BUDGET / 4)) {}
    assert!(window.admit(Credit::cost(MESSAGE)));
}
