//! Reaches a group through Python's stores and carriers: to start an agent in it, or to survey it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use farcall_agent::survey::Answer;
use farcall_agent::{Agent, Carrier, Config, Inlet, Overrides, Settings, Store};
use farcall_link::RegistryError;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::agent::{PyAgent, Seconds};
use crate::channel::{cuda_ipc, from_adapter};
use crate::devices::{DeviceMaps, parse_device_maps, parse_devices};
use crate::errors::{OrRaise, RpcError};
use crate::interpreter::{attach, interrupt_with};
use crate::runtime::{PyRuntime, report};
use crate::settings::bad_value;
use crate::values::naming;

/// The fields of `farcall.rpc._agent.Config`.
#[derive(FromPyObject)]
pub struct Options {
    name: String,
    /// `None` for a client, whose name is chosen for it.
    rank: Option<u32>,
    world_size: Option<u32>,
    threads: usize,
    timeout: Seconds,
    drops_abandoned_calls: bool,
    store_host: Option<String>,
    listen: Option<String>,
    advertise: Option<String>,
    peer_timeout: Option<f64>,
    transports: Option<Vec<String>>,
    channels: Option<Vec<String>>,
    extra_channels: Vec<Py<PyAny>>,
    devices: Vec<String>,
    device_maps: DeviceMaps,
    definitions: Vec<String>,
}

impl Options {
    fn into_config(self, py: Python<'_>) -> PyResult<Config> {
        let mut settings = Settings::from_env().or_raise(py)?;
        let overrides = Overrides {
            store_host: self.store_host,
            listen: self.listen,
            advertise: self.advertise,
            peer_timeout: self.peer_timeout,
            ..Overrides::default()
        };
        settings.apply(&overrides).map_err(bad_value)?;
        let mut config = match self.rank {
            Some(rank) => Config::new(self.name, rank, self.world_size, settings),
            None => Config::of_client(settings),
        };
        (config.threads, config.timeout) = (self.threads, self.timeout.or_none());
        config.drops_abandoned_calls = self.drops_abandoned_calls;
        let bad =
            |option: &'static str| move |error: RegistryError| PyValueError::new_err(format!("{option}: {error}"));
        for channel in self.extra_channels {
            config.channels.register(from_adapter(channel.bind(py))?).map_err(bad("channels"))?;
        }
        let _a_users_channel_has_its_name = config.channels.register(cuda_ipc(config.settings.cuda_ipc_limit));
        if let Some(names) = &self.transports {
            config.transports.select(names).map_err(bad("_transports"))?;
        }
        if let Some(names) = &self.channels {
            config.channels.select(names).map_err(bad("_channels"))?;
        }
        config.devices = parse_devices(&self.devices)?;
        config.device_maps = parse_device_maps(self.device_maps)?;
        (config.definitions, config.is_python) = (self.definitions, true);
        naming::forget_answers();
        Ok(config)
    }
}

/// A Python object whose methods the agent's threads call.
struct Foreign(Py<PyAny>);

impl Foreign {
    /// `OSError` is a failure that may pass. Ctrl-C, or a fault that will not, must end the wait that this is part of.
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        attach(|py| {
            call(self.0.bind(py)).map_err(|error| {
                // `str` runs signal handlers, and `to_string` would swallow what they raise.
                let text = if error.is_instance_of::<PyOSError>(py) { error.value(py).str() } else { Err(error) };
                match text {
                    Ok(text) => io::Error::other(text.to_string_lossy().into_owned()),
                    Err(fatal) => io::Error::other(interrupt_with(fatal)),
                }
            })
        })
    }
}

impl Store for Foreign {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.call(|store| store.call_method1("get", (key,))?.extract())
    }

    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(|store| store.call_method1("set", (key, value)).map(drop))
    }

    fn compare_set(&self, key: &str, expected: Option<&[u8]>, value: &[u8]) -> io::Result<bool> {
        self.call(|store| store.call_method1("compare_set", (key, expected, value))?.extract())
    }

    fn close(&self) {
        attach(|py| report(py, self.0.call_method0(py, "close")));
    }
}

impl Carrier for Foreign {
    fn send(&self, to: u32, bytes: &[u8]) -> io::Result<()> {
        crate::interpreter::enter(|py| self.0.call1(py, (to, PyBytes::new(py, bytes))).map(drop)).map_err(|error| {
            tracing::warn!("the backend cannot send to rank {to}: {error}");
            io::Error::other(error.to_string())
        })
    }
}

/// Starts an agent, and waits until it has joined its group through `store`.
#[pyfunction]
pub fn join(py: Python<'_>, options: Options, store: Py<PyAny>) -> PyResult<PyAgent> {
    let config = options.into_config(py)?;
    py.detach(|| Agent::join(config, Arc::new(PyRuntime), Arc::new(Foreign(store)))).map(PyAgent).or_raise(py)
}

/// Starts an agent whose bytes go to `send(rank, data)`.
#[pyfunction]
pub fn carry(py: Python<'_>, options: Options, names: Vec<String>, send: Py<PyAny>) -> PyResult<(PyAgent, PyInlet)> {
    let config = options.into_config(py)?;
    let (agent, inlet) =
        py.detach(|| Agent::carried(config, Arc::new(PyRuntime), &names, Arc::new(Foreign(send)))).or_raise(py)?;
    Ok((PyAgent(agent), PyInlet(inlet)))
}

/// Where a backend hands in the bytes that have come.
#[pyclass(frozen, name = "Inlet", module = "farcall._native")]
pub struct PyInlet(Inlet);

#[pymethods]
impl PyInlet {
    fn deliver(&self, py: Python<'_>, rank: u32, data: &[u8]) -> PyResult<()> {
        Ok(py.detach(|| self.0.deliver(rank, data))?)
    }

    fn lose(&self, rank: u32) {
        self.0.lose(rank);
    }
}

/// Asks each worker that `store` lists what it is doing, and gives the answers as JSON.
#[pyfunction]
pub fn survey(
    py: Python<'_>,
    store: Py<PyAny>,
    store_host: Option<String>,
    timeout: Seconds,
    with_stacks: bool,
) -> PyResult<String> {
    let mut settings = Settings::from_env().map_err(|error| RpcError::new_err(error.to_string()))?;
    settings.network.store_host = store_host;
    let limit = timeout.or_none().unwrap_or(Duration::from_secs(1 << 30));
    let answers = py
        .detach(|| farcall_agent::survey::survey(Arc::new(Foreign(store)), &settings, limit, with_stacks))
        .or_raise(py)?;
    let describe = |Answer { card, status, stacks }| {
        let (status, error) = (status.as_ref().ok(), status.as_ref().err());
        serde_json::json!({"name": card.name, "rank": card.id.rank, "host": card.hostname, "status": status, "error": error, "stacks": stacks})
    };
    Ok(serde_json::Value::from_iter(answers.into_iter().map(describe)).to_string())
}
