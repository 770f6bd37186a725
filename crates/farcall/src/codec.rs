//! How values become bytes.

use farcall_proto::envelope::packed::DEPTH;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::BoxError;
use crate::error::abridged;
use crate::memory::{Appender, Asking, deserialize_metered, is_shortage};

/// A body of at most this many bytes is decoded without checks for room.
const SMALL: usize = 16 << 10;

/// A serde format for arguments and results. Every worker of a group must use the same one.
///
/// The bytes of tensors do not pass through it. To the format a [`Tensor`](crate::Tensor) or an
/// [`RRef`](crate::RRef) is a newtype struct around an `i8` and four bytes. Both methods must do their
/// work on the calling thread, and `decode` must not panic or overflow the stack on any input.
///
/// A call fails with [`Error::Memory`](crate::Error::Memory) if either gives a `TryReserveError` or an I/O error of
/// the kind `OutOfMemory`, itself or as a source.
pub trait Codec: 'static {
    /// Appends the encoding of `value` to `bytes`.
    fn encode<T: Serialize + ?Sized>(value: &T, bytes: &mut Vec<u8>) -> Result<(), BoxError>;

    /// Decodes a value.
    fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BoxError>;
}

/// The default codec, and the one that Python workers speak. Structs travel as maps, and values nest at
/// most 128 deep.
///
/// ```
/// use farcall::codec::{Codec, MessagePack};
///
/// let mut bytes = Vec::new();
/// MessagePack::encode(&(1, "a"), &mut bytes)?;
/// assert_eq!(bytes, b"\x92\x01\xa1a");
/// # Ok::<(), farcall::BoxError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct MessagePack;

impl Codec for MessagePack {
    fn encode<T: Serialize + ?Sized>(value: &T, bytes: &mut Vec<u8>) -> Result<(), BoxError> {
        let mut appender = Appender::new(bytes);
        let outcome = rmp_serde::encode::write_named(&mut appender, value);
        match appender.refusal {
            Some(refusal) => Err(refusal.into()),
            None => Ok(outcome?),
        }
    }

    fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BoxError> {
        // rmp-serde leaves enums out of its count of the depth, so that is measured by a pass without
        // types. Each level takes a byte, so short bodies need none.
        if bytes.len() > DEPTH {
            let mut skipper = rmp_serde::Deserializer::from_read_ref(bytes);
            skipper.set_max_depth(DEPTH + 1);
            <IgnoredAny as serde::Deserialize>::deserialize(&mut skipper)?;
        }
        let metered = |asking| deserialize_metered(&mut rmp_serde::Deserializer::from_read_ref(bytes), asking);
        let outcome = match bytes.len() > SMALL {
            true => metered(Asking::AsTheValueDoes),
            false => rmp_serde::from_slice(bytes).map_err(BoxError::from),
        };
        outcome.map_err(|error| match is_shortage(&*error) {
            true => error,
            false => in_users_terms(metered(Asking::ForWhateverIsThere).err().unwrap_or(error)),
        })
    }
}

/// serde calls MessagePack's extension values newtype structs.
fn in_users_terms(error: BoxError) -> BoxError {
    const EXTENSION: &str = "invalid type: newtype struct";
    let text = abridged(&error);
    if text.contains(EXTENSION) { text.replace(EXTENSION, "invalid type: tensor or reference").into() } else { error }
}
