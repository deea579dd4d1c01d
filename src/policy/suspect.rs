//! A part of a request or an answer that may be costing hits.

use std::hash::{BuildHasher, Hash};

pub struct Suspect {
    /// Names the part and its cure. It is the same text for every request that has the part.
    pub advice: String,
    /// The hash of its value if the part is in the key, and `None` if it prevents caching altogether.
    pub value: Option<u64>,
    /// It is blamed only if no exact part is, as when a cookie has another name in each request.
    pub is_general: bool,
}

impl Suspect {
    pub fn blocks(advice: String) -> Self {
        Self { advice, value: None, is_general: false }
    }

    pub fn splits(advice: String, value: impl Hash) -> Self {
        Self { advice, value: Some(foldhash::fast::FixedState::default().hash_one(value)), is_general: false }
    }

    pub fn general(self) -> Self {
        Self { is_general: true, ..self }
    }
}
