//! Between tensors and arrays, vectors and bytes.

use std::sync::Arc;

use farcall_link::Pool;
use ndarray::{Array, ArrayD, ArrayViewD, Dimension, IxDyn, ShapeBuilder};

use super::{DType, Element, Storage, Tensor, invalid_shape};
use crate::Error;

impl Tensor {
    /// The elements as an owned array. They are copied, unless this is the only tensor that is left of an array or a
    /// `Vec`, and is all of it. Fails if they are not of type `T`.
    pub fn into_array<T: Element>(mut self) -> Result<ArrayD<T>, Error> {
        // Such a view exists only if no other tensor shares the memory, and no two elements overlap.
        let count = self.view_in_place::<T>().map(|view| view.len());
        let (layout, is_all) =
            (self.layout(), count.map(|count| count * size_of::<T>()) == Some(self.storage.bytes().len()));
        match Arc::get_mut(&mut self.storage).and_then(Storage::vector::<T>) {
            Some(elements) if is_all => Array::from_shape_vec(layout, std::mem::take(elements)).map_err(invalid_shape),
            _ => self.copy(),
        }
    }

    /// A copy of the elements' bytes in row-major order, for any dtype. Fails only if there is no memory for it.
    ///
    /// ```
    /// use farcall::{DType, Tensor};
    ///
    /// let tensor = Tensor::from(vec![1u16, 2]);
    /// assert_eq!(tensor.to_bytes()?, [1, 0, 2, 0]);
    /// assert_eq!(Tensor::from_bytes(DType::U16, &[2], &[1, 0, 2, 0])?, tensor);
    /// # Ok::<(), farcall::Error>(())
    /// ```
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        self.gather(self.byte_view()?)
    }

    /// The inverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, Error> {
        if shape.iter().try_fold(dtype.size(), |size, dim| size.checked_mul(*dim)) != Some(bytes.len()) {
            return Err(Error::Value(format!("{} bytes do not make a {dtype} tensor of shape {shape:?}", bytes.len())));
        }
        let no_memory = || Error::Value(format!("there is no memory for a tensor of {} bytes", bytes.len()));
        // Unlike a `Vec<u8>`, this is aligned for every dtype.
        let mut buffer = Pool::default().take(bytes.len()).ok_or_else(no_memory)?;
        buffer.copy_from_slice(bytes);
        let count = bytes.len() / dtype.size();
        let layout = ArrayD::from_shape_vec(shape, vec![(); count]).map_err(invalid_shape)?;
        Ok(Self {
            storage: Arc::new(buffer.into()),
            dtype,
            offset: 0,
            shape: IxDyn(shape),
            strides: strides_of(&layout),
        })
    }

    /// A view with one more dimension, for the bytes of each element.
    pub(super) fn byte_view(&self) -> Result<ArrayViewD<'_, u8>, Error> {
        let size = self.dtype.size();
        let shape = [self.shape(), &[size]].concat();
        let bytes = if self.is_empty() { &[] } else { &self.storage.bytes()[self.bytes()] };
        // The stride of a dimension that takes no step may be anything.
        let step = |(dim, stride): (&usize, &usize)| if *dim > 1 && !self.is_empty() { stride * size } else { 0 };
        let strides = self.shape().iter().zip(self.strides()).map(step).chain([usize::from(!self.is_empty())]);
        ArrayViewD::from_shape(shape.strides(strides.collect()), bytes).map_err(invalid_shape)
    }

    pub(super) fn copy<T: Element>(&self) -> Result<ArrayD<T>, Error> {
        Array::from_shape_vec(self.shape.clone(), self.gather(self.view::<T>()?)?).map_err(invalid_shape)
    }

    /// A peer's tensor may be expanded to any size, and a failed allocation would abort.
    fn gather<T: Copy>(&self, view: ArrayViewD<'_, T>) -> Result<Vec<T>, Error> {
        let mut elements = Vec::new();
        let too_large = |_| Error::Value(format!("there is no memory for a copy of {self:?}"));
        elements.try_reserve_exact(view.len()).map_err(too_large)?;
        match view.as_slice() {
            Some(slice) => elements.extend_from_slice(slice),
            None => elements.extend(view.iter().copied()),
        }
        Ok(elements)
    }
}

fn strides_of<T, D: Dimension>(array: &Array<T, D>) -> IxDyn {
    let mut strides = IxDyn::zeros(array.ndim());
    for (step, stride) in strides.slice_mut().iter_mut().zip(array.strides()) {
        *step = stride.unsigned_abs();
    }
    strides
}

/// Takes over the array's memory. Only an array with a negative stride, which torch lacks, is copied.
impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor {
    fn from(mut array: Array<T, D>) -> Self {
        if array.shape().iter().zip(array.strides()).any(|(size, stride)| *size > 1 && *stride < 0) {
            array = array.as_standard_layout().into_owned();
        }
        let (shape, strides) = (IxDyn(array.shape()), strides_of(&array));
        let (elements, offset) = array.into_raw_vec_and_offset();
        let (storage, offset) = (Storage::Owned(Box::new(elements)), offset.unwrap_or(0) * size_of::<T>());
        Self { storage: Arc::new(storage), dtype: T::DTYPE, offset, shape, strides }
    }
}

/// Takes over the vector's memory, as a tensor of one dimension.
impl<T: Element> From<Vec<T>> for Tensor {
    fn from(elements: Vec<T>) -> Self {
        Array::from_vec(elements).into()
    }
}
