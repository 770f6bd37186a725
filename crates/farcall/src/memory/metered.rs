//! Deserializing that fails before memory runs out.
//!
//! serde's strings and collections abort when an allocation is refused, and a few bytes of a message can stand
//! for many in memory. So a wrapper around the format counts the bytes that it hands to the value, and after each
//! [`STEP`] checks that there is room for the next and for every unfinished collection to grow.

use std::cell::Cell;
use std::collections::TryReserveError;
use std::fmt;

use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::check_room;
use crate::BoxError;
use crate::error::abridged;

/// Bytes between checks.
const STEP: usize = 1 << 20;
/// Room for one step, and for the MiB that serde reserves when it begins a collection.
const MARGIN: usize = 4 * STEP;
/// What the allocator takes for the smallest string or collection.
const OVERHEAD: usize = 32;

/// How the format is asked for a number, a flag or an extension value.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Asking {
    #[default]
    AsTheValueDoes,
    /// Slower, but the value then says what it expected, where the format would name a marker.
    ForWhateverIsThere,
}

pub(crate) fn deserialize_metered<'de, T, D>(format: D, asking: Asking) -> Result<T, BoxError>
where
    T: Deserialize<'de>,
    D: Deserializer<'de, Error: Send + Sync + 'static>,
{
    check_room(MARGIN)?;
    let meter = Meter { asking, ..Meter::default() };
    let outcome = T::deserialize(meter.wrap(format));
    // A refusal counts even if the value's `Deserialize` has made light of the error.
    match meter.refusal.take() {
        Some(refusal) => Err(refusal.into()),
        None => Ok(outcome?),
    }
}

#[derive(Default)]
struct Meter {
    asking: Asking,
    /// Bytes handed out since the last check.
    unchecked: Cell<usize>,
    /// Bytes of the items in collections that are still being read.
    growing: Cell<usize>,
    refusal: Cell<Option<TryReserveError>>,
}

impl Meter {
    fn wrap<T>(&self, inner: T) -> Metered<'_, T> {
        Metered { inner, meter: self }
    }

    /// Counts bytes that the value is about to allocate.
    #[inline]
    fn take<E: de::Error>(&self, size: usize) -> Result<(), E> {
        self.unchecked.set(self.unchecked.get() + size);
        if self.unchecked.get() < STEP { Ok(()) } else { self.check(size) }
    }

    #[cold]
    fn check<E: de::Error>(&self, size: usize) -> Result<(), E> {
        // A hash table grows to 2.3 times its items, and only then frees its old memory.
        check_room(size + self.growing.get() / 2 * 5 + MARGIN).map_err(|refusal| {
            self.refusal.set(Some(refusal));
            E::custom("out of memory")
        })?;
        self.unchecked.set(0);
        Ok(())
    }
}

/// A deserializer, a visitor, a seed or an enum's access, which wraps whatever it hands on.
struct Metered<'m, T> {
    inner: T,
    meter: &'m Meter,
}

/// The access to a sequence or a map.
struct Collection<'m, A> {
    inner: A,
    meter: &'m Meter,
    /// Its share of the meter's `growing`.
    size: usize,
}

impl<'m, A> Collection<'m, A> {
    fn begin<E: de::Error>(inner: A, meter: &'m Meter) -> Result<Self, E> {
        meter.take(OVERHEAD).map(|()| Self { inner, meter, size: 0 })
    }

    #[inline]
    fn count<T, E: de::Error>(&mut self, item: T) -> Result<T, E> {
        self.size += size_of::<T>();
        self.meter.growing.set(self.meter.growing.get() + size_of::<T>());
        self.meter.take(size_of::<T>()).map(|()| item)
    }
}

impl<A> Drop for Collection<'_, A> {
    fn drop(&mut self) {
        self.meter.growing.set(self.meter.growing.get() - self.size);
    }
}

/// serde's complaint about a string quotes all of it. This keeps the start.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Complaint(String);

