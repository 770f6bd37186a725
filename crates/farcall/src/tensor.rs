//! Strided tensors in the host's memory.

mod conversion;
mod dtype;
mod storage;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use farcall_agent::Outgoing;
use farcall_link::Part;
use farcall_link::channel::Block;
use farcall_proto::layout::{self, View};
use farcall_proto::tensor::{Descriptor, Device, Dims, span};
use ndarray::{ArrayViewD, ArrayViewMutD, Dimension, IxDyn, ShapeBuilder, ShapeError, StrideShape};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;
use crate::message::Attachment;
pub use dtype::{DType, Element};
use storage::Storage;

/// A strided array of one [`DType`], which a Python worker sees as a `torch.Tensor`.
///
/// It takes over an ndarray's memory, and lends its own as an ndarray view, without a copy. Clones share
/// memory until one is written to.
///
/// ```
/// use farcall::ndarray::array;
/// use farcall::{DType, Tensor};
///
/// let array = array![[1f32, 2., 3.], [4., 5., 6.]];
/// let address = array.as_ptr();
/// let tensor = Tensor::from(array.reversed_axes());
///
/// assert_eq!((tensor.dtype(), tensor.shape(), tensor.strides()), (DType::F32, &[3, 2][..], &[1, 3][..]));
/// assert_eq!(tensor.view::<f32>()?.as_ptr(), address);
/// assert!(tensor.view::<i64>().is_err());
/// # Ok::<(), farcall::Error>(())
/// ```
///
/// In a call, a view keeps its strides while its span is at most 1.1 times its visible bytes plus
/// 4 KiB. Otherwise only its elements travel, in the same dimension order. Tensors that overlap in one
/// message share memory on arrival. A tensor can be serialized only as part of a call.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    dtype: DType,
    /// In bytes. The span that follows it lies within the storage.
    offset: usize,
    shape: IxDyn,
    strides: IxDyn,
}

impl Tensor {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.shape.slice()
    }

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[usize] {
        self.strides.slice()
    }

    /// The elements, in place. Fails if they are not of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>, Error> {
        self.check::<T>()?;
        let elements = match self.bytes() {
            bytes if bytes.is_empty() => &[],
            bytes => self.storage.elements(bytes).ok_or_else(invalid_elements::<T>)?,
        };
        ArrayViewD::from_shape(self.layout(), elements).map_err(invalid_shape)
    }

    /// The elements, to change. They are copied first if another tensor shares their memory, or if they
    /// overlap each other. Fails if they are not of type `T`.
    ///
    /// ```
    /// use farcall::Tensor;
    /// use farcall::ndarray::array;
    ///
    /// let original = Tensor::from(array![1i64, 2]);
    /// let mut changed = original.clone();
    /// changed.view_mut::<i64>()?[0] = 7;
    /// assert_eq!((original.view::<i64>()?[0], changed.view::<i64>()?[0]), (1, 7));
    /// # Ok::<(), farcall::Error>(())
    /// ```
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>, Error> {
        if self.view_in_place::<T>().is_none() {
            *self = self.copy::<T>()?.into();
        }
        self.view_in_place().ok_or_else(invalid_elements::<T>)
    }

    /// A tensor that shares the part of this one's memory in `range` of dimension `dim`.
    ///
    /// ```
    /// use farcall::Tensor;
    /// use farcall::ndarray::array;
    ///
    /// let column = Tensor::from(array![[1u8, 2], [3, 4]]).narrow(1, 1..2)?;
    /// assert_eq!(column.view::<u8>()?, array![[2], [4]].into_dyn());
    /// # Ok::<(), farcall::Error>(())
    /// ```
    pub fn narrow(&self, dim: usize, range: Range<usize>) -> Result<Self, Error> {
        if self.shape().get(dim).is_none_or(|size| range.start > range.end || range.end > *size) {
            return Err(Error::Value(format!("dimension {dim} of {self:?} has no range {range:?}")));
        }
        let mut part = self.clone();
        part.shape[dim] = range.len();
        if !part.is_empty() {
            part.offset += range.start * self.strides[dim] * self.dtype.size();
        }
        Ok(part)
    }

    /// The agent has checked that the descriptor lies within its block.
    pub(crate) fn received(descriptor: Descriptor, blocks: &[Arc<Storage>]) -> Self {
        let narrow = |dims: Dims| {
            let mut sizes = IxDyn::zeros(dims.len());
            sizes.slice_mut().iter_mut().zip(dims).for_each(|(size, dim)| *size = dim as usize);
            sizes
        };
        Self {
            storage: blocks[descriptor.block as usize].clone(),
            dtype: DType(descriptor.dtype),
            offset: descriptor.offset as usize,
            shape: narrow(descriptor.shape),
            strides: narrow(descriptor.strides),
        }
    }

    fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    fn check<T: Element>(&self) -> Result<(), Error> {
        match self.dtype == T::DTYPE {
            true => Ok(()),
            false => Err(Error::Value(format!("the tensor holds {}, not {}", self.dtype, T::DTYPE))),
        }
    }

    /// ndarray checks the strides even of an empty array against its memory.
    fn layout(&self) -> StrideShape<IxDyn> {
        if self.is_empty() { self.shape.clone().into() } else { self.shape.clone().strides(self.strides.clone()) }
    }

    fn bytes(&self) -> Range<usize> {
        let span = span(&widen(self.shape()), &widen(self.strides()), self.dtype.0.size());
        self.offset..self.offset + span.expect("the span lies within the storage") as usize
    }

    fn view_in_place<T: Element>(&mut self) -> Option<ArrayViewMutD<'_, T>> {
        self.check::<T>().ok()?;
        let (bytes, layout) = (self.bytes(), self.layout());
        let elements = if bytes.is_empty() { &mut [] } else { Arc::get_mut(&mut self.storage)?.elements_mut(bytes)? };
        ArrayViewMutD::from_shape(layout, elements).ok()
    }
}

