//! Trains a classifier with one parameter server and two trainers, each in a process of its own.
//!
//! ```text
//! cargo run --release -p farcall --example parameter_server
//! ```
//!
//! The data are ten noisy clusters. Each trainer sees only five of them, so neither could learn the task
//! alone. The exit status is 0 if the server's model ends above 95% accuracy on new points from all ten.

use std::env;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use farcall::backend::Native;
use farcall::ndarray::{Array2, ArrayView2, Axis};
use farcall::{BoxError, Tensor, Worker};

const FEATURES: usize = 32;
const CLASSES: usize = 10;
const TRAINERS: u32 = 2;
const STEPS: u32 = 300;
const BATCH_SIZE: usize = 32;
const LEARNING_RATE: f32 = 0.1;
const GOAL: f32 = 0.95;

/// Points around the centre of each label's cluster.
fn points(labels: &[usize]) -> Array2<f32> {
    let mut same_everywhere = fastrand::Rng::with_seed(0);
    let centres = Array2::from_shape_simple_fn((CLASSES, FEATURES), || 2.0 * same_everywhere.f32() - 1.0);
    centres.select(Axis(0), labels).mapv(|centre| centre + 2.5 * (fastrand::f32() - 0.5))
}

/// The softmax of a linear model.
fn probabilities(weights: ArrayView2<f32>, points: &Array2<f32>) -> Array2<f32> {
    let scores = points.dot(&weights).exp();
    &scores / &scores.sum_axis(Axis(1)).insert_axis(Axis(1))
}

fn backend(folder: &Path) -> Native {
    Native::directory(folder).listen("127.0.0.1").start_timeout(Duration::from_secs(60))
}

fn train(rank: u32, folder: &Path) -> Result<(), BoxError> {
    let worker = Worker::builder(format!("trainer{rank}"), rank).world_size(1 + TRAINERS).join(backend(folder))?;
    let classes: Vec<usize> = (0..CLASSES).skip(rank as usize - 1).step_by(TRAINERS as usize).collect();
    let mut weights: Tensor = worker.call("server", "weights", ())?;
    for step in 1..=STEPS {
        let labels: Vec<usize> = (0..BATCH_SIZE).map(|_| classes[fastrand::usize(..classes.len())]).collect();
        let points = points(&labels);
        let mut errors = probabilities(weights.view()?.into_dimensionality()?, &points);
        let mut loss = 0.0;
        for (row, &label) in labels.iter().enumerate() {
            loss -= errors[[row, label]].ln() / BATCH_SIZE as f32;
            errors[[row, label]] -= 1.0;
        }
        let gradient = points.t().dot(&errors) / BATCH_SIZE as f32;
        weights = worker.call("server", "step", (Tensor::from(gradient),))?;
        if step % 100 == 0 {
            println!("trainer{rank}  step {step}/{STEPS}  loss {loss:.3}");
        }
    }
    Ok(worker.shutdown()?)
}

/// Returns the weights once the trainers have finished.
fn serve(folder: &Path) -> Result<Tensor, BoxError> {
    let weights = Arc::new(Mutex::new(Tensor::from(Array2::<f32>::zeros((FEATURES, CLASSES)))));
    let (read, updated, everyone) = (weights.clone(), weights.clone(), Barrier::new(TRAINERS as usize));
    let worker = Worker::builder("server", 0)
        .world_size(1 + TRAINERS)
        .function("weights", move |_, ()| Ok(read.lock().unwrap().clone()))
        .function("step", move |_, (gradient,): (Tensor,)| {
            updated.lock().unwrap().view_mut()?.scaled_add(-LEARNING_RATE, &gradient.view()?);
            everyone.wait();
            Ok(updated.lock().unwrap().clone())
        })
        .join(backend(folder))?;
    worker.shutdown_within(Duration::from_secs(120))?;
    Ok(weights.lock().unwrap().clone())
}

fn main() -> Result<(), BoxError> {
    if let [rank, folder] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        return train(rank.parse()?, Path::new(folder));
    }
    let (folder, program) = (tempfile::tempdir()?, env::current_exe()?);
    let start = |rank: u32| Command::new(&program).arg(rank.to_string()).arg(folder.path()).spawn();
    let trainers = (1..=TRAINERS).map(start).collect::<Result<Vec<_>, _>>()?;
    let weights = serve(folder.path())?;
    for mut trainer in trainers {
        if !trainer.wait()?.success() {
            return Err("a trainer failed".into());
        }
    }

    let labels: Vec<usize> = (0..1000).map(|index| index % CLASSES).collect();
    let guesses = probabilities(weights.view()?.into_dimensionality()?, &points(&labels));
    let is_right = |&(row, &label): &(usize, &usize)| guesses.row(row).iter().all(|p| *p <= guesses[[row, label]]);
    let accuracy = labels.iter().enumerate().filter(is_right).count() as f32 / labels.len() as f32;
    println!("{:.1}% of {} new points are classified correctly", 100.0 * accuracy, labels.len());
    if accuracy > GOAL { Ok(()) } else { Err("the model has not learned".into()) }
}
