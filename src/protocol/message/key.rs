//! The key of an HTTP request or a gRPC call.

use serde::{Serialize, Serializer};
use std::{cell::Cell, mem};

/// A run of fields, each prefixed with its length so that no two requests spell the same key. The first is the name
/// that invalidates it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MessageKey(Vec<u8>);

/// In place of a length, says that four bytes of it follow.
const LONG: u8 = u8::MAX;

/// A key is built in a buffer of this size, which nearly all fit in. Its clones take only their own length.
const BUFFER: usize = 512;

thread_local! {
    /// The buffer of the thread's last key, so that a hit allocates none.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl MessageKey {
    #[inline(always)]
    pub fn named(name: &[u8]) -> Self {
        let mut key = Self(SPARE.try_with(Cell::take).unwrap_or_default());
        key.0.reserve_exact(BUFFER);
        key.push(name);
        key
    }

    #[inline(always)]
    pub fn push(&mut self, field: &[u8]) {
        if field.is_empty() { self.0.push(0) } else { self.push_bytes(field) }
    }

    #[inline]
    fn push_bytes(&mut self, field: &[u8]) {
        match u8::try_from(field.len()) {
            Ok(short) if short != LONG => self.0.push(short),
            _ => self.0.extend([LONG].into_iter().chain((field.len() as u32).to_le_bytes())),
        }
        self.0.extend_from_slice(field);
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (length, after) = match rest.split_first()? {
                (&LONG, after) => {
                    after.split_first_chunk().map(|(length, after)| (u32::from_le_bytes(*length), after))?
                }
                (&short, after) => (short.into(), after),
            };
            let field;
            (field, rest) = after.split_at_checked(length as usize)?;
            Some(field)
        })
    }

    pub fn name(&self) -> &[u8] {
        self.fields().next().unwrap_or_default()
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for MessageKey {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.capacity() == BUFFER {
            self.0.clear();
            let _ = SPARE.try_with(|spare| spare.set(mem::take(&mut self.0)));
        }
    }
}

impl Serialize for MessageKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> serde::Deserialize<'de> for MessageKey {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        bytes::Bytes::deserialize(deserializer).map(|bytes| Self(bytes.into()))
    }
}
