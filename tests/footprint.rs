//! What an unused cache costs. It is alone in its process, so that the resident size is its own.
#![cfg(target_os = "linux")]

use tower_stampede::{Cache, RedisLink};

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn an_empty_cache_takes_under_256_kib_with_redis_or_on_a_cluster() {
    let (redis, cluster) = (testkit::Redis::start().unwrap(), testkit::Cluster::start().unwrap());
    let mut caches = Vec::new();
    for (url, count) in [(redis.url(), 200), (cluster.url(), 50)] {
        let (link, before) = (RedisLink::new(&url).unwrap(), resident_kib());
        for number in 0..count {
            let cache = Cache::http(number.to_string()).redis_link(&link).build();
            assert!(cache.ready().await);
            caches.push(cache);
        }
        let each = resident_kib().saturating_sub(before) / count;
        println!("{each} KiB each");
        assert!(each < 256, "{each} KiB each on {url}");
    }
}
