//! Dense tensors as blocks and descriptors, and back.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farcall_agent::Outgoing;
use farcall_link::Part;
use farcall_link::channel::{Arrival, Block};
use farcall_proto::layout::{self, View};
use farcall_proto::tensor::{DataType, Descriptor, Device, Dims, span};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use super::dlpack;
use super::moves::{Reading, ended_moves};
use crate::errors::RpcError;
use crate::fallible::Refused;
use crate::hooks::hooks;

/// A dense tensor that a message will carry.
pub struct Captured {
    pub tensor: Py<PyAny>,
    /// Keeps the memory even if another thread gives the tensor new data while it streams.
    storage: Py<PyAny>,
    dtype: DataType,
    device: Device,
    view: View,
    /// Bytes from the storage's start to the view's.
    offset: u64,
    /// What [`ended_moves`] gave before the view was read.
    moves_before: u64,
    pub requires_grad: bool,
}

/// A block on an accelerator.
#[derive(FromPyObject)]
pub struct DeviceBlock {
    /// Flat, of `uint8`.
    #[pyo3(item(0))]
    pub tensor: Py<PyAny>,
    #[pyo3(item(1))]
    pub address: usize,
    /// On CUDA, the stream that was current for its device.
    #[pyo3(item(2))]
    pub stream: usize,
}

impl DeviceBlock {
    pub fn of<'b>(block: &'b Block<'_>) -> Option<&'b Self> {
        if let Block::Foreign(block) = block { block.downcast_ref() } else { None }
    }
}

/// Parses `cpu` or `KIND:INDEX`.
pub fn parse_device(name: &str) -> PyResult<Device> {
    let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
    let index = index.parse().map_err(|_| PyValueError::new_err(format!("{name:?} is no device")))?;
    Ok(if kind == "cpu" { Device::CPU } else { Device { kind: kind.into(), index } })
}

impl Captured {
    /// As [`of`](Self::of), for a tensor that is of no subclass and has no attributes.
    pub fn ordinary(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let exact = tensor.get_type_ptr().cast() == hooks(py).tensor_type.as_ptr();
        if exact && !tensor.getattr(intern!(py, "__dict__"))?.is_truthy()? { Self::of(tensor) } else { Ok(None) }
    }

    /// `None` unless the tensor is nothing but strided memory of a plain dtype.
    pub fn of(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        Self::read(tensor)
            .or_else(|error| hooks(tensor.py()).refuse_transformed.call1(tensor.py(), (tensor,)).and(Err(error)))
    }

    /// Takes these bytes for 8-bit floats of DLPack's `code`.
    pub fn into_float8(self, code: u8, requires_grad: bool) -> Self {
        Self { dtype: DataType { code, ..self.dtype }, requires_grad, ..self }
    }

    fn read(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let (py, hooks) = (tensor.py(), hooks(tensor.py()));
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        if !hooks.plain_dtypes.bind(py).contains(dtype)? || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Ok(None);
        }
        let moves_before = ended_moves();
        let found = match read_on_host(tensor)? {
            Some((dtype, view)) => Some((dtype, Device::CPU, view)),
            None if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? => None,
            None => Self::locate(tensor)?,
        };
        let Some((dtype, device, view)) = found else { return Ok(None) };
        if dtype.code == 5 && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()? {
            return Ok(None);
        }
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let Some(offset) = offset_within(&view, &device, &storage)? else {
            let has_moved = read_on_host(tensor)?.is_some_and(|(_, now)| now.start != view.start);
            return if has_moved { Self::read(tensor) } else { Ok(None) };
        };
        let requires_grad = tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        let (tensor, storage) = (tensor.clone().unbind(), storage.unbind());
        Ok(Some(Self { tensor, storage, dtype, device, view, offset, moves_before, requires_grad }))
    }

    /// Its storage may have been moved to shared memory since it was captured.
    fn view_now(&self, py: Python<'_>) -> PyResult<View> {
        if self.moves_before == ended_moves() {
            return Ok(self.view.clone());
        }
        Ok(View { start: start_of(self.storage.bind(py), &self.device)? + self.offset, ..self.view.clone() })
    }

    /// On an accelerator each storage is an address space of its own, so no pointer is needed.
    fn locate(tensor: &Bound<'_, PyAny>) -> PyResult<Option<(DataType, Device, View)>> {
        type Location<'py> = (String, Bound<'py, PyAny>, u64, u64, Vec<u64>, Vec<u64>);
        let location: Option<Location<'_>> =
            hooks(tensor.py()).locate_tensor.bind(tensor.py()).call1((tensor,))?.extract()?;
        let Some((device, like, space, start, shape, strides)) = location else { return Ok(None) };
        let device = parse_device(&device)?;
        let view = |dtype: DataType| View {
            space,
            start,
            item_size: dtype.size(),
            shape: Dims::from_vec(shape),
            strides: Dims::from_vec(strides),
        };
        Ok(dlpack::read(&like).map(|(dtype, _)| (dtype, device, view(dtype))))
    }
}

/// DLPack takes a millisecond to refuse a sparse or meta tensor, and asking first costs every other tensor a
/// fifth more. So a process asks only once it has met one that is not dense host memory.
fn read_on_host(tensor: &Bound<'_, PyAny>) -> PyResult<Option<(DataType, View)>> {
    static WARY: AtomicBool = AtomicBool::new(false);
    let py = tensor.py();
    if WARY.load(Relaxed)
        && !(tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.getattr(intern!(py, "layout"))?.is(&hooks(py).strided))
    {
        return Ok(None);
    }
    let found = dlpack::read(tensor);
    if found.is_none() {
        WARY.store(true, Relaxed);
    }
    Ok(found)
}

