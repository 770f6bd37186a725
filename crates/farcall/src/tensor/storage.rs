//! The memory behind tensors.

use std::any::Any;

use bytemuck::checked;
use farcall_link::Buffer;

use super::Element;

pub(crate) enum Storage {
    /// May hold views of several dtypes, and any bytes.
    Received(Buffer),
    Owned(Box<dyn Elements>),
}

pub(crate) trait Elements: Any + Send + Sync {
    fn bytes(&self) -> &[u8];
}

impl<T: Element> Elements for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl From<Buffer> for Storage {
    fn from(buffer: Buffer) -> Self {
        Self::Received(buffer)
    }
}

impl Storage {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Received(buffer) => buffer,
            Self::Owned(elements) => elements.bytes(),
        }
    }

    /// The elements in a range of bytes, or `None` if some are not values of `T`.
    pub fn elements<T: Element>(&self, bytes: std::ops::Range<usize>) -> Option<&[T]> {
        checked::try_cast_slice(&self.bytes()[bytes]).ok()
    }

    pub fn elements_mut<T: Element>(&mut self, bytes: std::ops::Range<usize>) -> Option<&mut [T]> {
        match self {
            Self::Received(buffer) => checked::try_cast_slice_mut(&mut buffer[bytes]).ok(),
            Self::Owned(_) => Some(&mut self.vector()?[bytes.start / size_of::<T>()..bytes.end / size_of::<T>()]),
        }
    }

    /// The vector that it was made of, if that holds `T`.
    pub fn vector<T: Element>(&mut self) -> Option<&mut Vec<T>> {
        let Self::Owned(elements) = self else { return None };
        (&mut **elements as &mut dyn Any).downcast_mut()
    }
}
