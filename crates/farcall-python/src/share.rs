//! Python values as snapshots, and the copy out of one into a model's weights.

use std::io;
use std::sync::Arc;

use farcall_agent::{Agent, Call, Direction, Snapshot, Value};
use farcall_link::Part;
use farcall_link::bulk::{self, Stretch};
use farcall_link::channel::Block;
use farcall_proto::envelope::Format;
use farcall_proto::layout::Runs;
use pyo3::prelude::*;

use crate::agent::Seconds;
use crate::channel::failure;
use crate::errors::{OrRaise, RpcError};
use crate::hooks::hooks;
use crate::interpreter::{ExitGuard, attach};
use crate::kept::Kept;
use crate::promise::outcome;
use crate::reference::Reference;
use crate::values::{DeviceBlock, Encoder, Recipient, decode, overriding};

pub fn share(agent: &Arc<Agent>, value: &Bound<'_, PyAny>, is_divisible: bool) -> PyResult<Reference> {
    let (py, _guard) = (value.py(), ExitGuard::new());
    let (to, direction) = (Recipient::any_reader(agent), Direction::Request);
    let encoder = Encoder { to, format: Format::Pickle, direction, scope: None, subject: None, is_unrecorded: false };
    let (encoded, is_divisible) = match overriding(py, Direction::Reply) {
        Some(wrap) => (encoder.encode(&to.addressing(|| wrap.call1((value,)))?)?, false),
        None => (encoder.encode(value)?, is_divisible),
    };
    let message = encoded.outgoing(py)?;
    py.detach(|| agent.share(message, is_divisible, &mut download)).map(Reference::from).or_raise(py)
}

fn download(block: &Block<'_>, put: &mut dyn FnMut(Part<'_>) -> io::Result<()>) -> io::Result<()> {
    let (tensor, failed) = (DeviceBlock::of(block).map(|block| &block.tensor), failure("torch"));
    attach(|py| {
        let chunks = hooks(py).download_block.bind(py).call1((tensor,)).and_then(|chunks| chunks.try_iter());
        for chunk in chunks.map_err(&failed)? {
            let chunk = chunk.and_then(|chunk| chunk.extract::<(Py<PyAny>, usize, u64)>());
            let (_owner, address, size) = chunk.map_err(&failed)?;
            // SAFETY: the hook vouches for these bytes while their owner lives and the next chunk is not asked for.
            put(unsafe { Part::from_raw(std::ptr::with_exposed_provenance(address), Runs::contiguous(size)) })?;
        }
        Ok(())
    })
}

/// A reference's value as its owner may use it. A snapshot is decoded anew for each use.
pub fn usable(py: Python<'_>, agent: &Agent, value: Value) -> PyResult<Value> {
    if value.is::<Kept>() {
        return Ok(value);
    }
    let snapshot =
        value.downcast_ref::<Snapshot>().ok_or_else(|| RpcError::new_err("that is an actor, not a value"))?;
    let message = py.detach(|| snapshot.open()).or_raise(py)?;
    Kept::made_here(py, decode(py, agent, message)?.value.unbind())
}

/// Copies each `(target, source, length)`. The addresses must be those of tensors that the caller keeps.
#[pyfunction]
pub fn copy_bytes(py: Python<'_>, stretches: Vec<(usize, usize, usize)>) {
    let stretches: Vec<_> =
        stretches.into_iter().map(|(target, source, length)| Stretch { target, source, length }).collect();
    // SAFETY: the caller vouches for the addresses. Each source is a value that has just arrived, and so no target.
    py.detach(|| unsafe { bulk::copy_all(&stretches) });
}

/// Cancels a call, unless it has ended.
struct Awaited(Arc<Agent>, Arc<Call>);

impl Drop for Awaited {
    fn drop(&mut self) {
        self.0.cancel(&self.1);
    }
}

/// A reference, and which bytes are wanted if it is to a snapshot: each span's start and end.
type Wanted<'py> = (Bound<'py, Reference>, Vec<(u64, u64)>);

/// Fetches several values at once. Gives each with `None`, or else with the address of the snapshot's first byte:
/// its tensors then have only the bytes that were wanted.
#[pyfunction]
pub fn fetch_spans(
    py: Python<'_>,
    wanted: Vec<Wanted<'_>>,
    timeout: Seconds,
) -> PyResult<Vec<(Py<PyAny>, Option<usize>)>> {
    let _guard = ExitGuard::new();
    let mut fetches = Vec::new();
    for (reference, spans) in wanted {
        let handle = reference.get().fetchable(py)?;
        let (agent, spans) = (handle.agent(), spans.into_iter().map(|(start, end)| start..end).collect());
        let call = agent.fetch_spans(handle, spans, timeout.or_default(agent)).or_raise(py)?;
        fetches.push(Awaited(agent.clone(), call));
    }
    let finish = |Awaited(agent, call): &Awaited| {
        py.detach(|| agent.await_call(call, None)).or_raise(py)?;
        let reply = call.take().expect("only this thread takes the reply");
        let partial = reply.as_ref().ok().filter(|reply| reply.message.is_partial);
        let start = partial.map(|reply| reply.message.body.as_raw().addr());
        Ok((outcome(py, agent, reply)?.unbind(), start))
    };
    fetches.iter().map(finish).collect()
}
