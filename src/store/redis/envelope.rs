//! An entry in Redis: a header, its record, and then the tokens that `release.lua` adds for its names.

use crate::{
    policy::Name,
    store::{log::Position, record::Record, table::Validity},
};
use bytes::{Buf, BufMut, Bytes};

const VERSION: u8 = 2;

/// The version and the id, by which `acquire.lua` sees whether the entry has changed.
pub const ID_BYTES: usize = 9;

/// A name's version is a token that `invalidate` ends, and then one that `expire` ends.
const TOKEN_BYTES: usize = 8;
const NO_TOKEN: &[u8] = &[0; TOKEN_BYTES];

pub struct Envelope {
    /// The token of the lease that it was loaded under.
    pub id: u64,
    /// The log's last record when that lease was granted.
    pub granted_at: Position,
    pub record: Record,
    versions: Bytes,
}

/// The names of an entry, in the order of its tokens.
pub fn names(key: Name, tags: &[Name]) -> impl Iterator<Item = Name> {
    [Name::ALL, key].into_iter().chain(tags.iter().copied())
}

pub fn seal(id: u64, granted_at: Position, record: &Record) -> Vec<u8> {
    let mut sealed = vec![VERSION];
    [id, granted_at.number, granted_at.id].into_iter().for_each(|number| sealed.put_u64(number));
    record.write_to(&mut sealed);
    sealed
}

impl Envelope {
    pub fn open(mut sealed: Bytes) -> Option<Self> {
        sealed.try_get_u8().ok().filter(|&version| version == VERSION)?;
        let id = sealed.try_get_u64().ok()?;
        let granted_at = Position { number: sealed.try_get_u64().ok()?, id: sealed.try_get_u64().ok()? };
        let record = Record::read_from(&mut sealed).ok()?;
        let is_whole = sealed.len() == (2 + record.tags.len()) * 2 * TOKEN_BYTES;
        is_whole.then_some(Self { id, granted_at, record, versions: sealed })
    }

    /// Its validity by one of its [`names`], whose version in Redis is now `current`.
    pub fn validity_by(&self, name_index: usize, current: &[u8]) -> Validity {
        let (own, own_fresh) =
            self.versions[name_index * 2 * TOKEN_BYTES..][..2 * TOKEN_BYTES].split_at(TOKEN_BYTES);
        match current.split_at_checked(TOKEN_BYTES) {
            Some((token, fresh)) if token == own && own != NO_TOKEN => {
                if fresh == own_fresh && fresh != NO_TOKEN { Validity::Valid } else { Validity::Expired }
            }
            _ => Validity::Invalid,
        }
    }
}
