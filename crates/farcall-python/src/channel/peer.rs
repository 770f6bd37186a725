//! A `PeerChannel` that is written in Python.

use std::io;
use std::sync::Arc;

use farcall_link::channel::{Arrival, Block, Outcome, Pair, Parcel, PeerChannel, Receiver, Sender};
use farcall_link::{Plugin, Pool};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::{PyChannel, as_tensor, failure};
use crate::fallible;
use crate::interpreter::attach;
use crate::runtime::report;

/// Read from the adapter that Python wraps around a user's channel. Each gives `None` to decline.
#[derive(FromPyObject)]
pub struct PeerMethods {
    /// `open_sender(pair)` gives a sender and its greeting.
    open_sender: Py<PyAny>,
    /// `open_receiver(pair, greeting)` gives a receiver.
    open_receiver: Py<PyAny>,
}

fn fields_of(pair: &Pair) -> (&str, bool, String, String) {
    (&pair.peer, pair.same_host, pair.source.to_string(), pair.target.to_string())
}

fn declined() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "it declined")
}

fn copy_of(bytes: &Bound<'_, PyBytes>) -> PyResult<Vec<u8>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.as_bytes().len()).map_err(|_| fallible::Refused)?;
    copy.extend_from_slice(bytes.as_bytes());
    Ok(copy)
}

impl PeerChannel for PyChannel<PeerMethods> {
    fn serves(&self, source: &str, target: &str) -> bool {
        self.description.serves(source, target)
    }

    fn open_sender(&self, pair: Pair) -> io::Result<(Box<dyn Sender>, Parcel)> {
        let open = |py: Python<'_>| self.methods.open_sender.call1(py, (fields_of(&pair),))?.extract(py);
        let opened: Option<(Py<PyAny>, Vec<u8>)> = attach(open).map_err(failure(self.name()))?;
        let (object, greeting) = opened.ok_or_else(declined)?;
        let end = Arc::new(PyEnd { channel: self.name().to_owned(), object });
        Ok((Box::new(PySender { end, pair }), Parcel::new(greeting)))
    }

    fn open_receiver(&self, pair: Pair, greeting: &[u8]) -> io::Result<Box<dyn Receiver>> {
        let open =
            |py: Python<'_>| Ok(self.methods.open_receiver.call1(py, (fields_of(&pair), greeting))?.extract(py)?);
        let object: Option<Py<PyAny>> = attach(open).map_err(failure(self.name()))?;
        Ok(Box::new(PyEnd { channel: self.name().to_owned(), object: object.ok_or_else(declined)? }))
    }
}

/// A sender or a receiver, which is closed when this is dropped.
struct PyEnd {
    channel: String,
    object: Py<PyAny>,
}

impl Drop for PyEnd {
    fn drop(&mut self) {
        attach(|py| report(py, self.object.call_method0(py, intern!(py, "close"))));
    }
}

struct PySender {
    end: Arc<PyEnd>,
    pair: Pair,
}

impl PySender {
    /// Python cannot be called where parcels are settled. The sender stays open until `settle` has run.
    fn parcel(&self, bytes: Vec<u8>, settle: Py<PyAny>) -> Parcel {
        let (end, pair) = (self.end.clone(), self.pair.clone());
        Parcel::with_settlement(bytes, move |outcome| {
            let outcome = match outcome {
                Outcome::Consumed => "consumed",
                Outcome::Discarded => "discarded",
                Outcome::PeerGone => "peer_gone",
            };
            pair.spawn(move || {
                attach(|py| report(py, settle.into_bound(py).call1((outcome,))));
                drop(end);
            });
        })
    }
}

impl Sender for PySender {
    fn send(&self, block: &Block<'_>, _: u64, pool: &Pool) -> io::Result<Option<Parcel>> {
        let failed = failure(&self.end.channel);
        let block = as_tensor(block, pool, &failed)?;
        let send = |py: Python<'_>| {
            let sent = self.end.object.bind(py).call_method1(intern!(py, "send"), (block,))?;
            let Some((bytes, settle)) = sent.extract::<Option<(Bound<'_, PyBytes>, Option<Py<PyAny>>)>>()? else {
                return Ok(None);
            };
            let parcel = |bytes| match settle {
                Some(settle) => self.parcel(bytes, settle),
                None => Parcel::new(bytes),
            };
            match copy_of(&bytes) {
                Ok(bytes) => Ok(Some(parcel(bytes))),
                Err(error) => {
                    let _settled_as_discarded = parcel(Vec::new());
                    Err(error)
                }
            }
        };
        attach(send).map_err(failed)
    }
}

impl Receiver for PyEnd {
    fn receive(&self, parcel: &[u8], size: u64, _: &Pool) -> io::Result<Arrival> {
        let receive =
            |py: Python<'_>| self.object.call_method1(py, intern!(py, "receive"), (fallible::bytes(py, parcel)?, size));
        Ok(Arrival::Foreign(Box::new(attach(receive).map_err(failure(&self.channel))?)))
    }
}
