//! The cases on farcall, with its default settings.

use std::path::Path;

use farcall::backend::Native;
use farcall::ndarray::Array1;
use farcall::{BoxError, Tensor, Worker};

use crate::{Case, Stopwatch};

fn backend(tcp: bool, folder: &Path) -> Native {
    Native::directory(folder).listen("127.0.0.1").transports([if tcp { "tcp" } else { "shm" }])
}

fn payload() -> Tensor {
    Array1::from(crate::payload()).into()
}

fn check(tensor: &Tensor) -> Result<(), BoxError> {
    crate::check(tensor.view()?.as_slice().ok_or("the tensor is not contiguous")?);
    Ok(())
}

pub fn serve(tcp: bool, folder: &Path) -> Result<(), BoxError> {
    println!("{}", folder.display());
    let own = payload();
    let worker = Worker::builder("server", 0)
        .world_size(2)
        .function("nothing", |_, ()| Ok(()))
        .function("swap", move |_, (theirs,)| check(&theirs).map(|()| own.clone()))
        .join(backend(tcp, folder))?;
    Ok(worker.shutdown()?)
}

pub fn measure(tcp: bool, folder: &str, case: Case) -> Result<Stopwatch, BoxError> {
    let worker = Worker::builder("client", 1).world_size(2).join(backend(tcp, Path::new(folder)))?;
    let (own, mut stopwatch) = (payload(), Stopwatch::start());
    while stopwatch.lap() {
        match case {
            Case::Call => worker.call("server", "nothing", ())?,
            Case::Swap => check(&worker.call("server", "swap", (&own,))?)?,
        }
    }
    worker.shutdown()?;
    Ok(stopwatch)
}
