//! Sends a top-level function as its module's name beside the request's own. It means what its pickle
//! would, and spares each end a trip through the import machinery.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use pyo3::{ffi, intern};

use crate::errors::raised;
use crate::hooks::hooks;

fn loaded<'py>(module: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    // SAFETY: the interpreter keeps `sys.modules` alive, and it is a dict.
    let modules =
        unsafe { Bound::from_borrowed_ptr(module.py(), ffi::PyImport_GetModuleDict()).cast_into_unchecked::<PyDict>() };
    modules.get_item(module).ok()?
}

/// The name of the module in which `name` is this very function, if there is one.
pub fn home_of<'py>(function: &Bound<'py, PyAny>, name: &str) -> Option<Bound<'py, PyAny>> {
    let py = function.py();
    if !function.get_type().is(&hooks(py).function_type) || name.contains(['.', '<']) {
        return None;
    }
    let module = function.getattr(intern!(py, "__module__")).ok()?.cast_into_exact::<PyString>().ok()?;
    loaded(&module)?.getattr(name).ok()?.is(function).then(|| module.into_any())
}

/// The inverse, on `worker`. Importing waits for a module that another thread is still loading.
pub fn find<'py>(module: &Bound<'py, PyString>, name: &str, worker: &str) -> PyResult<Bound<'py, PyAny>> {
    let py = module.py();
    let is_loading = |module: &Bound<'py, PyAny>| {
        let spec = module.getattr(intern!(py, "__spec__")).ok().filter(|spec| !spec.is_none());
        spec.is_some_and(|spec| {
            spec.getattr(intern!(py, "_initializing")).and_then(|flag| flag.is_truthy()).unwrap_or(false)
        })
    };
    let found = loaded(module).filter(|module| !is_loading(module)).and_then(|module| module.getattr(name).ok());
    let imported = || py.import(module)?.getattr(name);
    found
        .map_or_else(imported, Ok)
        .map_err(|error| raised(py, hooks(py).unpickling_error.call1(py, (error.into_value(py), worker))))
}
