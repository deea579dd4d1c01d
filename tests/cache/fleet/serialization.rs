//! Keys and values whose serde forms say less, or more, than their types do.

use super::PATIENT;
use crate::{logs::Logs, source::*};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    fmt::Debug,
    hash::{Hash, Hasher},
    net::IpAddr,
};
use testkit::Redis;
use tower_stampede::{Cache, Values};

trait Key: Hash + Eq + Clone + Send + Sync + Serialize + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + Serialize + 'static> Key for K {}

trait Value: Clone + Send + Sync + Serialize + DeserializeOwned + PartialEq + Debug + 'static {}

impl<V: Clone + Send + Sync + Serialize + DeserializeOwned + PartialEq + Debug + 'static> Value for V {}

fn node<K: Key, V: Value>(redis: &Redis) -> Cache<Values<K, V>> {
    Cache::values("values").redis(redis.url()).unwrap().redis_budget(PATIENT).build()
}

/// Reads `key` with a loader that gives `loaded`, and waits for Redis to have that.
async fn read<K: Key, V: Value>(cache: &Cache<Values<K, V>>, key: K, loaded: V) -> V {
    let value = cache.get_or_load(key, MINUTE, async || Ok::<_, Fault>(loaded)).await.unwrap();
    eventually("its lease has ended", async || cache.stats().redis.unwrap().leases == 0).await;
    value
}

#[derive(Clone, Eq, Serialize)]
struct Email(&'static str);

impl PartialEq for Email {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(other.0)
    }
}

impl Hash for Email {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.to_ascii_lowercase().hash(hasher);
    }
}

#[tokio::test]
async fn an_invalidation_covers_equal_keys_that_serialize_differently() {
    let redis = Redis::start().unwrap();
    let (cache, other) = (node(&redis), node(&redis));
    read(&cache, Email("Ann"), 1).await;
    read(&other, Email("ANN"), 1).await;
    for (version, spelling) in [(2, "Ann"), (3, "ANN")] {
        cache.invalidate(&Email("ann")).await;
        assert_eq!(read(&cache, Email(spelling), version).await, version);
        assert_eq!(read(&cache, Email("aNN"), 0).await, version);
    }
}

#[tokio::test]
async fn it_also_covers_such_a_key_that_another_node_is_loading() {
    let (redis, (finish, finished)) = (Redis::start().unwrap(), tokio::sync::oneshot::channel());
    let (cache, other) = (node(&redis), node(&redis));
    let load = other.get_or_load(Email("Ann"), MINUTE, async || finished.await);
    let wait = async {
        eventually("the load has begun", async || other.stats().redis.unwrap().leases == 1).await;
        tokio::join!(read(&cache, Email("Ann"), 0), async {
            tokio::time::sleep(millis(50)).await;
            cache.invalidate(&Email("ann")).await;
            finish.send(1).unwrap();
        })
    };
    tokio::join!(load, wait).0.unwrap();
    assert_eq!(read(&cache, Email("Ann"), 2).await, 2);
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Scoped {
    #[serde(skip)]
    tenant: u32,
    id: u32,
}

#[tokio::test]
async fn keys_that_differ_in_a_skipped_field_share_no_entry() {
    let (redis, folder, key) =
        (Redis::start().unwrap(), tempfile::tempdir().unwrap(), |tenant| Scoped { tenant, id: 1 });
    for tenant in [1, 2] {
        assert_eq!(read(&node(&redis), key(tenant), tenant).await, tenant);
    }
    assert_eq!(read(&node(&redis), key(1), 0).await, 1);

    for tenant in [1, 0] {
        let cache = Cache::values("values").snapshot(folder.path().join("values")).build();
        cache.ready().await;
        assert_eq!(
            cache.get_or_load(key(tenant), MINUTE, async move || Ok::<_, Fault>(tenant)).await.unwrap(),
            tenant
        );
        cache.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn values_under_flatten_tag_and_untagged_are_hits() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Host {
        address: IpAddr,
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Host(Host),
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Address(IpAddr),
        Other(std::collections::BTreeMap<String, Vec<u8>>),
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct All {
        #[serde(flatten)]
        flat: Host,
        tagged: Tagged,
        untagged: Untagged,
    }

    let (redis, address) = (Redis::start().unwrap(), IpAddr::from([127, 0, 0, 1]));
    let value = All {
        flat: Host { address },
        tagged: Tagged::Host(Host { address }),
        untagged: Untagged::Address(address),
    };
    read(&node(&redis), 1, Some(value.clone())).await;
    assert_eq!(read(&node(&redis), 1, None).await, Some(value));
}

#[tokio::test]
async fn a_value_that_would_come_back_changed_is_a_counted_and_logged_miss() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Before {
        id: u32,
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct After {
        id: u32,
        name: Option<String>,
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Terse {
        id: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
    }

    async fn is_a_miss(written: impl Value, loaded: impl Value) {
        let ((logs, _guard), redis) = (Logs::capture(), Redis::start().unwrap());
        read(&node(&redis), 1, written).await;
        let cache = node(&redis);
        assert_eq!(read(&cache, 1, loaded.clone()).await, loaded);
        assert_eq!(
            (cache.stats().redis.unwrap().unusable_values, logs.lines_with("does not come back").len()),
            (1, 1)
        );
    }

    is_a_miss(Before { id: 1 }, Terse { id: 1, name: Some("new".into()) }).await;
    is_a_miss(Some(None::<u32>), Some(None::<u32>)).await;
    is_a_miss(Before { id: 1 }, After { id: 1, name: Some("new".into()) }).await;
}