impl de::Error for Complaint {
    fn custom<T: fmt::Display>(text: T) -> Self {
        Self(abridged(text))
    }
}

macro_rules! pass_on_requests {
    ($($method:ident($($name:ident: $kind:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($name: $kind,)* visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method($($name,)* self.meter.wrap(visitor))
        }
    )*};
}

macro_rules! pass_on_as_asked {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            match self.meter.asking {
                Asking::AsTheValueDoes => self.inner.$method(self.meter.wrap(visitor)),
                Asking::ForWhateverIsThere => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Metered<'_, D> {
    type Error = D::Error;

    pass_on_as_asked! {
        deserialize_bool deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
    }

    pass_on_requests! {
        deserialize_any() deserialize_char() deserialize_i128() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_option() deserialize_unit() deserialize_seq() deserialize_map() deserialize_identifier()
        deserialize_unit_struct(name: &'static str)
        deserialize_tuple(length: usize)
        deserialize_tuple_struct(name: &'static str, length: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, D::Error> {
        if self.meter.asking == Asking::ForWhateverIsThere && name == rmp_serde::MSGPACK_EXT_STRUCT_NAME {
            return self.deserialize_any(visitor);
        }
        self.inner.deserialize_newtype_struct(name, self.meter.wrap(visitor))
    }

    /// What is skipped takes no memory.
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_ignored_any(visitor)
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

macro_rules! pass_on_scalars {
    ($($method:ident($($value:ident: $kind:ty)?))*) => {$(
        fn $method<E: de::Error>(self, $($value: $kind)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

macro_rules! count_strings {
    ($($method:ident($kind:ty))*) => {$(
        fn $method<E: de::Error>(self, value: $kind) -> Result<V::Value, E> {
            self.meter.take(value.len() + OVERHEAD)?;
            self.inner.$method::<Complaint>(value).map_err(E::custom)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Metered<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    pass_on_scalars! {
        visit_none() visit_unit() visit_bool(value: bool) visit_char(value: char)
        visit_f32(value: f32) visit_f64(value: f64)
        visit_i8(value: i8) visit_i16(value: i16) visit_i32(value: i32) visit_i64(value: i64) visit_i128(value: i128)
        visit_u8(value: u8) visit_u16(value: u16) visit_u32(value: u32) visit_u64(value: u64) visit_u128(value: u128)
    }

    count_strings! {
        visit_str(&str) visit_borrowed_str(&'de str) visit_string(String)
        visit_bytes(&[u8]) visit_borrowed_bytes(&'de [u8]) visit_byte_buf(Vec<u8>)
    }

    fn visit_some<D: Deserializer<'de>>(self, format: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.meter.wrap(format))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, format: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.meter.wrap(format))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(Collection::begin(items, self.meter)?)
    }

    fn visit_map<A: MapAccess<'de>>(self, pairs: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(Collection::begin(pairs, self.meter)?)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.meter.wrap(access))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Metered<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, format: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.meter.wrap(format))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Collection<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        let item = self.inner.next_element_seed(self.meter.wrap(seed))?;
        item.map(|item| self.count(item)).transpose()
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Collection<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        let key = self.inner.next_key_seed(self.meter.wrap(seed))?;
        key.map(|key| self.count(key)).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        let value = self.inner.next_value_seed(self.meter.wrap(seed))?;
        self.count(value)
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, 'm, A: EnumAccess<'de>> EnumAccess<'de> for Metered<'m, A> {
    type Error = A::Error;
    type Variant = Metered<'m, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (tag, variant) = self.inner.variant_seed(self.meter.wrap(seed))?;
        Ok((tag, self.meter.wrap(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Metered<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.meter.wrap(seed))
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, A::Error> {
        self.inner.tuple_variant(length, self.meter.wrap(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.inner.struct_variant(fields, self.meter.wrap(visitor))
    }
}
