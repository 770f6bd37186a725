//! `farcall._native`: the agent as Python sees it. This crate deals with the GIL, pickles, DLPack and
//! futures. Of the protocol it holds only the formats and queries that concern Python's values.

mod actor;
mod agent;
mod autograd;
mod backend;
mod channel;
mod cuda_streams;
mod devices;
mod errors;
mod exit;
mod fallible;
mod hooks;
mod interpreter;
mod kept;
mod log;
mod plan;
mod profiler;
mod promise;
mod reference;
mod runtime;
mod settings;
mod share;
mod store;
mod stream;
mod values;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
mod _native {
    #[pymodule_export]
    use crate::{
        actor::{PyActor, adopt_actor, check_actor_name},
        agent::PyAgent,
        autograd::{PyContext, PyPass, current_context, set_current_context},
        backend::{PyInlet, carry, join, survey},
        channel::{own_stream, wait_until},
        devices::{check_device_maps, declare_devices, link_to},
        errors::RpcError,
        exit::PyExit,
        hooks::connect,
        interpreter::leak,
        log::flush_log,
        promise::{Promise, wait_all},
        reference::Reference,
        runtime::{Isolated, Lookout, PyCall, PyResponder, threads_call},
        settings::{check_name, check_rank, host_id, is_loopback_only, launcher_hosts_store, parse_host},
        settings::{rank_and_world_size_from_env, rank_from_env, store_address_from_env},
        share::{copy_bytes, fetch_spans},
        store::PyTcpStore,
        stream::PyStreamReader,
        values::{function::find_global, moves::move_when_unread, naming::goes_by_name, reduce, set_pickler},
    };
    use pyo3::prelude::*;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::log::install();
        module.add("OWN_CODES", farcall_proto::envelope::codes::OWN)?;
        module.add("PIECE", farcall_proto::limits::PIECE)?;
        module.add("IS_DEBUG_BUILD", cfg!(debug_assertions))
    }
}
