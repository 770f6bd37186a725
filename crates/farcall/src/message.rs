//! Between values and the agent's messages.
//!
//! Tensors and references travel beside the body, which holds their indexes as MessagePack extension
//! values. serde gives a `Serialize` no state, so while a codec runs they lie in a thread-local.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use farcall_agent::{Incoming, Outgoing, Ref};
use farcall_link::Part;
use farcall_link::channel::Arrival;
use farcall_proto::envelope::Format;
use serde::de::{self, DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use crate::codec::Codec;
use crate::error::{abridged, convert};
use crate::memory::{check_room_for_tables, is_shortage};
use crate::{Error, Tensor, tensor};

#[derive(Default)]
pub(crate) struct Attachments {
    tensors: Vec<Tensor>,
    refs: Vec<Ref>,
    /// Whether there was no memory to add one. serde's errors carry only text.
    is_incomplete: bool,
}

thread_local!(static ATTACHMENTS: RefCell<Option<Attachments>> = const { RefCell::new(None) });

/// Gives `work` the attachments. A user's `Serialize` may panic, or make a call of its own.
fn with_attachments<T>(attachments: &mut Attachments, work: impl FnOnce() -> T) -> T {
    struct Restore<'a>(&'a mut Attachments, Option<Attachments>);

    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            *self.0 = ATTACHMENTS.replace(self.1.take()).unwrap_or_default();
        }
    }

    let outer = ATTACHMENTS.replace(Some(std::mem::take(attachments)));
    let _restore = Restore(attachments, outer);
    work()
}

/// A value that is ready to send.
pub(crate) struct Encoded {
    body: Vec<u8>,
    attachments: Attachments,
}

impl Encoded {
    pub fn new<C: Codec>(value: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        let (mut body, mut attachments) = (Vec::with_capacity(128), Attachments::default());
        let outcome = with_attachments(&mut attachments, || C::encode(value, &mut body));
        let entries = attachments.tensors.len() + attachments.refs.len();
        if attachments.is_incomplete || check_room_for_tables(entries).is_err() {
            return Err(Error::no_memory());
        }
        outcome.map_err(Error::of_codec)?;
        Ok(Self { body, attachments })
    }

    /// A message that reads the body in place.
    pub fn outgoing(&self) -> Outgoing<'_> {
        self.attachments.message(self.body[..].into(), self.attachments.refs.clone())
    }

    /// A message that can wait in a queue without being copied.
    pub fn into_outgoing(mut self) -> Outgoing<'static> {
        let refs = std::mem::take(&mut self.attachments.refs);
        self.attachments.message(Part::owned(self.body), refs)
    }
}

impl Attachments {
    fn message<'a>(&self, body: Part<'a>, refs: Vec<Ref>) -> Outgoing<'a> {
        let mut message = Outgoing { format: Format::Packed, body, refs, ..Outgoing::default() };
        if !self.tensors.is_empty() {
            tensor::attach(&self.tensors, &mut message);
        }
        message
    }
}

/// A message whose tensors have arrived and whose references may be used.
pub(crate) struct Received {
    body: farcall_link::Buffer,
    attachments: Attachments,
}

impl Received {
    /// Waits only if the message is not [whole](Incoming::is_whole).
    pub fn new(mut message: Incoming) -> Result<Self, Error> {
        let unfit = |why: &str| Err(Error::Value(why.to_owned()));
        if message.format != Format::Packed {
            return unfit("it is a pickle, which a Rust worker never reads");
        }
        if message.tensors.iter().any(|tensor| tensor.requires_grad) {
            return unfit("a tensor requires grad, and a Rust worker has no autograd. Send tensor.detach()");
        }
        check_room_for_tables(message.tensors.len() + message.refs.len()).map_err(|_| Error::no_memory())?;
        let mut blocks = Vec::new();
        for arrival in message.take_blocks().map_err(convert)? {
            let Arrival::Host(buffer) = arrival else { return unfit("a tensor is not in the host's memory") };
            blocks.push(Arc::new(buffer.into()));
        }
        message.confirm().map_err(convert)?;
        let tensors = message.tensors.into_iter().map(|descriptor| Tensor::received(descriptor, &blocks)).collect();
        let attachments = Attachments { tensors, refs: message.refs, is_incomplete: false };
        Ok(Self { body: message.body, attachments })
    }

