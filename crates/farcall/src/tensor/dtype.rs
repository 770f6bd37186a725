//! Element types.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
use farcall_proto::tensor::DataType;
use half::{bf16, f16};
use num_complex::Complex;

use super::Tensor;

/// The type of a tensor's elements. Rust has no type for an 8-bit float, so such a tensor has no view. It can be kept,
/// sent on, and read [as bytes](Tensor::to_bytes).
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
    (
        viewed { $($constant:ident $element:ty, $code:literal $name:literal;)* }
        float8 { $($float8:ident, $float8_code:literal $float8_name:literal;)* }
    ) => {
        impl DType {
            $(
                #[doc = concat!("`torch.", $name, "`, whose elements are `", stringify!($element), "`.")]
                pub const $constant: Self = Self(DataType { code: $code, bits: 8 * size_of::<$element>() as u8, lanes: 1 });
            )*
            $(
                #[doc = concat!("`torch.", $float8_name, "`.")]
                pub const $float8: Self = Self(DataType { code: $float8_code, bits: 8, lanes: 1 });
            )*
        }

        /// `None` if they cannot be viewed.
        pub(super) fn have_equal_elements(one: &Tensor, other: &Tensor) -> Option<bool> {
            match one.dtype() {
                $(DType::$constant => Some(one.view::<$element>().ok()? == other.view::<$element>().ok()?),)*
                _ => None,
            }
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
                    $(Self::$float8 => f.write_str($float8_name),)*
                    Self(DataType { code, bits, lanes }) => write!(f, "DLPack type {code} of {lanes} x {bits} bits"),
                }
            }
        }
    };
}

dtypes! {
    viewed {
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
    float8 {
        F8_E4M3FN, 10 "float8_e4m3fn";
        F8_E4M3FNUZ, 11 "float8_e4m3fnuz";
        F8_E5M2, 12 "float8_e5m2";
        F8_E5M2FNUZ, 13 "float8_e5m2fnuz";
        F8_E8M0FNU, 14 "float8_e8m0fnu";
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
