//! The entries that 0.1 left in Redis. They are read where they are, until they expire.

use crate::{
    clock::Moment,
    policy::{Anchor, Digest, escape},
    store::record::Record,
};
use parking_lot::Mutex;
use redis::{RedisResult, Script, aio::MultiplexedConnection};
use std::sync::{Arc, LazyLock};

static GET: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("get.lua")));

/// `S` is a server. On a Cluster, a key's old partition and its new one may be on different servers.
pub struct OldEntries<S> {
    cache: String,
    slots: u32,
    /// For each old partition, its server if that has its log.
    servers: Box<[Mutex<Option<Arc<S>>>]>,
}

pub struct OldEntry {
    pub id: u64,
    pub record: Record,
    pub anchor: Anchor,
    pub is_expired: bool,
}

impl<S: AsRef<MultiplexedConnection>> OldEntries<S> {
    pub fn new(cache: &str, slots: u32, partitions: usize) -> Self {
        Self { cache: escape(cache), slots, servers: (0..partitions).map(|_| Mutex::new(None)).collect() }
    }

    pub fn log_key(&self, partition: usize) -> String {
        self.key(partition, format_args!("log"))
    }

    fn key(&self, partition: usize, end: std::fmt::Arguments<'_>) -> String {
        format!("stampede:{{{}:{}:{partition}/{}}}:{end}", self.cache, self.slots, self.servers.len())
    }

    /// From now on the partition's entries are read from `server`, if 0.1 has used it.
    pub async fn look_on(&self, partition: usize, server: Arc<S>) {
        let mut connection = (*server).as_ref().clone();
        let has_log = redis::cmd("EXISTS").arg(self.log_key(partition)).query_async(&mut connection).await;
        *self.servers[partition].lock() = has_log.unwrap_or(false).then_some(server);
    }

    pub fn close(&self) {
        self.servers.iter().for_each(|server| *server.lock() = None);
    }

    /// `key` is the digest of the serialized key. `None` if there is nothing to ask.
    pub fn get(&self, key: Digest) -> Option<impl Future<Output = RedisResult<Option<OldEntry>>>> {
        // Tags had the first quarter of the slots.
        let slot = self.slots / 4 + key.0 as u32 % (self.slots - self.slots / 4);
        let partition = slot as usize % self.servers.len();
        let server = self.servers[partition].lock().clone()?;
        Some(async move {
            let mut call = GET.key(self.log_key(partition));
            call.key(self.key(partition, format_args!("entry:{:032x}", key.0)));
            let moment = Moment::now();
            let reply = call.invoke_async(&mut (*server).as_ref().clone()).await;
            let Ok(Some::<(Vec<u8>, Vec<u8>, i64, bool)>((id, record, micros, is_expired))) = reply else {
                // Its log is gone, disowned or out of reach, so no other entry can be trusted either.
                *self.servers[partition].lock() = None;
                return reply.map(|_| None);
            };
            let (id, anchor) = (id.try_into().ok().map(u64::from_be_bytes), Anchor { moment, micros });
            Ok(id.zip(super::record::record(&record)).map(|(id, record)| OldEntry {
                id,
                record,
                anchor,
                is_expired,
            }))
        })
    }
}
