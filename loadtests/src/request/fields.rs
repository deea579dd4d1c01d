//! Checks single fields as they are read, so that an error has the field's line.

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue, Method};
use regex::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{KeysTable, Template};
use crate::Name;

pub fn weight<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    Some(f64::deserialize(input)?)
        .filter(|weight| weight.is_finite() && *weight > 0.0)
        .ok_or_else(|| Error::custom("a weight must be above 0"))
}

pub fn method<'de, D: Deserializer<'de>>(input: D) -> Result<Method, D::Error> {
    let method = String::deserialize(input)?.to_ascii_uppercase();
    method.parse().map_err(Error::custom)
}

pub fn path<'de, D: Deserializer<'de>>(input: D) -> Result<Template, D::Error> {
    let text = String::deserialize(input)?;
    if !text.starts_with('/') {
        return Err(Error::custom("a path must start with /"));
    }
    let path = Template::from(text);
    if path.uses("path") || path.plain_text().contains(['{', '}']) {
        return Err(Error::custom(
            "the placeholders are {key}, {env.NAME} and {login.NAME}; write other braces as %7B and %7D",
        ));
    }
    Ok(path)
}

pub fn headers<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(HeaderName, Template)>, D::Error> {
    let table = BTreeMap::<String, String>::deserialize(input)?;
    let header = |(name, value): (String, String)| match (name.parse(), HeaderValue::from_str(&value)) {
        (Ok(name), Ok(_)) => Ok((name, value.into())),
        _ => Err(Error::custom(format!("{name:?} is not a valid header"))),
    };
    table.into_iter().map(header).collect()
}

pub fn keys<'de, D: Deserializer<'de>>(input: D) -> Result<Option<KeysTable>, D::Error> {
    let keys = KeysTable::deserialize(input)?;
    keys.check().map_err(Error::custom)?;
    Ok(Some(keys))
}

pub fn version<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Regex>, D::Error> {
    pattern(&String::deserialize(input)?, r#"the number: '"version":(\d+)'"#).map(Some)
}

pub fn captures<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<Name, Regex>, D::Error> {
    let table = BTreeMap::<Name, String>::deserialize(input)?;
    let capture =
        |(name, text): (Name, String)| Ok((name, pattern(&text, r#"the value: '"token":"(.*?)"'"#)?));
    table.into_iter().map(capture).collect()
}

fn pattern<E: Error>(text: &str, example: &str) -> Result<Regex, E> {
    Some(Regex::new(text).map_err(E::custom)?)
        .filter(|pattern| pattern.captures_len() == 2)
        .ok_or_else(|| E::custom(format!("the pattern needs one group, around {example}")))
}
