//! One order for the entries of a message's maps, which a `HashMap` encodes in a new order each time.
//!
//! There is no schema here, so every list whose members read as messages is sorted, even one of strings. Two requests
//! that differ only in the order of such a list have one name: an invalidation or a minimum version covers both, and
//! each still has its own entry.

use std::ops::Range;

/// As deep as prost decodes.
const MAX_DEPTH: u8 = 100;

/// `message` with its maps sorted, at any depth. `None` if it is malformed.
pub fn sorted(mut message: Vec<u8>) -> Option<Vec<u8>> {
    sort(&mut message, MAX_DEPTH).map(|()| message)
}

fn sort(message: &mut [u8], depth: u8) -> Option<()> {
    let (mut fields, mut start) = (Vec::new(), 0);
    while start < message.len() {
        let (tag, content) = field_at(message, start)?;
        let is_a_message =
            tag & 7 == 2 && depth > 0 && sort(&mut message[content.clone()], depth - 1).is_some();
        fields.push((is_a_message.then_some(tag), start..content.end));
        start = content.end;
    }
    for list in
        fields.chunk_by(|(one, _), (next, _)| one.is_some() && one == next).filter(|list| list.len() > 1)
    {
        let mut members: Vec<_> = list.iter().map(|(_, member)| &message[member.clone()]).collect();
        members.sort_unstable();
        let (members, first) = (members.concat(), list[0].1.start);
        message[first..][..members.len()].copy_from_slice(&members);
    }
    Some(())
}

/// The tag of the field that begins at `start`, and where its content is.
fn field_at(message: &[u8], start: usize) -> Option<(usize, Range<usize>)> {
    let mut unread = &message[start..];
    let tag = prost::decode_length_delimiter(&mut unread).ok()?;
    let length = match tag & 7 {
        0 => unread.iter().position(|&byte| byte < 0x80)? + 1,
        1 => 8,
        2 => prost::decode_length_delimiter(&mut unread).ok()?,
        // The start and the end of a group.
        3 | 4 => 0,
        5 => 4,
        _ => return None,
    };
    let content = message.len() - unread.len();
    (length <= unread.len()).then(|| (tag, content..content + length))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        policy::Digest,
        protocol::{
            caching::{Storage, Target},
            grpc::Grpc,
        },
        seeded,
    };
    use proptest::{collection::vec, prelude::*};
    use prost::Message;
    use std::collections::HashMap;

    #[derive(Clone, PartialEq, Message)]
    struct Search {
        #[prost(map = "string, int64", tag = "1")]
        filters: HashMap<String, i64>,
        #[prost(map = "uint32, message", tag = "2")]
        nested: HashMap<u32, Search>,
        #[prost(double, tag = "3")]
        score: f64,
    }

    /// Each call's maps have an order of their own.
    fn name(filters: &[(String, i64)], score: f64) -> Digest {
        let search = |nested| Search { filters: filters.iter().cloned().collect(), nested, score };
        let outer = search((0..4).map(|key| (key, search(HashMap::new()))).collect());
        let mut grpc = Grpc::new("test", &["shop.Catalog/Search"]);
        assert!(grpc.set_request_type::<Search>("shop.Catalog/Search"));
        grpc.name(&("/shop.Catalog/Search", &outer).into_key()).unwrap()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn equal_messages_have_one_name_and_others_their_own(filters in vec((".{0,6}", any::<i64>()), 0..8)) {
            prop_assert_eq!(name(&filters, 1.0), name(&filters, 1.0));
            prop_assert_ne!(name(&filters, 1.0), name(&filters, 2.0));
        }

        #[test]
        fn any_bytes_are_only_moved_or_else_refused(mut bytes in vec(0..20u8, 0..40)) {
            if let Some(mut moved) = sorted(bytes.clone()) {
                moved.sort_unstable();
                bytes.sort_unstable();
                prop_assert_eq!(moved, bytes);
            }
        }
    }
}
