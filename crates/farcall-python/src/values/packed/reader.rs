//! From MessagePack to Python values. No length is believed before it is checked against the body's.

use farcall_proto::envelope::packed::{DEPTH, REFERENCE, TENSOR};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rmp::Marker;

use crate::fallible::{self, float, signed, unsigned};
use crate::hooks::hooks;
use crate::reference::Reference;
use crate::values::Received;

pub(in crate::values) fn decode<'py>(
    py: Python<'py>,
    bytes: &[u8],
    received: &Received,
) -> PyResult<Bound<'py, PyAny>> {
    Reader { py, bytes, items_left: bytes.len(), received }.read(DEPTH, false)
}

struct Reader<'a, 'py> {
    py: Python<'py>,
    bytes: &'a [u8],
    /// How many more items all arrays together can have, at a byte or more each.
    items_left: usize,
    received: &'a Received,
}

type Read<'py> = PyResult<Bound<'py, PyAny>>;

impl<'a, 'py> Reader<'a, 'py> {
    /// An array that is a key, or part of one, becomes a tuple.
    fn read(&mut self, depth: usize, is_key: bool) -> Read<'py> {
        let py = self.py;
        let [marker] = self.fixed()?;
        let marker = Marker::from_u8(marker);
        let length = self.length(marker)?;
        match marker {
            Marker::Null => Ok(py.None().into_bound(py)),
            Marker::False => false.into_bound_py_any(py),
            Marker::True => true.into_bound_py_any(py),
            Marker::FixPos(number) => signed(py, number.into()),
            Marker::FixNeg(number) => signed(py, number.into()),
            Marker::U8 => signed(py, u8::from_be_bytes(self.fixed()?).into()),
            Marker::U16 => signed(py, u16::from_be_bytes(self.fixed()?).into()),
            Marker::U32 => signed(py, u32::from_be_bytes(self.fixed()?).into()),
            Marker::U64 => unsigned(py, u64::from_be_bytes(self.fixed()?)),
            Marker::I8 => signed(py, i8::from_be_bytes(self.fixed()?).into()),
            Marker::I16 => signed(py, i16::from_be_bytes(self.fixed()?).into()),
            Marker::I32 => signed(py, i32::from_be_bytes(self.fixed()?).into()),
            Marker::I64 => signed(py, i64::from_be_bytes(self.fixed()?)),
            Marker::F32 => float(py, f32::from_be_bytes(self.fixed()?).into()),
            Marker::F64 => float(py, f64::from_be_bytes(self.fixed()?)),
            Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => self.text(length),
            Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => Ok(fallible::bytes(py, self.take(length)?)?.into_any()),
            Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => self.array(length, deeper(depth)?, is_key),
            Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => self.map(length, deeper(depth)?),
            Marker::FixExt1 | Marker::FixExt2 | Marker::FixExt4 | Marker::FixExt8 | Marker::FixExt16 => {
                self.extension(length)
            }
            Marker::Ext8 | Marker::Ext16 | Marker::Ext32 => self.extension(length),
            Marker::Reserved => Err(invalid("it has a reserved marker")),
        }
    }

    /// The length that is in a marker or follows it, and 0 for one that has none.
    fn length(&mut self, marker: Marker) -> PyResult<usize> {
        Ok(match marker {
            Marker::FixStr(length) | Marker::FixArray(length) | Marker::FixMap(length) => length.into(),
            Marker::FixExt1 => 1,
            Marker::FixExt2 => 2,
            Marker::FixExt4 => 4,
            Marker::FixExt8 => 8,
            Marker::FixExt16 => 16,
            Marker::Str8 | Marker::Bin8 | Marker::Ext8 => u8::from_be_bytes(self.fixed()?).into(),
            Marker::Str16 | Marker::Bin16 | Marker::Ext16 | Marker::Array16 | Marker::Map16 => {
                u16::from_be_bytes(self.fixed()?).into()
            }
            Marker::Str32 | Marker::Bin32 | Marker::Ext32 | Marker::Array32 | Marker::Map32 => {
                u32::from_be_bytes(self.fixed()?) as usize
            }
            _ => 0,
        })
    }

    fn take(&mut self, size: usize) -> PyResult<&'a [u8]> {
        self.bytes.split_off(..size).ok_or_else(cut_short)
    }

    fn fixed<const N: usize>(&mut self) -> PyResult<[u8; N]> {
        let (first, rest) = self.bytes.split_first_chunk().ok_or_else(cut_short)?;
        self.bytes = rest;
        Ok(*first)
    }

    fn text(&mut self, size: usize) -> Read<'py> {
        let bytes = self.take(size)?;
        // Python's own complaint would hold a copy of the bytes.
        std::str::from_utf8(bytes).map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(PyString::from_bytes(self.py, bytes)?.into_any())
    }

    fn array(&mut self, count: usize, depth: usize, is_key: bool) -> Read<'py> {
        self.items_left = self.items_left.checked_sub(count).ok_or_else(cut_short)?;
        if is_key {
            Ok(fallible::tuple(self.py, count, |_| self.read(depth, true))?.into_any())
        } else {
            Ok(fallible::list(self.py, count, |_| self.read(depth, false))?.into_any())
        }
    }

    fn map(&mut self, count: usize, depth: usize) -> Read<'py> {
        let mapping = fallible::dict(self.py)?;
        for _ in 0..count {
            mapping.set_item(self.read(depth, true)?, self.read(depth, false)?)?;
        }
        Ok(mapping.into_any())
    }

    fn extension(&mut self, size: usize) -> Read<'py> {
        let py = self.py;
        let kind = i8::from_be_bytes(self.fixed()?);
        let index = self.take(size)?.try_into().ok().map(|bytes| u32::from_le_bytes(bytes) as usize);
        match kind {
            TENSOR => Ok(entry(&self.received.tensors, index)?.bind(py).clone()),
            REFERENCE => {
                let reference = Reference::from(entry(&self.received.refs, index)?.clone());
                hooks(py).wrap_reference.bind(py).call1((reference,))
            }
            _ => Err(PyValueError::new_err(format!("the message uses the unknown MessagePack extension {kind}"))),
        }
    }
}

fn entry<T>(table: &[T], index: Option<usize>) -> PyResult<&T> {
    let missing = || PyValueError::new_err("the value refers to a tensor or reference that its message does not carry");
    index.and_then(|index| table.get(index)).ok_or_else(missing)
}

fn deeper(depth: usize) -> PyResult<usize> {
    depth.checked_sub(1).ok_or_else(|| invalid("it is nested too deep"))
}

fn cut_short() -> PyErr {
    invalid("it ends within a value")
}

fn invalid(why: &str) -> PyErr {
    PyValueError::new_err(format!("the message is not valid MessagePack: {why}"))
}
