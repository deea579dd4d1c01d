//! The names of a partition's keys in Redis.

use crate::policy::{Digest, Name, escape};
use redis::{RedisWrite, ToRedisArgs};
use smallvec::SmallVec;

pub struct PartitionKeys {
    /// It ends in a hash tag, which keeps a Cluster from splitting the partition.
    prefix: String,
    pub log: String,
    pub channel: String,
}

impl PartitionKeys {
    pub fn new(cache: &str, index: usize, count: usize) -> Self {
        let prefix = format!("stampede:{{{}:v2:{index}/{count}}}:", escape(cache));
        Self { log: format!("{prefix}log"), channel: format!("{prefix}news"), prefix }
    }

    pub fn entry(&self, key: Digest) -> RedisKey<'_> {
        self.key("entry:", key.0, 32)
    }

    pub fn lease(&self, key: Digest) -> RedisKey<'_> {
        self.key("lease:", key.0, 32)
    }

    pub fn version(&self, name: Name) -> RedisKey<'_> {
        self.key("version:", name.0.into(), 16)
    }

    pub fn min_version(&self, name: Name) -> RedisKey<'_> {
        self.key("minimum:", name.0.into(), 16)
    }

    /// It holds the cursor of `node`'s last sync.
    pub fn seen(&self, node: u64) -> RedisKey<'_> {
        self.key("seen:", node.into(), 16)
    }

    /// It holds the time of the last reset.
    pub fn reset(&self) -> RedisKey<'_> {
        self.key("reset", 0, 0)
    }

    pub fn scratch(&self) -> RedisKey<'_> {
        self.key("scratch", 0, 0)
    }

    fn key(&self, kind: &'static str, number: u128, digits: usize) -> RedisKey<'_> {
        RedisKey { prefix: &self.prefix, kind, number, digits }
    }
}

/// It is written straight into its command, since every read needs two.
pub struct RedisKey<'a> {
    prefix: &'a str,
    kind: &'static str,
    number: u128,
    digits: usize,
}

impl ToRedisArgs for RedisKey<'_> {
    fn write_redis_args<W: RedisWrite + ?Sized>(&self, out: &mut W) {
        let mut key = SmallVec::<u8, 128>::from(self.prefix.as_bytes());
        key.extend_from_slice_copy(self.kind.as_bytes());
        let digit = |place: usize| b"0123456789abcdef"[(self.number >> (4 * place)) as usize % 16];
        key.extend((0..self.digits).rev().map(digit));
        out.write_arg(&key);
    }
}
