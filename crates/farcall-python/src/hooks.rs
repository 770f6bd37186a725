//! The functions and types that `farcall/_hooks.py` gives the bindings.

use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFrozenSet, PyList, PySet, PyString, PyTuple, PyType};

/// One of torch's global flags: the dict that holds it, and its name.
#[derive(FromPyObject)]
pub struct Flag(Py<PyDict>, Py<PyString>);

impl Flag {
    #[inline]
    pub fn is_set(&self, py: Python<'_>) -> bool {
        let flag = self.0.bind(py).get_item(&self.1);
        flag.ok().flatten().is_some_and(|flag| flag.is_truthy().unwrap_or(false))
    }
}

#[derive(FromPyObject)]
pub struct Hooks {
    pub tensor_type: Py<PyType>,
    pub plain_dtypes: Py<PyFrozenSet>,
    pub float8_codes: Py<PyDict>,
    pub float8_dtypes: Py<PyDict>,
    pub simplify: Py<PyAny>,
    pub strided: Py<PyAny>,
    pub to_dlpack: Py<PyAny>,
    pub from_dlpack: Py<PyAny>,
    pub reduce_tensor: Py<PyAny>,
    pub reduce_shared: Py<PyAny>,
    pub locate_tensor: Py<PyAny>,
    pub device_block: Py<PyAny>,
    pub view_block: Py<PyAny>,
    pub is_inference_mode: Py<PyAny>,
    pub inference_mode: Py<PyAny>,

    pub has_cuda_started: Flag,
    pub device_guard: Py<PyAny>,
    pub allocate_block: Py<PyAny>,
    pub copy_block: Py<PyAny>,
    pub complete_block: Py<PyAny>,
    pub download_block: Py<PyAny>,
    pub arrived: Py<PyAny>,
    pub made: Py<PyAny>,
    pub has_strayed: Py<PyAny>,
    pub carry_streams: Py<PyAny>,
    pub running_loop: Py<PyAny>,

    pub new_pickler: Py<PyAny>,
    pub unpickler: Py<PyAny>,
    pub import_module: Py<PyAny>,
    pub importing: Py<PyList>,
    pub reduce_exception: Py<PyAny>,
    pub reducers: Py<PyDict>,
    pub dispatch_table: Py<PyDict>,
    pub pickling_methods: Py<PyTuple>,
    pub simple_object_size: Py<PyAny>,
    pub table: Py<PyAny>,
    pub first_memo: Py<PyDict>,
    pub function_type: Py<PyType>,
    pub cached_function_type: Py<PyType>,
    pub by_value_modules: Py<PySet>,
    pub first_definitions: Py<PyDict>,
    pub reference_type: Py<PyType>,
    pub wrap_reference: Py<PyAny>,

    pub exposed: Py<PyDict>,
    pub coroutine_type: Py<PyType>,
    pub method_type: Py<PyType>,
    pub is_async: Py<PyAny>,
    pub frame_readers: Py<PyTuple>,
    pub call_in_frame: Py<PyAny>,
    pub set_up_thread_pools: Py<PyAny>,
    pub new_variables: Py<PyAny>,
    pub answer_later: Py<PyAny>,
    pub cancel_handler: Py<PyAny>,
    pub wake_event_loop: Py<PyAny>,
    pub iterator_of: Py<PyAny>,
    pub next: Py<PyAny>,
    pub close_iterator: Py<PyAny>,
    pub stream_later: Py<PyAny>,
    pub construct: Py<PyAny>,
    pub current_turn: Py<PyAny>,
    pub is_grad_enabled: Py<PyAny>,
    pub set_grad_enabled: Py<PyAny>,
    pub thread_state_probes: Py<PyTuple>,
    pub clean_thread: Py<PyAny>,
    pub set_state_aside: Py<PyAny>,
    pub is_in_autocast_block: Py<PyAny>,
    pub carry_modes: Py<PyAny>,

    pub do_nothing: Py<PyAny>,
    pub stacks: Py<PyAny>,
    pub is_profiling: Flag,
    pub profiler_range: Py<PyAny>,

    pub describe_error: Py<PyAny>,
    pub remote_error: Py<PyAny>,
    pub unpickling_error: Py<PyAny>,
    pub lost_error: Py<PyAny>,
    pub failed_error: Py<PyAny>,
    pub timeout_error: Py<PyAny>,
    pub cancelled_error: Py<PyAny>,
    pub memory_error_type: Py<PyType>,
    pub memory_error: Py<PyAny>,
    pub is_shortage: Py<PyAny>,

    pub prepare_autograd: Py<PyAny>,
    pub context_state: Py<PyAny>,
    pub recorder: Py<PyAny>,
    pub attach: Py<PyAny>,
    pub graph: Py<PyAny>,
    pub before_request: Py<PyAny>,
    pub adopt_autocast: Py<PyAny>,
    pub is_computed: Py<PyAny>,
    pub find_aliases: Py<PyAny>,
    pub note_shared_memory: Py<PyAny>,
    pub join_aliases: Py<PyAny>,
    pub unrecorded: Py<PyAny>,
    pub is_without_tangents: Flag,
    pub refuse_tangents: Py<PyAny>,
    pub refuse_transformed: Py<PyAny>,
}

static HOOKS: PyOnceLock<Hooks> = PyOnceLock::new();

/// Takes the hooks, once.
#[pyfunction]
pub fn connect(py: Python<'_>, hooks: Hooks) {
    // PyO3 makes this type when it first fetches an exception, which may be one that says that no memory is left.
    py.get_type::<PanicException>();
    let _ = HOOKS.set(py, hooks);
}

pub fn hooks(py: Python<'_>) -> &'static Hooks {
    HOOKS.get(py).expect("the hooks are connected before an agent starts")
}
