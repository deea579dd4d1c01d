//! How a cache turns its keys and values into bytes, if it does. `packing.rs` has the format.

use crate::policy::Digest;

/// No message quotes the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    #[error("it cannot be serialized")]
    Unserializable,
    #[error("it is larger than 16 MiB")]
    TooLarge,
    #[error("its bytes are damaged")]
    Damaged,
    #[error("it does not decode as this build's type")]
    OtherType,
    #[error("it does not come back as it was written, as with `Some(None)` or after a change of its fields")]
    Changed,
}

/// The serde bounds, kept as functions so that a cache in memory alone needs none.
pub struct Codec<K, V> {
    pub digest: fn(&K) -> Option<Digest>,
    pub pack: fn(&V) -> Result<Vec<u8>, CodecError>,
    pub unpack: fn(&[u8]) -> Result<V, CodecError>,
}
