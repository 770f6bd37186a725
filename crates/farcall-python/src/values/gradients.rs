//! What a message does and says for autograd.

use std::sync::Arc;

use farcall_agent::{Agent, Context, Direction};
use farcall_proto::backward::{Descent, Edge, Lineage};
use farcall_proto::tensor::Descriptor;
use pyo3::intern;
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use super::tensors::Captured;
use super::{Encoder, Recipient, Scope, check_room_for_tables, malformed};
use crate::autograd::{PyContext, PyEdge, Stamp, from_py_edges, from_stamp, state_of, to_stamp};
use crate::hooks::hooks;

/// The fields of Python's `Origin`: a context, a message, a slot, and whether the message is a reply.
type Origin = (u64, Stamp, u32, bool);

/// For each type of device on which autocast is enabled, the name of its dtype.
pub type Autocast = Vec<(String, String)>;

/// The part of a message's trailer that is about autograd. Most messages have none.
#[derive(Default, Serialize, Deserialize)]
pub struct Notes {
    /// That of the first tensor which needs a gradient, if they are recorded. The others take the next slots.
    origin: Option<Origin>,
    /// In a message that is recorded: groups of tensors that are views of one on the sender, and whether that one is
    /// the group's first.
    aliases: Vec<(Vec<u32>, bool)>,
    /// In a reply that is recorded: what its tensors were made from.
    lineage: Vec<Descent>,
    /// In a reply: the tensors that were computed from others which need a gradient, by a call that was not recorded.
    unrecorded: Vec<u32>,
    /// In a request whose context carries autocast.
    pub autocast: Option<Autocast>,
}

/// Where a message's tensors are recorded for the backward pass.
pub struct Recording {
    context: PyContext,
    direction: Direction,
    /// Made when the first tensor needs it.
    recorder: Option<Py<PyAny>>,
}

impl Recording {
    pub fn of(to: Recipient<'_>, scope: &Scope, direction: Direction) -> Option<Self> {
        let (context, _) = scope.as_ref().filter(|(_, recording)| *recording)?;
        Some(Self { context: PyContext::new(to.agent, context), direction, recorder: None })
    }

    pub fn recorder(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let make = || hooks(py).recorder.call1(py, (self.context.clone(), self.direction == Direction::Reply));
        let recorder = self.recorder.take().map_or_else(make, Ok)?;
        Ok(self.recorder.insert(recorder).clone_ref(py))
    }

    /// Records the ordinary tensors. Those of other kinds have been, as they were pickled.
    fn finish(mut self, py: Python<'_>, tensors: &[Captured], to: Recipient<'_>, notes: &mut Notes) -> PyResult<()> {
        check_room_for_tables(tensors.len())?;
        let needy: Vec<_> = tensors.iter().filter(|sent| sent.requires_grad).map(|sent| &sent.tensor).collect();
        if !needy.is_empty() {
            notes.origin = self.recorder(py)?.call_method1(py, intern!(py, "record_all"), (needy,))?.extract(py)?;
        }
        if tensors.len() > 1 {
            let all: Vec<_> = tensors.iter().map(|sent| &sent.tensor).collect();
            notes.aliases = hooks(py).find_aliases.call1(py, (all,))?.extract(py)?;
        }
        // An orphan does not know all that it has received.
        let can_tell = self.direction == Direction::Reply && !self.context.context.is_orphan();
        if let Some(recorder) = self.recorder.filter(|_| can_tell) {
            notes.lineage = tell(recorder.bind(py), &self.context.context, to)?;
        }
        Ok(())
    }
}

fn tell(recorder: &Bound<'_, PyAny>, context: &Context, to: Recipient<'_>) -> PyResult<Vec<Descent>> {
    let py = recorder.py();
    let (message, slots): (Stamp, u32) = recorder.call_method0(intern!(py, "extent"))?.extract()?;
    let sources = |edge: Edge| {
        if edge.message.sender != to.agent.id() {
            return Ok(context.lineage.lock().sources(edge).map(<[Edge]>::to_vec));
        }
        let own = recorder.call_method1(intern!(py, "sources"), (to_stamp(edge.message), edge.slot))?;
        Ok(own.extract::<Option<Vec<PyEdge>>>()?.map(from_py_edges))
    };
    Lineage::tell((0..slots).map(|slot| Edge { message: from_stamp(message), slot }), to.id, sources)
}