    /// Keeping track of fields is slow. So only after a failure is the body read again as a `Located`, for its error.
    pub fn decode<C: Codec, T: DeserializeOwned, Located: DeserializeOwned>(mut self) -> Result<T, Error> {
        with_attachments(&mut self.attachments, || {
            C::decode(&self.body).map_err(|error| match is_shortage(&*error) {
                true => Error::no_memory(),
                false => Error::of_codec(C::decode::<Located>(&self.body).err().unwrap_or(error)),
            })
        })
    }
}

/// A `T` whose error says in which field or element it arose.
pub(crate) struct Located<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_path_to_error::deserialize(deserializer).map(Self).map_err(|error| match error.path().iter().len() {
            0 => error.into_inner(),
            _ => de::Error::custom(format_args!("at {}: {}", abridged(error.path()), error.inner())),
        })
    }
}

/// Something that travels beside the body.
pub(crate) trait Attachment: Clone {
    /// Its MessagePack extension type.
    const TAG: i8;
    const NAME: &str;

    fn list(attachments: &mut Attachments) -> &mut Vec<Self>;

    fn attach<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = ATTACHMENTS.with_borrow_mut(|attachments| {
            let Some(attachments) = attachments else { return Err("can only travel in a call") };
            let list = Self::list(attachments);
            if list.try_reserve(1).is_err() {
                attachments.is_incomplete = true;
                return Err("does not fit in memory");
            }
            list.push(self.clone());
            Ok(list.len() as u32 - 1)
        });
        let index = index.map_err(|why| ser::Error::custom(format_args!("{} {why}", Self::NAME)))?;
        serializer.serialize_newtype_struct(rmp_serde::MSGPACK_EXT_STRUCT_NAME, &(Self::TAG, Index(index)))
    }

    fn find<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (tag, Index(index)) =
            deserializer.deserialize_newtype_struct(rmp_serde::MSGPACK_EXT_STRUCT_NAME, Extension(Self::NAME))?;
        if tag != Self::TAG {
            return Err(de::Error::custom(format_args!("the value is not {}", Self::NAME)));
        }
        let found =
            ATTACHMENTS.with_borrow_mut(|attachments| Self::list(attachments.as_mut()?).get(index as usize).cloned());
        found.ok_or_else(|| de::Error::custom(format_args!("{} is missing from the message", Self::NAME)))
    }
}

impl Attachment for Tensor {
    const TAG: i8 = farcall_proto::envelope::packed::TENSOR;
    const NAME: &str = "a tensor";

    fn list(attachments: &mut Attachments) -> &mut Vec<Self> {
        &mut attachments.tensors
    }
}

impl Attachment for Ref {
    const TAG: i8 = farcall_proto::envelope::packed::REFERENCE;
    const NAME: &str = "a reference";

    fn list(attachments: &mut Attachments) -> &mut Vec<Self> {
        &mut attachments.refs
    }
}

struct Extension(&'static str);

impl<'de> Visitor<'de> for Extension {
    type Value = (i8, Index);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        Deserialize::deserialize(deserializer)
    }
}

/// Travels as four little-endian bytes.
struct Index(u32);

impl Serialize for Index {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0.to_le_bytes())
    }
}

impl<'de> Deserialize<'de> for Index {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(IndexVisitor).map(|bytes| Self(u32::from_le_bytes(bytes)))
    }
}

struct IndexVisitor;

impl<'de> Visitor<'de> for IndexVisitor {
    type Value = [u8; 4];

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an index of four bytes")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        bytes.try_into().map_err(|_| E::invalid_length(bytes.len(), &self))
    }

    /// Formats without bytes, such as JSON, give a list.
    fn visit_seq<S: SeqAccess<'de>>(self, list: S) -> Result<Self::Value, S::Error> {
        Deserialize::deserialize(de::value::SeqAccessDeserializer::new(list))
    }
}
