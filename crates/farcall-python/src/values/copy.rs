//! A copy of a message, for another thread to send, or for later.

use std::sync::{Arc, Mutex, PoisonError};

use farcall_agent::{Agent, Error, Outgoing, Stored};
use farcall_link::channel::Block;
use farcall_link::{Part, Pool};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use super::{DeviceBlock, Encoded};
use crate::errors::{explain_shortage, is_shortage, quote};
use crate::fallible::Refused;
use crate::hooks::hooks;

/// Copies `message` without waiting: blocks on a GPU are copied there, on the current streams.
pub fn copy_message(py: Python<'_>, message: &Outgoing<'_>, pool: &Pool) -> PyResult<Outgoing<'static>> {
    let Outgoing { format, body, buffers, blocks, tensors, refs, context, admitted } = message;
    let copy = |part: &Part<'_>| part.to_buffer(pool).map(Part::owned).ok_or(Refused);
    let mut copies = Vec::with_capacity(blocks.len());
    for (block, device, size) in blocks {
        let block = match (block, DeviceBlock::of(block)) {
            (Block::Host(part), _) => Block::Host(copy(part)?),
            (Block::Foreign(_), block) => {
                let tensor = block.map(|block| &block.tensor);
                Block::Foreign(Box::new(hooks(py).copy_block.call1(py, (tensor,))?.extract::<DeviceBlock>(py)?))
            }
        };
        copies.push((block, device.clone(), *size));
    }
    let buffers = buffers.iter().map(copy).collect::<Result<_, _>>()?;
    let (tensors, refs, context) = (tensors.clone(), refs.clone(), context.clone());
    let (format, admitted) = (*format, *admitted);
    Ok(Outgoing { format, body: copy(body)?, buffers, blocks: copies, tensors, refs, context, admitted })
}

struct Copied {
    message: Mutex<Outgoing<'static>>,
    size: u64,
    pool: Pool,
}

/// Copies a message, and waits until any stream of a GPU may read the copy.
pub fn store(py: Python<'_>, agent: &Agent, encoded: &Encoded) -> PyResult<Arc<dyn Stored>> {
    let message = copy_message(py, &encoded.outgoing(py)?, agent.pool());
    let message =
        message.map_err(|error| explain_shortage(py, error, &agent.card().name, "keep a call's arguments"))?;
    for block in message.blocks.iter().filter_map(|(block, ..)| DeviceBlock::of(block)) {
        hooks(py).complete_block.call1(py, (&block.tensor,))?;
    }
    Ok(Arc::new(Copied { size: message.size(), message: Mutex::new(message), pool: agent.pool().clone() }))
}

impl Stored for Copied {
    fn message(&self) -> Result<Outgoing<'static>, Error> {
        Python::attach(|py| {
            let message = self.message.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
            copy_message(py, &message, &self.pool).map_err(|error| {
                let text = format!("cannot copy a call's arguments: {}", quote(py, &error));
                if is_shortage(py, &error) { Error::Memory(text) } else { Error::Message(text) }
            })
        })
    }

    fn size(&self) -> u64 {
        self.size
    }
}
