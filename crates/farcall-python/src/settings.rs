//! What Python must know of the settings before there is an agent: the worker's name, rank and host, and the store's address.

use farcall_agent::{Error, Overrides, Variables};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::RpcError;

pub fn bad_value(error: Error) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// `RANK`.
#[pyfunction]
pub fn rank_from_env() -> PyResult<u32> {
    Variables::of_process().rank().map_err(bad_value)
}

/// `RANK` and `WORLD_SIZE`.
#[pyfunction]
pub fn rank_and_world_size_from_env() -> PyResult<(u32, Option<u32>)> {
    Variables::of_process().rank_and_world_size().map_err(bad_value)
}

/// `MASTER_ADDR` and `MASTER_PORT`.
#[pyfunction]
pub fn store_address_from_env() -> PyResult<(String, u16)> {
    Variables::of_process().store_address().map_err(bad_value)
}

/// Whether the launcher hosts the store at `port`.
#[pyfunction]
pub fn launcher_hosts_store(port: u16) -> bool {
    Variables::of_process().launcher_hosts_store(port)
}

/// `text` in the form that a resolver takes, if it can be a host's name or address.
#[pyfunction]
pub fn parse_host(text: &str) -> Option<String> {
    farcall_agent::parse_host(text)
}

/// Raises unless a group of `world_size` workers can have this rank.
#[pyfunction]
pub fn check_rank(rank: i64, world_size: Option<i64>) -> PyResult<()> {
    farcall_agent::check_rank(rank, world_size).map_err(bad_value)
}

/// Whether a worker with these options, and so a store that it hosts, is for this host alone.
#[pyfunction]
pub fn is_loopback_only(store_host: String, listen: Option<String>, advertise: Option<String>) -> PyResult<bool> {
    let overrides = Overrides { store_host: Some(store_host), listen, advertise, ..Overrides::default() };
    Ok(overrides.network(&Variables::of_process()).map_err(bad_value)?.is_loopback_only())
}

/// Raises unless `name` can be a worker's name.
#[pyfunction]
pub fn check_name(name: &str) -> PyResult<()> {
    farcall_proto::card::check_name(name).map_err(RpcError::new_err)
}

/// Equal for workers that farcall takes to be on one host.
#[pyfunction]
pub fn host_id() -> String {
    farcall_link::host::id()
}
