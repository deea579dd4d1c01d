//! A number that sums up how a value is built, to notice one that does not come back from its bytes as it was.
//!
//! MessagePack writes `Some(None)` as it writes `None`, and serde fills in an `Option` field that the bytes lack.
//! Both change the sum. It does not depend on order, since a `HashMap` comes back in another.

use serde::{
    Serialize, Serializer,
    ser::{
        SerializeMap, SerializeSeq, SerializeStruct, SerializeStructVariant, SerializeTuple,
        SerializeTupleStruct, SerializeTupleVariant,
    },
};
use std::fmt::Error;

pub fn shape_of(value: &impl Serialize) -> Option<u64> {
    let mut shape = Shape(0);
    value.serialize(&mut shape).ok().map(|()| shape.0)
}

struct Shape(u64);

const SCALAR: u64 = 1;
const NOTHING: u64 = 1 << 20;
const SOME: u64 = 1 << 40;

impl Shape {
    fn add(&mut self, part: u64) -> &mut Self {
        self.0 = self.0.wrapping_add(part);
        self
    }

    /// The hash is FNV-1a, which is the same in every build.
    fn add_name(&mut self, name: &str) -> &mut Self {
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.add(name.bytes().fold(0xcbf2_9ce4_8422_2325, step))
    }
}

/// Methods that add a constant, whatever their arguments are.
macro_rules! leaves {
    ($part:ident: $($method:ident($($argument:ty)?)),*) => {
        $(fn $method(self $(, _: $argument)?) -> Result<(), Error> {
            self.add($part);
            Ok(())
        })*
    };
}

impl Serializer for &mut Shape {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    leaves!(NOTHING: serialize_none(), serialize_unit(), serialize_unit_struct(&'static str));
    leaves!(SCALAR:
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_f32(f32), serialize_f64(f64)
    );

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self.add(SOME))
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result<(), Error> {
        self.add_name(variant).serialize_unit()
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self.add_name(variant))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple_variant(self, _: &str, _: u32, variant: &str, _: usize) -> Result<Self, Error> {
        Ok(self.add_name(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct_variant(self, _: &str, _: u32, variant: &str, _: usize) -> Result<Self, Error> {
        Ok(self.add_name(variant))
    }
}

/// Types with members, which add each member and its name if it has one.
macro_rules! containers {
    ($($container:ident { $($method:ident($($name:ident)?)),* })*) => {
        $(impl $container for &mut Shape {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &str,)? member: &T) -> Result<(), Error> {
                $(self.add_name($name);)?
                member.serialize(&mut **self)
            }

            // A field that is left out of the bytes is part of the type all the same.
            $(fn skip_field(&mut self, $name: &str) -> Result<(), Error> {
                self.add_name($name).serialize_none()
            })?)*

            fn end(self) -> Result<(), Error> {
                Ok(())
            }
        })*
    };
}

containers! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(name) }
    SerializeStructVariant { serialize_field(name) }
}
