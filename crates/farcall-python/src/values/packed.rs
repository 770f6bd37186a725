//! Values as MessagePack, for calls by name. Extension 1 holds a tensor's index in the message and
//! extension 2 a reference's, each as a little-endian `u32`.

use farcall_proto::envelope::packed::{DEPTH, REFERENCE, TENSOR};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use rmpv::Value;

use super::{Captured, Received, Tables, is_tensor, push};
use crate::hooks::hooks;
use crate::reference::Reference;

pub fn encode(value: &Bound<'_, PyAny>, tables: &mut Tables) -> PyResult<Vec<u8>> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, &lower(value, tables, DEPTH)?)
        .map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(bytes)
}

fn lower(value: &Bound<'_, PyAny>, tables: &mut Tables, depth: usize) -> PyResult<Value> {
    let py = value.py();
    let depth = depth
        .checked_sub(1)
        .ok_or_else(|| PyValueError::new_err(format!("the value is nested more than {DEPTH} deep")))?;
    let extension = |kind, index: usize| Value::Ext(kind, (index as u32).to_le_bytes().into());
    Ok(if value.is_none() {
        Value::Nil
    } else if let Ok(flag) = value.cast::<PyBool>() {
        flag.is_true().into()
    } else if value.is_instance_of::<PyInt>() {
        value.extract::<i64>().map(Value::from).or_else(|_| value.extract::<u64>().map(Value::from))?
    } else if let Ok(number) = value.cast::<PyFloat>() {
        number.value().into()
    } else if let Ok(text) = value.cast::<PyString>() {
        text.to_str()?.into()
    } else if value.is_instance_of::<PyBytes>() || value.is_instance_of::<PyByteArray>() {
        Value::Binary(value.extract::<std::borrow::Cow<'_, [u8]>>()?.into_owned())
    } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        Value::Array(value.try_iter()?.map(|item| lower(&item?, tables, depth)).collect::<PyResult<_>>()?)
    } else if let Ok(mapping) = value.cast::<PyDict>() {
        let pair = |(key, item)| Ok((lower(&key, tables, depth)?, lower(&item, tables, depth)?));
        Value::Map(mapping.copy()?.iter().map(pair).collect::<PyResult<_>>()?)
    } else if is_tensor(value) {
        let unfit = || PyTypeError::new_err("a call by name carries only dense tensors of the usual dtypes");
        extension(TENSOR, push(&mut tables.tensors, Captured::of(value)?.ok_or_else(unfit)?))
    } else if value.is_instance(hooks(py).reference_type.bind(py))? {
        let handle = value.getattr(intern!(py, "_handle"))?;
        extension(REFERENCE, push(&mut tables.refs, handle.cast::<Reference>()?.get().sendable()?))
    } else {
        return Err(PyTypeError::new_err(format!(
            "a call by name cannot carry a {}: only None, bool, int, float, str, bytes, list, tuple, dict, tensors and references",
            value.get_type().name()?
        )));
    })
}

pub fn decode<'py>(py: Python<'py>, mut bytes: &[u8], received: &Received) -> PyResult<Bound<'py, PyAny>> {
    // The reader counts each level of nesting twice.
    let value = rmpv::decode::read_value_with_max_depth(&mut bytes, 2 * DEPTH + 2);
    raise(
        py,
        value.map_err(|error| PyValueError::new_err(format!("the message is not valid MessagePack: {error}")))?,
        received,
        false,
    )
}

fn missing_entry() -> PyErr {
    PyValueError::new_err("the value refers to a tensor or reference that its message does not carry")
}

/// An array that is a key, or part of one, becomes a tuple.
fn raise<'py>(py: Python<'py>, value: Value, received: &Received, is_key: bool) -> PyResult<Bound<'py, PyAny>> {
    let index =
        |bytes: Vec<u8>| bytes.try_into().map(|bytes| u32::from_le_bytes(bytes) as usize).map_err(|_| missing_entry());
    match value {
        Value::Nil => Ok(py.None().into_bound(py)),
        Value::Boolean(flag) => flag.into_bound_py_any(py),
        Value::Integer(number) => {
            number.as_i64().map_or_else(|| number.as_u64().into_bound_py_any(py), |number| number.into_bound_py_any(py))
        }
        Value::F32(number) => number.into_bound_py_any(py),
        Value::F64(number) => number.into_bound_py_any(py),
        Value::String(text) => std::str::from_utf8(text.as_bytes())
            .map_err(|error| PyValueError::new_err(error.to_string()))?
            .into_bound_py_any(py),
        Value::Binary(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Value::Array(items) => {
            let items =
                items.into_iter().map(|item| raise(py, item, received, is_key)).collect::<PyResult<Vec<_>>>()?;
            if is_key { PyTuple::new(py, items).map(Bound::into_any) } else { items.into_bound_py_any(py) }
        }
        Value::Map(pairs) => {
            let mapping = PyDict::new(py);
            for (key, item) in pairs {
                mapping.set_item(raise(py, key, received, true)?, raise(py, item, received, false)?)?;
            }
            Ok(mapping.into_any())
        }
        Value::Ext(TENSOR, bytes) => {
            Ok(received.tensors.get(index(bytes)?).ok_or_else(missing_entry)?.bind(py).clone())
        }
        Value::Ext(REFERENCE, bytes) => {
            let reference = received.refs.get(index(bytes)?).ok_or_else(missing_entry)?;
            hooks(py).wrap_reference.bind(py).call1((Reference::from(reference.clone()),))
        }
        Value::Ext(kind, _) => {
            Err(PyValueError::new_err(format!("the message uses the unknown MessagePack extension {kind}")))
        }
    }
}
