//! Shows calls in `torch.profiler`. While no profiler runs, that costs one look at torch's own flag.

use farcall_agent::Agent;
use farcall_proto::WorkerId;
use pyo3::intern;
use pyo3::prelude::*;

use crate::hooks::hooks;
use crate::runtime::report;

/// A range in the profile, which ends when this is dropped.
pub struct Range<'py>(Bound<'py, PyAny>);

impl<'py> Range<'py> {
    /// Starts a range if a profiler runs.
    #[inline]
    pub fn open(py: Python<'py>, name: impl FnOnce() -> String) -> Option<Self> {
        if !hooks(py).is_profiling.is_set(py) {
            return None;
        }
        Self::enter(py, &name()).map_err(|error| error.write_unraisable(py, None)).ok()
    }

    #[cold]
    fn enter(py: Python<'py>, name: &str) -> PyResult<Self> {
        // Not every torch escapes names when it exports a profile as JSON.
        let name = name.replace(|c: char| c.is_control() || c == '"' || c == '\\', "_");
        let range = hooks(py).profiler_range.bind(py).call1((name,))?;
        range.call_method0(intern!(py, "__enter__"))?;
        Ok(Self(range))
    }
}

impl Drop for Range<'_> {
    fn drop(&mut self) {
        let py = self.0.py();
        report(py, self.0.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None())));
    }
}

/// A call's name in a profile, in the form that torch's RPC uses.
pub fn title(agent: &Agent, kind: &str, function: &str, caller: WorkerId, callee: WorkerId) -> String {
    let name = |id| agent.card_of(id).map_or_else(|| format!("rank-{}", id.rank), |card| card.name.clone());
    format!("rpc_{kind}#{function}({} -> {})", name(caller), name(callee))
}