fn widen(dims: &[usize]) -> Dims {
    dims.iter().map(|dim| *dim as u64).collect()
}

fn invalid_elements<T: Element>() -> Error {
    Error::Value(format!("the tensor holds bytes that are no {}", T::DTYPE))
}

fn invalid_shape(error: ShapeError) -> Error {
    Error::Value(format!("ndarray cannot view the tensor: {error}"))
}

/// Tensors are equal if their dtypes, shapes and elements are, whatever their strides. As in ndarray, a NaN equals
/// nothing. 8-bit floats are compared by their bits.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let have_equal_bytes = || matches!((self.byte_view(), other.byte_view()), (Ok(own), Ok(other)) if own == other);
        (self.dtype, self.shape()) == (other.dtype, other.shape())
            && dtype::have_equal_elements(self, other).unwrap_or_else(have_equal_bytes)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.dtype, self.shape())
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.attach(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::find(deserializer)
    }
}

/// Adds the tensors' descriptors to a message, and blocks that share their memory.
pub(crate) fn attach(tensors: &[Tensor], message: &mut Outgoing<'_>) {
    // Each storage is a space of its own, in which an address is an offset.
    let view = |tensor: &Tensor| View {
        space: Arc::as_ptr(&tensor.storage).addr() as u64,
        start: tensor.offset as u64,
        item_size: tensor.dtype.0.size(),
        shape: widen(tensor.shape()),
        strides: widen(tensor.strides()),
    };
    let views: Vec<View> = tensors.iter().map(view).collect();
    let plan = layout::plan(&views);
    message.blocks.extend(plan.blocks.into_iter().map(|layout::Block { view, start, runs }| {
        let size = runs.size();
        let extent = if size == 0 { 0 } else { runs.offset(runs.count() - 1) + runs.length };
        let storage = &tensors[view].storage;
        let bytes = &storage.bytes()[start as usize..][..extent as usize];
        // SAFETY: no step is negative, so the last run ends last, and `bytes` holds every run. A storage that is shared
        // neither moves nor changes.
        let part = unsafe { Part::from_raw(bytes.as_ptr(), runs).kept_by(storage.clone()) };
        (Block::Host(part), Device::CPU, size)
    }));
    let placed = tensors.iter().zip(views).zip(plan.placements);
    message.tensors.extend(placed.map(|((tensor, view), placement)| Descriptor {
        dtype: tensor.dtype.0,
        shape: view.shape,
        strides: placement.strides,
        block: placement.block,
        offset: placement.offset,
        requires_grad: false,
    }));
}
