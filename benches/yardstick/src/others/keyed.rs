//! A cache for any service.

use crate::backend::HOUR;
use std::hash::Hash;
use tower_resilience_cache::{CacheLayer, EvictionPolicy};

/// tower-resilience's cache with each of its policies but LFU, which looks a key up three times in a hit.
pub fn resilience<K>(room: usize) -> [(&'static str, CacheLayer<K, K>); 2]
where
    K: Clone + Eq + Hash + Send + 'static,
{
    let layer = |policy| {
        // It clones its name on every call, which allocates unless the name is empty.
        let builder = CacheLayer::builder().name("").max_size(room).ttl(HOUR).eviction_policy(policy);
        builder.key_extractor(K::clone).build().expect("valid settings")
    };
    [
        ("tower-resilience LRU", layer(EvictionPolicy::Lru)),
        ("tower-resilience FIFO", layer(EvictionPolicy::Fifo)),
    ]
}
