//! Tuples as lists of positional arguments.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, forward_to_deserialize_any};

use crate::message::Located;

/// The arguments of a call: a tuple of up to twelve values that serde can serialize.
#[diagnostic::on_unimplemented(note = "arguments are a tuple of `Serialize` values: `()`, `(a,)`, `(a, b)`")]
pub trait Arguments: Writable {}

/// The parameters of a function: a tuple of up to twelve values that serde can deserialize.
///
/// A caller may leave out the `Option`s at its end, which are then `None`.
#[diagnostic::on_unimplemented(note = "parameters are a tuple of `DeserializeOwned` values: `()`, `(a,)`, `(a, b)`")]
pub trait Parameters: Readable {}

pub trait Writable {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
}

pub trait Readable: Sized {
    const COUNT: usize;

    fn read<'de, S: SeqAccess<'de>, const LOCATES: bool>(list: &mut Cursor<S>) -> Result<Self, S::Error>;
}

/// A tuple that always travels as a list, whereas serde writes `()` as nil, and whose errors say which
/// argument is wrong.
pub(crate) struct List<A>(pub A);

impl<A: Arguments> Serialize for List<A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.write(serializer)
    }
}

impl<'de, P: Parameters> Deserialize<'de> for List<P> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(P::COUNT, ListVisitor::<P, false>(PhantomData)).map(Self)
    }
}

/// The same, with each argument [`Located`]. Only its error is of use.
pub(crate) struct LocatedList<P>(PhantomData<P>);

impl<'de, P: Parameters> Deserialize<'de> for LocatedList<P> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(P::COUNT, ListVisitor::<P, true>(PhantomData)).map(|_| Self(PhantomData))
    }
}

struct ListVisitor<P, const LOCATES: bool>(PhantomData<P>);

impl<'de, P: Parameters, const LOCATES: bool> Visitor<'de> for ListVisitor<P, LOCATES> {
    type Value = P;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of {} arguments", P::COUNT)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, list: S) -> Result<P, S::Error> {
        match list.size_hint() {
            Some(given) if given > P::COUNT => Err(miscount(P::COUNT, given)),
            _ => P::read::<S, LOCATES>(&mut Cursor { list, count: P::COUNT, read: 0, has_ended: false }),
        }
    }
}

fn miscount<E: de::Error>(taken: usize, given: usize) -> E {
    E::custom(format_args!("it takes {taken} argument{} and was given {given}", if taken == 1 { "" } else { "s" }))
}

/// A list of arguments that is being read.
#[derive(Debug)]
pub struct Cursor<S> {
    list: S,
    /// How many parameters there are.
    count: usize,
    read: usize,
    has_ended: bool,
}

impl<'de, S: SeqAccess<'de>> Cursor<S> {
    fn next<T: DeserializeOwned, const LOCATES: bool>(&mut self) -> Result<T, S::Error> {
        let next = if self.has_ended {
            Ok(None)
        } else if LOCATES {
            self.list.next_element().map(|next| next.map(|Located(argument)| argument))
        } else {
            self.list.next_element()
        };
        let position = self.read + 1;
        let wrong =
            |error| de::Error::custom(format_args!("argument {position} must be {}: {error}", type_name::<T>()));
        let Some(argument) = next.map_err(wrong)? else {
            self.has_ended = true;
            return T::deserialize(LeftOut).map_err(|_| miscount(self.count, self.read));
        };
        self.read = position;
        Ok(argument)
    }
}

/// Stands for an argument that was not given. Only an `Option` accepts it.
struct LeftOut;

impl<'de> Deserializer<'de> for LeftOut {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("it was left out"))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        visitor.visit_none()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl Arguments for () {}
impl Parameters for () {}

impl Writable for () {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        [(); 0].serialize(serializer)
    }
}

impl Readable for () {
    const COUNT: usize = 0;

    fn read<'de, S: SeqAccess<'de>, const LOCATES: bool>(_: &mut Cursor<S>) -> Result<Self, S::Error> {
        Ok(())
    }
}

macro_rules! tuples {
    ([$($done:tt)*]) => {};
    ([$($index:literal $name:ident)*] $new_index:literal $new_name:ident $($rest:tt)*) => {
        impl<$($name: Serialize,)* $new_name: Serialize> Arguments for ($($name,)* $new_name,) {}
        impl<$($name: DeserializeOwned,)* $new_name: DeserializeOwned> Parameters for ($($name,)* $new_name,) {}

        impl<$($name: Serialize,)* $new_name: Serialize> Writable for ($($name,)* $new_name,) {
            fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.serialize(serializer)
            }
        }

        impl<$($name: DeserializeOwned,)* $new_name: DeserializeOwned> Readable for ($($name,)* $new_name,) {
            const COUNT: usize = $new_index + 1;

            fn read<'de, S: SeqAccess<'de>, const LOCATES: bool>(list: &mut Cursor<S>) -> Result<Self, S::Error> {
                Ok(($(list.next::<$name, LOCATES>()?,)* list.next::<$new_name, LOCATES>()?,))
            }
        }

        tuples!([$($index $name)* $new_index $new_name] $($rest)*);
    };
}

tuples!([] 0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H 8 I 9 J 10 K 11 L);
