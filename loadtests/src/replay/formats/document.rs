//! One JSON document with a list of records: a HAR file, or a plain array. It is read a record at a time.

use std::fmt;

use anyhow::{Context, Result};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{json, line, pattern};
use crate::replay::fields::Fields;
use crate::replay::reading::Skip;
use crate::replay::tally::Tally;
use crate::replay::text::Text;

pattern! {
    /// The first key within `log` tells HAR from JSON Lines that also have a `log` object.
    START = r#"^\s*(?:\[\s*\{\s*"|\{\s*"log"\s*:\s*\{\s*"(?:version|creator|browser|pages|entries|comment|_\w+)")"#
}

pub(super) fn starts(head: &str) -> bool {
    START.is_match(head)
}

pub(super) fn read(text: Text, fields: &mut Fields, tally: &mut Tally) -> Result<()> {
    tally.count_records();
    let mut records = Records { fields, tally, count: 0 };
    let mut parser = serde_json::Deserializer::from_reader(text);
    match records.deserialize(&mut parser).and_then(|()| parser.end()) {
        Err(error) if error.is_eof() || error.io_error_kind() == Some(std::io::ErrorKind::UnexpectedEof) => {
            records.tally.add(records.count + 1, Skip::CutOff.into())
        }
        result => result.context("it starts as HAR or a JSON array"),
    }
}

struct Records<'a> {
    fields: &'a mut Fields,
    tally: &'a mut Tally,
    count: u64,
}

impl<'de> DeserializeSeed<'de> for &mut Records<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Records<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of requests")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            if key == "log" || key == "entries" {
                object.next_value_seed(&mut *self)?;
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(value) = list.next_element()? {
            self.count += 1;
            let record = json::to_record(value, self.fields);
            self.tally.add(self.count, line::read_record(&record, self.fields)).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}