fn start_of(storage: &Bound<'_, PyAny>, device: &Device) -> PyResult<u64> {
    if *device == Device::CPU { storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract() } else { Ok(0) }
}

/// `None` if the view does not lie within the storage. That can be shrunk under its tensors, as FSDP does to
/// parameters that are not in use.
fn offset_within(view: &View, device: &Device, storage: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
    let Some(span @ 1..) = span(&view.shape, &view.strides, view.item_size) else { return Ok(Some(0)) };
    let size = storage.len()? as u64;
    Ok(view.start.checked_sub(start_of(storage, device)?).filter(|offset| offset + span <= size))
}

/// Adds the blocks and descriptors of `tensors` to a message.
pub fn lay_out<'a>(py: Python<'_>, tensors: &'a [Captured], message: &mut Outgoing<'a>) -> PyResult<()> {
    if tensors.is_empty() {
        return Ok(());
    }
    let reading = Reading::begin(py, tensors.iter().map(|tensor| &tensor.storage))?;
    let mut views = Vec::with_capacity(tensors.len());
    for tensor in tensors {
        views.push(tensor.view_now(py)?);
    }
    let plan = layout::plan(&views);
    message.blocks.reserve_exact(plan.blocks.len());
    for layout::Block { view, start, runs } in plan.blocks {
        let (Captured { tensor, device, .. }, size) = (&tensors[view], runs.size());
        let block = if *device == Device::CPU {
            // SAFETY: the runs lie within the memory of the tensors that the plan was made from, which are borrowed
            // for 'a. That memory is not moved while `reading` lives.
            let part = unsafe { Part::from_raw(ptr::with_exposed_provenance(start as usize), runs) };
            Block::Host(part.holding(reading.clone()))
        } else {
            let arguments = (tensor, start, runs.length, runs.steps.to_vec());
            Block::Foreign(Box::new(hooks(py).device_block.call1(py, arguments)?.extract::<DeviceBlock>(py)?))
        };
        message.blocks.push((block, device.clone(), size));
    }
    let describe = |(tensor, placement): (&Captured, layout::Placement)| Descriptor {
        dtype: tensor.dtype,
        shape: tensor.view.shape.clone(),
        strides: placement.strides,
        block: placement.block,
        offset: placement.offset,
        requires_grad: tensor.requires_grad,
    };
    message.tensors = tensors.iter().zip(plan.placements).map(describe).collect();
    Ok(())
}

/// Makes the tensors of a message, none of which needs a gradient yet. The agent has checked each descriptor against its block.
pub fn rebuild(py: Python<'_>, descriptors: &[Descriptor], blocks: Vec<Arrival>) -> PyResult<Vec<Py<PyAny>>> {
    let mut views = vec![0usize; blocks.len()];
    descriptors.iter().for_each(|descriptor| views[descriptor.block as usize] += 1);
    let mut blocks: Vec<Option<Arrival>> = blocks.into_iter().map(Some).collect();
    let mut make = |Descriptor { shape, strides, block, offset, .. }: &Descriptor, dtype: &DataType| {
        let (block, alone) = (&mut blocks[*block as usize], views[*block as usize] == 1);
        match block.take() {
            Some(Arrival::Host(memory)) if alone => {
                // SAFETY: the descriptor has been validated.
                unsafe { dlpack::make(py, memory, *offset, *dtype, shape, strides) }
            }
            // Views of one block share one storage, as they did on the sender.
            shared => {
                let base = match shared {
                    Some(Arrival::Host(memory)) => Some(dlpack::bytes_tensor(py, memory)?),
                    Some(Arrival::Foreign(base)) => base.downcast::<Py<PyAny>>().ok().map(|base| *base),
                    None => None,
                };
                let base =
                    base.ok_or_else(|| RpcError::new_err("a channel delivered memory that is no torch tensor"))?;
                let empty = farcall_link::Pool::default().take(0).ok_or(Refused)?;
                // SAFETY: it has no elements.
                let like = unsafe { dlpack::make(py, empty, 0, *dtype, &[0], &[1]) }?;
                let view = hooks(py).view_block.call1(py, (&base, like, shape.to_vec(), strides.to_vec(), offset))?;
                *block = Some(Arrival::Foreign(Box::new(base)));
                Ok(view)
            }
        }
    };
    let rebuild = |descriptor: &Descriptor| {
        if dlpack::is_known(descriptor.dtype) {
            return make(descriptor, &descriptor.dtype);
        }
        let float8 = float8_of(py, descriptor.dtype)?;
        make(descriptor, &dlpack::BYTE)?.call_method1(py, "view", (float8,))
    };
    descriptors.iter().map(rebuild).collect()
}

/// The DLPack of older torches lacks the 8-bit floats, so those are made as bytes.
fn float8_of(py: Python<'_>, dtype: DataType) -> PyResult<Bound<'_, PyAny>> {
    let found = hooks(py).float8_dtypes.bind(py).get_item(dtype.code)?.filter(|_| (dtype.bits, dtype.lanes) == (8, 1));
    found.ok_or_else(|| PyValueError::new_err(format!("a tensor has an element type that torch lacks: {dtype:?}")))
}
