//! A cache that outlives its runtime, and a process that ends right after an invalidation.

use super::{Node, runtime};
use crate::source::*;
use testkit::{Link, Proxy, Redis};
use tower_stampede::RedisLink;

#[test]
fn a_cache_whose_runtime_is_idle_or_gone_goes_on_in_the_one_that_uses_it() {
    for is_gone in [false, true] {
        let (redis, source, first) = (Redis::start().unwrap(), Source::default(), runtime());
        let cache = rows().redis(redis.url()).unwrap().fresh_while_cut_off(secs(2));
        let node = first.block_on(Node::with(cache, MINUTE, &source));
        first.block_on(node.fill(0));
        let _idle = (!is_gone).then_some(first);

        runtime().block_on(async {
            let writer = Node::start(&redis.url(), &source).await;
            source.write(0, 2);
            writer.cache.invalidate(&0).await;
            tokio::time::sleep(secs(2)).await;
            assert_eq!(node.read(0).await, 2);

            writer.fill(1).await;
            node.wait_for_link(true).await;
            assert_eq!((node.read(1).await, source.calls()), (1, 3));
        });
    }
}

#[tokio::test]
async fn a_short_job_gets_its_invalidations_to_redis_however_it_ends() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let (proxy, server) = (Proxy::start(redis.addr()).unwrap(), Node::start(&redis.url(), &source).await);
    // The log is long, Redis is not near, and the credentials take a while.
    (ABSENT..ABSENT + 50_000).for_each(|key| drop(server.cache.invalidate(&key)));
    eventually("they are sent", async || server.redis().pending_invalidations == 0).await;
    proxy.set(Link::Delay(millis(30)));

    for (key, shuts_down) in [(1, false), (2, true)] {
        server.fill(key).await;
        source.write(key, 2);
        let url = proxy.url();
        let job = async move {
            let fetch = || async {
                tokio::time::sleep(millis(200)).await;
                Ok::<_, Fault>(("default".into(), "any".into()))
            };
            let link = RedisLink::builder(url).unwrap().rotating_credentials(MINUTE, fetch).build().unwrap();
            let cache = rows().redis_link(&link).build();
            tokio::time::sleep(millis(10)).await;
            (ABSENT..ABSENT + 5000).chain([key]).for_each(|key| drop(cache.invalidate(&key)));
            if shuts_down {
                cache.shutdown().await.unwrap();
            }
        };
        tokio::task::spawn_blocking(|| runtime().block_on(job)).await.unwrap();
        assert_eq!(Node::start(&redis.url(), &source).await.read(key).await, 2);
    }
}
