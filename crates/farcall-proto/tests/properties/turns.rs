use std::collections::VecDeque;

use farcall_proto::actors::Turns;
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Clone, Debug)]
enum Step {
    Open,
    Push,
    Release,
    Drain,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![2 => Just(Step::Open), 12 => Just(Step::Push), 9 => Just(Step::Release), 1 => Just(Step::Drain)]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn calls_get_turns_in_order_as_soon_as_the_concurrency_allows(concurrency in 1..5u32, steps in vec(step(), 0..200)) {
        let mut turns = Turns::default();
        let (mut allowed, mut running, mut waiting) = (0, 0, VecDeque::new());
        for (call, step) in steps.into_iter().enumerate() {
            match step {
                Step::Open => {
                    turns.open(concurrency);
                    allowed = concurrency;
                }
                Step::Push => {
                    turns.push(call);
                    waiting.push_back(call);
                }
                Step::Release if running > 0 => {
                    turns.release();
                    running -= 1;
                }
                Step::Release => {}
                Step::Drain => prop_assert_eq!(turns.drain(), std::mem::take(&mut waiting)),
            }
            prop_assert_eq!(turns.has_free_turn(), running < allowed && waiting.is_empty());
            while let Some(call) = turns.grant() {
                prop_assert_eq!(Some(call), waiting.pop_front());
                running += 1;
            }
            prop_assert!(running <= allowed);
            prop_assert!(running == allowed || waiting.is_empty(), "a call waits beside a free turn");
            prop_assert_eq!((turns.running(), turns.waiting()), (running, waiting.len()));
        }
    }
}
