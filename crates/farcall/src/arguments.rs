//! Tuples as lists of positional arguments.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The arguments of a call: a tuple of up to twelve values that serde can serialize.
#[diagnostic::on_unimplemented(note = "arguments are a tuple of `Serialize` values: `()`, `(a,)`, `(a, b)`")]
pub trait Arguments: Writable {}

/// The parameters of a function: a tuple of up to twelve values that serde can deserialize.
#[diagnostic::on_unimplemented(note = "parameters are a tuple of `DeserializeOwned` values: `()`, `(a,)`, `(a, b)`")]
pub trait Parameters: Readable {}

pub trait Writable {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
}

pub trait Readable: Sized {
    const COUNT: usize;

    fn read<'de, S: SeqAccess<'de>>(list: &mut S) -> Result<Self, S::Error>;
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
        deserializer.deserialize_tuple(P::COUNT, ListVisitor(PhantomData)).map(Self)
    }
}

struct ListVisitor<P>(PhantomData<P>);

impl<'de, P: Parameters> Visitor<'de> for ListVisitor<P> {
    type Value = P;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of {} arguments", P::COUNT)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<P, S::Error> {
        match list.size_hint() {
            Some(given) if given != P::COUNT => Err(miscount(P::COUNT, given)),
            _ => P::read(&mut list),
        }
    }
}

fn miscount<E: de::Error>(taken: usize, given: usize) -> E {
    E::custom(format_args!("it takes {taken} argument{} and was given {given}", if taken == 1 { "" } else { "s" }))
}

fn next<'de, T: DeserializeOwned, S: SeqAccess<'de>>(list: &mut S, index: usize, count: usize) -> Result<T, S::Error> {
    let wrong = |error| de::Error::custom(format_args!("argument {} must be {}: {error}", index + 1, type_name::<T>()));
    list.next_element().map_err(wrong)?.ok_or_else(|| miscount(count, index))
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

    fn read<'de, S: SeqAccess<'de>>(_: &mut S) -> Result<Self, S::Error> {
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

            fn read<'de, S: SeqAccess<'de>>(list: &mut S) -> Result<Self, S::Error> {
                Ok(($(next(list, $index, Self::COUNT)?,)* next(list, $new_index, Self::COUNT)?,))
            }
        }

        tuples!([$($index $name)* $new_index $new_name] $($rest)*);
    };
}

tuples!([] 0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H 8 I 9 J 10 K 11 L);
