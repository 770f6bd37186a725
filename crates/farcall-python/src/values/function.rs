//! Finds functions and classes by name, without a trip through the import machinery once their module has loaded.
//!
//! A call's top-level function is sent as its module's name beside the request's own, which means what its pickle would.

use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyDict, PyString};
use pyo3::{ffi, intern};

use super::naming::{Recipient, is_main, is_registered_by_value};
use crate::errors::explain_unpickling;
use crate::hooks::hooks;
use crate::interpreter::has_attribute;

pub fn loaded<'py>(module: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    // SAFETY: the interpreter keeps `sys.modules` alive, and it is a dict.
    let modules =
        unsafe { Bound::from_borrowed_ptr(module.py(), ffi::PyImport_GetModuleDict()).cast_into_unchecked::<PyDict>() };
    modules.get_item(module).ok()?
}

/// `getattr`. For a name that is not interned, that takes several times as long as a look in a module's own dict.
pub fn member<'py>(outer: &Bound<'py, PyAny>, name: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyAny>> {
    let own = outer.cast_exact::<PyModule>().ok().and_then(|module| module.dict().get_item(name).ok()?);
    own.map_or_else(|| outer.getattr(name), Ok)
}

fn follow<'py>(module: Bound<'py, PyAny>, path: &str) -> PyResult<Bound<'py, PyAny>> {
    path.split('.').try_fold(module, |outer, name| member(&outer, &PyString::new(outer.py(), name)))
}

/// Whether `module` has loaded, and has this very `definition` at `path`.
pub fn defines(module: &Bound<'_, PyString>, path: &str, definition: &Bound<'_, PyAny>) -> bool {
    loaded(module).and_then(|module| follow(module, path).ok()).is_some_and(|found| found.is(definition))
}

/// The name of the module in which `to` will find this very function as `name`, if there is one.
pub fn home_of<'py>(
    function: &Bound<'py, PyAny>,
    name: &str,
    to: Recipient<'_>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = function.py();
    if !function.get_type().is(&hooks(py).function_type) || name.contains(['.', '<']) {
        return Ok(None);
    }
    let Ok(module) = function.getattr(intern!(py, "__module__"))?.cast_into_exact::<PyString>() else {
        return Ok(None);
    };
    if !defines(&module, name, function) || is_registered_by_value(py, module.to_str()?)? {
        return Ok(None);
    }
    let is_shared = !is_main(module.to_str()?) || to.shares(&PyString::new(py, name), function)?;
    Ok(is_shared.then(|| module.into_any()))
}

/// The inverse, on `worker`.
pub fn find<'py>(module: &Bound<'py, PyString>, name: &str, worker: &str) -> PyResult<Bound<'py, PyAny>> {
    find_global(module, name).map_err(|error| explain_unpickling(module.py(), error, worker))
}

/// The `find_class` of farcall's unpickler. It waits for a module that another thread is still loading.
#[pyfunction]
pub fn find_global<'py>(module: &Bound<'py, PyString>, path: &str) -> PyResult<Bound<'py, PyAny>> {
    let py = module.py();
    let ready = match is_main(module.to_str()?) {
        true => loaded(intern!(py, "__main__")),
        false if is_being_imported(module)? => None,
        false => loaded(module).filter(|module| !is_loading(module)),
    };
    let module = ready.map_or_else(|| hooks(py).import_module.bind(py).call1((module,)), Ok)?;
    follow(module, path)
}

/// Whether another message is importing from the package of `module`, which may have loaded before its package has.
fn is_being_imported(module: &Bound<'_, PyString>) -> PyResult<bool> {
    let importing = hooks(module.py()).importing.bind(module.py());
    if importing.is_empty() {
        return Ok(false);
    }
    let package = module.to_str()?.split('.').next();
    // A search skips an entry if another thread removes an earlier one meanwhile.
    with_critical_section(importing, || importing.contains(package))
}

fn is_loading(module: &Bound<'_, PyAny>) -> bool {
    let py = module.py();
    let Ok(spec) = module.getattr(intern!(py, "__spec__")) else { return false };
    let flag = intern!(py, "_initializing");
    has_attribute(&spec, flag) && spec.getattr(flag).and_then(|flag| flag.is_truthy()).unwrap_or(false)
}
