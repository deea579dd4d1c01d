//! Getting the message out of a unary call's body.

use crate::protocol::message::fields;
use flate2::bufread::{GzDecoder, ZlibDecoder};
use http::HeaderMap;
use std::{borrow::Cow, io::Read};

/// The longest request that has a key, compressed or not. A longer one bypasses.
pub const MAX_MESSAGE: usize = 64 * 1024;

/// A compression flag and a 32-bit length come before each message.
pub const PREFIX: usize = 5;

/// Whether `body` is exactly one message, as a unary call's is.
pub fn is_one_message(body: &[u8]) -> bool {
    body.split_first_chunk::<PREFIX>()
        .is_some_and(|(&[_, length @ ..], message)| u32::from_be_bytes(length) as usize == message.len())
}

/// Uncompressed, so that an invalidation can name it.
pub fn plain_message<'a>(body: &'a [u8], metadata: &HeaderMap) -> Option<Cow<'a, [u8]>> {
    let message = body.get(PREFIX..).filter(|_| is_one_message(body))?;
    match body[0] {
        0 => Some(message.into()),
        1 => decompress(message, fields::single(metadata, "grpc-encoding")?).map(Cow::Owned),
        _ => None,
    }
}

/// Servers disagree on whether a second compressed stream is part of the message, so such a message has no key.
fn decompress(mut unread: &[u8], encoding: &[u8]) -> Option<Vec<u8>> {
    let decoder: Box<dyn Read> = match encoding {
        b"gzip" => Box::new(GzDecoder::new(&mut unread)),
        b"deflate" => Box::new(ZlibDecoder::new(&mut unread)),
        b"zstd" => Box::new(zstd::Decoder::with_buffer(&mut unread).ok()?.single_frame()),
        _ => return None,
    };
    let mut plain = Vec::new();
    decoder.take(MAX_MESSAGE as u64 + 1).read_to_end(&mut plain).ok()?;
    (plain.len() <= MAX_MESSAGE && unread.is_empty()).then_some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use flate2::{
        Compression,
        read::{GzEncoder, ZlibEncoder},
    };

    const ENCODINGS: [&str; 3] = ["gzip", "deflate", "zstd"];

    fn compress(plain: &[u8], encoding: &str) -> Vec<u8> {
        let mut encoder: Box<dyn Read> = match encoding {
            "gzip" => Box::new(GzEncoder::new(plain, Compression::fast())),
            "deflate" => Box::new(ZlibEncoder::new(plain, Compression::fast())),
            _ => Box::new(zstd::stream::read::Encoder::new(plain, 1).unwrap()),
        };
        let mut compressed = Vec::new();
        encoder.read_to_end(&mut compressed).unwrap();
        compressed
    }

    #[test]
    fn a_message_has_a_key_up_to_the_longest() {
        for encoding in ENCODINGS {
            let read = |length| decompress(&compress(&vec![7; length], encoding), encoding.as_bytes());
            for length in [0, 9, MAX_MESSAGE] {
                assert_eq!(read(length), Some(vec![7; length]), "{encoding}");
            }
            assert_eq!(read(MAX_MESSAGE + 1), None, "{encoding}");
        }
    }

    #[test]
    fn a_message_that_is_not_exactly_one_stream_has_no_key() {
        for encoding in ENCODINGS {
            let one = compress(b"\x08\x01", encoding);
            let two = [one.clone(), compress(b"\x08\x02", encoding)].concat();
            assert_eq!(decompress(&two, encoding.as_bytes()), None, "{encoding}");
            assert_eq!(decompress(&one[..one.len() - 1], encoding.as_bytes()), None, "{encoding}");
        }
    }
}
