//! A replay buffer for Python trainers. `examples/rust_replay.py` starts it, as the worker `buffer`.
//!
//! It offers `push(batch)` and `sample(count)`. A batch is a dict of tensors with one row for each transition.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use farcall::backend::Native;
use farcall::ndarray::{Array1, Array2, Ix1, Ix2};
use farcall::{BoxError, Builder, Tensor, Worker};
use serde::{Deserialize, Serialize};

const CAPACITY: usize = 100_000;
const LARGEST_SAMPLE: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
struct Batch {
    state: Tensor,
    action: Tensor,
    reward: Tensor,
    next_state: Tensor,
    done: Tensor,
}

struct Transition {
    state: Array1<f32>,
    action: i64,
    reward: f32,
    next_state: Array1<f32>,
    done: bool,
}

/// The latest transitions, whose states all have one size.
#[derive(Default)]
struct Buffer(VecDeque<Transition>);

impl Buffer {
    fn push(&mut self, batch: &Batch) -> Result<(), BoxError> {
        let state = batch.state.view()?.into_dimensionality::<Ix2>()?;
        let action = batch.action.view()?.into_dimensionality::<Ix1>()?;
        let reward = batch.reward.view()?.into_dimensionality::<Ix1>()?;
        let next_state = batch.next_state.view()?.into_dimensionality::<Ix2>()?;
        let done = batch.done.view()?.into_dimensionality::<Ix1>()?;
        let (rows, size) = (state.nrows(), self.0.front().map_or(state.ncols(), |first| first.state.len()));
        if [state.dim(), next_state.dim()] != [(rows, size); 2] || [action.len(), reward.len(), done.len()] != [rows; 3]
        {
            return Err(format!("each tensor must have {rows} rows, and each state {size} columns").into());
        }
        self.0.extend((rows.saturating_sub(CAPACITY)..rows).map(|row| Transition {
            state: state.row(row).to_owned(),
            action: action[row],
            reward: reward[row],
            next_state: next_state.row(row).to_owned(),
            done: done[row],
        }));
        self.0.drain(..self.0.len().saturating_sub(CAPACITY));
        Ok(())
    }

    fn sample(&self, count: usize) -> Result<Batch, BoxError> {
        let size = self.0.front().ok_or("the buffer is empty")?.state.len();
        if count > LARGEST_SAMPLE {
            return Err(format!("a sample holds at most {LARGEST_SAMPLE} transitions").into());
        }
        let chosen = Array1::from_shape_simple_fn(count, || &self.0[fastrand::usize(..self.0.len())]);
        Ok(Batch {
            state: Array2::from_shape_fn((count, size), |(row, at)| chosen[row].state[at]).into(),
            action: chosen.mapv(|transition| transition.action).into(),
            reward: chosen.mapv(|transition| transition.reward).into(),
            next_state: Array2::from_shape_fn((count, size), |(row, at)| chosen[row].next_state[at]).into(),
            done: chosen.mapv(|transition| transition.done).into(),
        })
    }
}

fn main() -> Result<(), BoxError> {
    let buffer = Arc::new(Mutex::new(Buffer::default()));
    let (pushed, sampled) = (buffer.clone(), buffer.clone());
    let worker: Worker = Builder::from_env(|_| "buffer".into())?
        .function("push", move |_, (batch,)| pushed.lock().unwrap().push(&batch))
        .function("sample", move |_, (count,)| sampled.lock().unwrap().sample(count))
        .join(Native::from_env()?)?;
    worker.shutdown()?;
    println!("the buffer ends with {} transitions", buffer.lock().unwrap().0.len());
    Ok(())
}
