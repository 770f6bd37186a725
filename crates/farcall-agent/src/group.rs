//! A worker's place among others: meeting them, knowing who is there, gathering, and leaving.

mod gather;
mod leaving;
mod members;
mod rendezvous;
mod store;

pub(crate) use gather::Gathering;
pub use gather::{Deposit, Gathered};
pub(crate) use leaving::Leaving;
pub(crate) use members::Members;
pub use members::{Change, Event, Target};
pub(crate) use rendezvous::{Rendezvous, group_just_left};
pub(crate) use store::Directory;
pub use store::Store;
