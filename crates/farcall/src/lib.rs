//! Remote calls with tensors, between Rust workers and in one group with PyTorch ones.
//!
//! A [`Worker`] joins a group, offers functions by name, and calls those of the others. Arguments and
//! results are serde values. A [`Tensor`] inside one is read in place and received into its own
//! memory, and an [`RRef`] stands for a value that stays on the worker that made it.
//!
//! ```
//! use farcall::backend::Native;
//! use farcall::ndarray::array;
//! use farcall::{Tensor, Worker};
//!
//! let folder = tempfile::tempdir()?;
//! let backend = || Native::directory(folder.path()).listen("127.0.0.1");
//!
//! // Usually each worker has a process of its own.
//! let server = Worker::builder("server", 0)
//!     .function("scale", |_, (mut tensor, factor): (Tensor, f32)| {
//!         tensor.view_mut::<f32>()?.mapv_inplace(|x| x * factor);
//!         Ok(tensor)
//!     })
//!     .join(backend())?;
//! let client = Worker::builder("client", 1).join(backend())?;
//!
//! let scaled: Tensor = client.call("server", "scale", (Tensor::from(array![1f32, 2.]), 3.0))?;
//! assert_eq!(scaled.view::<f32>()?, array![3., 6.].into_dyn());
//!
//! client.shutdown()?;
//! server.shutdown()?;
//! # Ok::<(), farcall::BoxError>(())
//! ```
//!
//! farcall brings its own threads and needs no async runtime. Its futures and streams work on any executor. It logs
//! through `tracing`, with a span for each call that it serves.
//!
//! Another crate can add a [`backend`], a [`transport`], a [`channel`], a [`store`] or a [`codec`].

#![warn(missing_debug_implementations)]

mod arguments;
mod arrival;
pub mod backend;
mod builder;
pub mod codec;
mod context;
mod error;
mod failure;
mod group;
mod items;
mod joining;
mod leaving;
mod memory;
mod message;
mod pending;
mod rref;
mod serving;
pub mod store;
mod tensor;
mod waking;
mod worker;

pub use arguments::{Arguments, Parameters};
pub use builder::Builder;
pub use context::Context;
pub use error::{BoxError, Error};
pub use failure::Failure;
pub use group::{Event, Member, Target};
pub use items::Items;
pub use pending::Pending;
pub use rref::RRef;
pub use tensor::{DType, Element, Tensor};
pub use worker::Worker;
pub use {half, ndarray, num_complex};

pub mod transport {
    //! Transports carry messages. `shm` and `tcp` are built in, and
    //! [`Native::transport`](crate::backend::Native::transport) adds another.

    pub use farcall_link::Plugin;
    pub use farcall_link::transport::{Listener, Stream, Transport};
}

pub mod channel {
    //! Channels carry tensor memory. `basic` is built in. [`Builder::channel`](crate::Builder::channel) and
    //! [`Builder::peer_channel`](crate::Builder::peer_channel) add others.

    pub use farcall_link::channel::{Arrival, Block, Channel, Chunks, Route, Shipment, wait_until};
    pub use farcall_link::channel::{Outcome, Pair, Parcel, PeerChannel, Receiver, Sender};
    pub use farcall_link::{Buffer, Part, Plugin, Pool};
    pub use farcall_proto::tensor::Device;
}
