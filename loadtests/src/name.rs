//! Names that one part of a scenario uses to refer to another.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

/// A letter, then letters, digits, `-` and `_`: safe in a gate, a file name or a variable's name.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(allowed) {
            Ok(Self(name))
        } else {
            Err(format!("{name:?} is not a name: start with a letter, and use only letters, digits, - and _"))
        }
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
