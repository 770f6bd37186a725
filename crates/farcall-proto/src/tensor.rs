//! How a message describes its tensors.

use std::fmt;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Violation, limits};

/// A shape, or strides counted in elements.
pub type Dims = SmallVec<[u64; 4]>;

/// An element type, numbered as in DLPack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DataType {
    /// DLPack's type code.
    pub code: u8,
    /// Bits in one lane.
    pub bits: u8,
    /// Lanes in one element.
    pub lanes: u16,
}

impl DataType {
    /// Bytes in one element.
    pub fn size(self) -> u64 {
        (u64::from(self.bits) * u64::from(self.lanes)).div_ceil(8)
    }
}

/// Where memory lives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Device {
    /// The device's type, by torch's name for it: `cpu`, `cuda` and so on.
    pub kind: CompactString,
    /// Which one of that type. Zero for the CPU.
    pub index: u16,
}

impl Device {
    /// The host's memory.
    pub const CPU: Self = Self { kind: CompactString::const_new("cpu"), index: 0 };
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::CPU { f.write_str("cpu") } else { write!(f, "{}:{}", self.kind, self.index) }
    }
}

/// A strided view of one of a message's blocks. Views of the same block overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor {
    /// The element type.
    pub dtype: DataType,
    /// The size of each dimension.
    #[serde(deserialize_with = "crate::bounded::at_most::<{ limits::DIMENSIONS }, _, _, _>")]
    pub shape: Dims,
    /// The step of each dimension, in elements.
    #[serde(deserialize_with = "crate::bounded::at_most::<{ limits::DIMENSIONS }, _, _, _>")]
    pub strides: Dims,
    /// The index of the block.
    pub block: u32,
    /// Where the first element lies in the block, in bytes.
    pub offset: u64,
    /// Whether the tensor arrives as a leaf that needs a gradient.
    pub requires_grad: bool,
}

impl Descriptor {
    /// Checks that every element is aligned and lies within a block of `block_size` bytes, and that
    /// every number fits an `i64`.
    pub fn validate(&self, block_size: u64) -> Result<(), Violation> {
        Violation::check("a dimension count", self.shape.len() as u64, limits::DIMENSIONS)?;
        let size = self.dtype.size();
        let fits = |number: &u64| i64::try_from(*number).is_ok();
        let count = self.shape.iter().try_fold(1, |count: u64, extent| count.checked_mul((*extent).max(1)));
        let well_formed = size.is_power_of_two()
            && self.shape.len() == self.strides.len()
            && self.strides.iter().all(fits)
            && count.as_ref().is_some_and(fits)
            && self.offset.is_multiple_of(size);
        let end = span(&self.shape, &self.strides, size).and_then(|span| span.checked_add(self.offset));
        if well_formed && end.is_some_and(|end| end <= block_size && fits(&end)) {
            Ok(())
        } else {
            Err(Violation::Malformed("tensor descriptor"))
        }
    }
}

/// Bytes from a view's first element to the end of its last, or `None` on overflow.
pub fn span(shape: &[u64], strides: &[u64], item_size: u64) -> Option<u64> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut steps = shape.iter().zip(strides).map(|(extent, stride)| (extent - 1).checked_mul(*stride));
    steps.try_fold(1, |sum: u64, step| sum.checked_add(step?))?.checked_mul(item_size)
}
