//! A copy of a message, for another thread to send.

use farcall_agent::Outgoing;
use farcall_link::channel::Block;
use farcall_link::{Part, Pool};
use pyo3::prelude::*;

use super::DeviceBlock;
use crate::fallible::Refused;
use crate::hooks::hooks;

/// Copies `message` without waiting: blocks on a GPU are copied there, on the current streams.
pub fn copy_message(py: Python<'_>, message: Outgoing<'_>, pool: &Pool) -> PyResult<Outgoing<'static>> {
    let Outgoing { format, body, buffers, blocks, tensors, refs, context, admitted } = message;
    let copy = |part: &Part<'_>| part.to_buffer(pool).map(Part::owned).ok_or(Refused);
    let mut copies = Vec::with_capacity(blocks.len());
    for (block, device, size) in blocks {
        let block = match (&block, DeviceBlock::of(&block)) {
            (Block::Host(part), _) => Block::Host(copy(part)?),
            (Block::Foreign(_), block) => {
                let tensor = block.map(|block| &block.tensor);
                Block::Foreign(Box::new(hooks(py).copy_block.call1(py, (tensor,))?.extract::<DeviceBlock>(py)?))
            }
        };
        copies.push((block, device, size));
    }
    let buffers = buffers.iter().map(copy).collect::<Result<_, _>>()?;
    Ok(Outgoing { format, body: copy(&body)?, buffers, blocks: copies, tensors, refs, context, admitted })
}
