//! Element types.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
use farcall_proto::tensor::DataType;
use half::{bf16, f16};
use num_complex::Complex;

/// The type of a tensor's elements. A tensor of a type that has no constant here, such as one of
/// torch's 8-bit floats, can be kept and sent on, but not viewed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DType(pub(super) DataType);

/// A Rust type that a tensor can hold.
pub trait Element: Sealed {
    /// The dtype of a tensor of these.
    const DTYPE: DType;
}

pub trait Sealed: NoUninit + CheckedBitPattern + Send + Sync {}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.0.size() as usize
    }
}

/// Each line has DLPack's type code, and torch's name.
macro_rules! dtypes {
    ($($constant:ident $element:ty, $code:literal $name:literal;)*) => {
        impl DType {
            $(
                #[doc = concat!("`torch.", $name, "`, whose elements are `", stringify!($element), "`.")]
                pub const $constant: Self = Self(DataType { code: $code, bits: 8 * size_of::<$element>() as u8, lanes: 1 });
            )*
        }

        $(
            impl Sealed for $element {}

            impl Element for $element {
                const DTYPE: DType = DType::$constant;
            }
        )*

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$constant => f.write_str($name),)*
                    Self(DataType { code, bits, lanes }) => write!(f, "DLPack type {code} of {lanes} x {bits} bits"),
                }
            }
        }
    };
}

dtypes! {
    BOOL bool, 6 "bool";
    U8 u8, 1 "uint8";
    U16 u16, 1 "uint16";
    U32 u32, 1 "uint32";
    U64 u64, 1 "uint64";
    I8 i8, 0 "int8";
    I16 i16, 0 "int16";
    I32 i32, 0 "int32";
    I64 i64, 0 "int64";
    F16 f16, 2 "float16";
    BF16 bf16, 4 "bfloat16";
    F32 f32, 2 "float32";
    F64 f64, 2 "float64";
    COMPLEX64 Complex<f32>, 5 "complex64";
    COMPLEX128 Complex<f64>, 5 "complex128";
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
