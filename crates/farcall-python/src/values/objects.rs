//! Objects that are nothing but a class and attributes, as those of a dataclass are. A plain value may hold them.
//!
//! They are the ones for which pickle would run no code of the program's on the sender.

use std::ffi::c_int;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyType};
use pyo3::{ffi, intern};

use super::function::{defines, find_global};
use super::naming::{Recipient, goes_by_name_to, is_main};
use crate::fallible;
use crate::hooks::hooks;
use crate::interpreter::has_attribute;

fn has_slot_of_object(class: &Bound<'_, PyType>, slot: c_int) -> bool {
    // SAFETY: both are types, and the slot is one of CPython's.
    unsafe {
        ffi::PyType_GetSlot(class.as_type_ptr(), slot) == ffi::PyType_GetSlot(&raw mut ffi::PyBaseObject_Type, slot)
    }
}

/// A class whose objects are simple.
pub struct SimpleClass<'py> {
    class: Bound<'py, PyType>,
    pub module: Bound<'py, PyString>,
    /// Its qualified name.
    pub path: Bound<'py, PyString>,
}

impl<'py> SimpleClass<'py> {
    pub fn new(class: Bound<'py, PyType>) -> Option<Self> {
        let (py, hooks) = (class.py(), hooks(class.py()));
        let is_ordinary = class.is_exact_instance_of::<PyType>()
            && has_slot_of_object(&class, ffi::Py_tp_new)
            && has_slot_of_object(&class, ffi::Py_tp_getattro)
            && class.getattr(intern!(py, "__basicsize__")).ok()?.eq(&hooks.simple_object_size).ok()?;
        let has_entry = |reducers: &Py<PyDict>| reducers.bind(py).contains(&class).ok();
        if !is_ordinary || has_entry(&hooks.reducers)? || has_entry(&hooks.dispatch_table)? {
            return None;
        }
        // The last is `object`.
        for base in class.mro().iter().rev().skip(1) {
            if shapes_its_pickle(&base.getattr(intern!(py, "__dict__")).ok()?).ok()? {
                return None;
            }
        }
        let name = |attribute| class.getattr(attribute).ok()?.cast_into_exact().ok();
        let (module, path) = (name(intern!(py, "__module__"))?, name(intern!(py, "__qualname__"))?);
        Some(Self { class, module, path })
    }

    /// Whether `to` will find this very class by its name. The answer may take a round trip.
    pub fn is_found_by(&self, to: Recipient<'_>) -> PyResult<bool> {
        let Self { class, module, path } = self;
        let path = path.to_str()?;
        // The rules for `__main__` look up a name at its top level themselves.
        let is_named = (is_main(module.to_str()?) && !path.contains('.')) || defines(module, path, class);
        Ok(is_named && goes_by_name_to(class, module, to)?)
    }
}

/// Whether a class's own attributes have a say in how its objects are pickled.
fn shapes_its_pickle(attributes: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = attributes.py();
    for name in hooks(py).pickling_methods.bind(py).iter_borrowed() {
        if attributes.contains(name)? {
            return Ok(true);
        }
    }
    let slots = intern!(py, "__slots__");
    if !attributes.contains(slots)? {
        return Ok(false);
    }
    Ok(!attributes.get_item(slots)?.cast_exact::<PyTuple>().is_ok_and(|slots| slots.is_empty()))
}

/// The attributes of an object of a simple class, unless they stand in for its methods, or something shares their dict.
pub fn attributes_of<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyDict>> {
    let py = object.py();
    // SAFETY: the object is alive. This gives a new reference, or null with an exception set.
    let attributes = unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()))
    };
    let attributes = attributes.ok()?.cast_into_exact::<PyDict>().ok()?;
    // SAFETY: the dict is alive. One reference is the object's, and one is this function's.
    let is_shared = unsafe { ffi::Py_REFCNT(attributes.as_ptr()) } > 2;
    let has = |name| attributes.contains(name).ok();
    let is_odd = is_shared || has(intern!(py, "__reduce_ex__"))? || has(intern!(py, "__getstate__"))?;
    (!is_odd).then_some(attributes)
}

/// The class of this name on the receiver.
pub fn find_class<'py>(py: Python<'py>, module: &str, path: &str) -> PyResult<Bound<'py, PyAny>> {
    find_global(&PyString::from_bytes(py, module.as_bytes())?, path)
}

/// An object with no attributes yet.
pub fn make<'py>(class: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    class.call_method1(intern!(class.py(), "__new__"), (class,))
}

/// Gives an object `count` attributes, each a name and a value from `next`. Its class may convert them.
pub fn fill<'py>(
    object: &Bound<'py, PyAny>,
    count: usize,
    mut next: impl FnMut() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<()> {
    if count == 0 {
        return Ok(());
    }
    let (py, set_state) = (object.py(), intern!(object.py(), "__setstate__"));
    let converts = has_attribute(object, set_state);
    let attributes = if converts { fallible::dict(py)?.into_any() } else { object.getattr(intern!(py, "__dict__"))? };
    for _ in 0..count {
        attributes.set_item(interned(next()?), next()?)?;
    }
    if converts {
        object.call_method1(set_state, (attributes,))?;
    }
    Ok(())
}

/// Attributes are found several times faster under interned names, which objects also share.
fn interned(name: Bound<'_, PyAny>) -> Bound<'_, PyAny> {
    if !name.is_exact_instance_of::<PyString>() {
        return name;
    }
    let (py, mut name) = (name.py(), name.into_ptr());
    // SAFETY: this takes a reference to an exact string, and leaves one in its place.
    unsafe {
        ffi::PyUnicode_InternInPlace(&mut name);
        Bound::from_owned_ptr(py, name)
    }
}

/// Runs `work`, which reads objects, with no collection of garbage meanwhile. Python 3.11 may start one whenever it
/// allocates, and a finalizer would let other threads change what is being read.
pub fn without_collecting<T>(_attached: Python<'_>, work: impl FnOnce() -> T) -> T {
    const PYTHON_3_12: std::ffi::c_ulong = 0x030c_0000;
    // SAFETY: the version is a constant, and the GIL is held from this call to the next.
    let was_enabled = unsafe { ffi::Py_Version < PYTHON_3_12 && ffi::PyGC_Disable() == 1 };
    let done = work();
    if was_enabled {
        // SAFETY: as above.
        unsafe { ffi::PyGC_Enable() };
    }
    done
}
