//! Values as MessagePack, for calls by name. Extension 1 holds a tensor's index in the message and
//! extension 2 a reference's, each as a little-endian `u32`.

mod reader;
mod writer;

pub(super) use reader::decode;
pub(super) use writer::encode;