impl Notes {
    /// Does what sending `tensors` needs, and gives what there is to say of them.
    pub fn of(
        py: Python<'_>,
        tensors: &[Captured],
        recording: Option<Recording>,
        encoder: &Encoder<'_>,
    ) -> PyResult<Option<Self>> {
        let Encoder { to, ref scope, direction, is_unrecorded, .. } = *encoder;
        let (hooks, mut notes) = (hooks(py), Self::default());
        if !tensors.is_empty() && !hooks.is_without_tangents.is_set(py) {
            hooks.refuse_tangents.call1(py, (tensors.iter().map(|sent| &sent.tensor).collect::<Vec<_>>(),))?;
        }
        if let Some((context, _)) = scope.as_ref().filter(|_| direction == Direction::Request) {
            notes.autocast = hooks.before_request.call1(py, (PyContext::new(to.agent, context),))?.extract(py)?;
        }
        if direction == Direction::Reply && (recording.is_none() || is_unrecorded) {
            for (index, sent) in (0..).zip(tensors).filter(|(_, sent)| sent.requires_grad) {
                if hooks.is_computed.call1(py, (&sent.tensor,))?.is_truthy(py)? {
                    notes.unrecorded.push(index);
                }
            }
        }
        if let Some(recording) = recording {
            recording.finish(py, tensors, to, &mut notes)?;
        }
        let is_empty = notes.origin.is_none()
            && notes.lineage.is_empty()
            && notes.unrecorded.is_empty()
            && notes.aliases.is_empty();
        Ok((!is_empty || notes.autocast.is_some()).then_some(notes))
    }

    /// Ties the `tensors` that have arrived to their origins. Gives Python's `Unrecorded`, if some have none.
    pub fn apply(
        &mut self,
        py: Python<'_>,
        (agent, context): (&Agent, Option<&Arc<Context>>),
        tensors: &mut [Py<PyAny>],
        descriptors: &[Descriptor],
    ) -> PyResult<Option<Py<PyAny>>> {
        let hooks = hooks(py);
        if let Some(context) = context.filter(|_| !self.lineage.is_empty()) {
            context.lineage.lock().learn(self.lineage.drain(..).filter(|(edge, _)| edge.message.sender != agent.id()));
        }
        // Blocks are numbered from 0, and each has a tensor.
        let has_shared_block = || descriptors.iter().all(|sent| (sent.block as usize) < descriptors.len() - 1);
        if let Some(context) = context.filter(|_| descriptors.len() > 1 && has_shared_block()) {
            hooks.note_shared_memory.call1(py, (state_of(py, context)?, &*tensors))?;
        }
        let needy = tensors.iter_mut().zip(descriptors).filter(|(_, sent)| sent.requires_grad);
        for ((tensor, _), offset) in needy.zip(0..) {
            match self.origin {
                Some((context, message, slot, in_reply)) => {
                    *tensor =
                        hooks.attach.call1(py, (&*tensor, context, message, slot.wrapping_add(offset), in_reply))?;
                }
                None => tensor.setattr(py, intern!(py, "requires_grad"), true)?,
            }
        }
        for (group, has_base) in &self.aliases {
            let views: Vec<Py<PyAny>> = hooks.join_aliases.call1(py, (pick(tensors, group)?, has_base))?.extract(py)?;
            for (&index, view) in group.iter().zip(views) {
                tensors[index as usize] = view;
            }
        }
        if self.unrecorded.is_empty() {
            return Ok(None);
        }
        hooks.unrecorded.call1(py, (pick(tensors, &self.unrecorded)?,)).map(Some)
    }
}

fn pick<'a>(tensors: &'a [Py<PyAny>], indices: &[u32]) -> PyResult<Vec<&'a Py<PyAny>>> {
    indices.iter().map(|&index| tensors.get(index as usize).ok_or_else(malformed)).collect()
}
