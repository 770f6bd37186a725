//! Decoding of lists whose items are much larger in memory than on the wire.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

/// Decodes a list, and refuses one of more than `MOST` items before taking memory for them.
pub fn at_most<'de, const MOST: u64, D, T, C>(deserializer: D) -> Result<C, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
    C: Default + Extend<T> + IntoIterator<Item = T>,
{
    deserializer.deserialize_seq(List::<MOST, C>(PhantomData))
}

struct List<const MOST: u64, C>(PhantomData<C>);

impl<'de, const MOST: u64, T, C> Visitor<'de> for List<MOST, C>
where
    T: Deserialize<'de>,
    C: Default + Extend<T> + IntoIterator<Item = T>,
{
    type Value = C;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at most {MOST} items")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<C, A::Error> {
        // postcard gives no length only when it exceeds the bytes that are left.
        if items.size_hint().is_none_or(|length| length as u64 > MOST) {
            return Err(A::Error::custom("a list is too long"));
        }
        let mut list = C::default();
        while let Some(item) = items.next_element()? {
            list.extend([item]);
        }
        Ok(list)
    }
}
