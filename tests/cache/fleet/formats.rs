//! What a release has stored opens in every later one. The fixtures' deadlines have been moved a century on.

use super::{Node, PATIENT};
use crate::source::*;
use http::{Request, Response};
use http_body_util::BodyExt;
use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};
use testkit::Redis;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Cache, CacheBuilder, Http, StampedeLayer, WriteToken};

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cache/fixtures").join(name)).unwrap()
}

fn copy_of(name: &str, folder: &Path) -> PathBuf {
    fs::write(folder.join(name), fixture(name)).unwrap();
    folder.join(name)
}

/// The body of `/page`. The fixtures have it as `stored`; the backend says `loaded`.
async fn page(cache: &Cache<Http>) -> String {
    let backend = service_fn(async |_| Ok::<_, Fault>(Response::new("loaded".to_owned())));
    let request =
        Request::get("http://example.com/page?n=1").header("x-tenant", "7").header("accept-language", "en");
    let response =
        StampedeLayer::new(cache, MINUTE).layer(backend).oneshot(request.body(String::new()).unwrap());
    String::from_utf8(response.await.unwrap().into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

/// The fixtures also have keys 1 and 2 at version 7, and key 3 as absent. The source has all three at version 1.
async fn opens_whole(rows: CacheBuilder<Rows>, pages: CacheBuilder<Http>) {
    let (rows, pages) = (rows.build(), pages.build());
    tokio::join!(rows.ready(), pages.ready());
    let source = Source::default();
    let service = StampedeLayer::new(&rows, MINUTE).layer(source.clone());
    assert_eq!((service.read_all([1, 2]).await, service.try_read(3).await.unwrap()), (vec![7, 7], None));
    // A response of version 1 may be another caller's, and is dropped.
    assert_eq!((pages.stats().entries, page(&pages).await), (0, "loaded".into()));

    rows.invalidate(&3).await;
    assert_eq!(service.read_all([1, 2, 3]).await, [7, 7, 1]);
    rows.invalidate_tag("odd").await;
    assert_eq!(service.read(1).await, 1);
    source.write(2, 2);
    rows.observe(str::from_utf8(&fixture("token-1.txt")).unwrap().parse::<WriteToken>().unwrap());
    assert_eq!(service.read(2).await, 2);
    source.write(2, 3);
    rows.observe("w1-2-0123456789abcdef".parse().unwrap());
    assert_eq!(service.read(2).await, 2, "every old token empties the cache");
}

/// The fixture has one partition. With more, an entry goes to the one that its slot picks.
fn restore_version_1(servers: &[Redis], partitions: u32) {
    /// Sets an entry from hexadecimal, and gives its partition a log of the entry's epoch.
    const RESTORE: &str = "
        local entry = ARGV[1]:gsub('..', function(byte) return string.char(tonumber(byte, 16)) end)
        local server = redis.call('INFO', 'replication'):match('master_replid:(%x+)')
        redis.call('SET', KEYS[1], entry)
        local log, epoch = KEYS[1]:gsub('entry:%x+', 'log'), struct.unpack('>d', entry, 2)
        redis.call('ZADD', log, -epoch, 'epoch', 0, 'head', 0, 'server:' .. server)";
    for (key, entry) in
        str::from_utf8(&fixture("redis-1.txt")).unwrap().lines().filter_map(|line| line.split_once(' '))
    {
        let slot = u32::from_str_radix(&entry[78..86], 16).unwrap();
        let key = key.replace("0/1", &format!("{}/{partitions}", slot % partitions));
        assert!(servers.iter().any(|server| server.run::<()>(&["EVAL", RESTORE, "1", &key, entry]).is_ok()));
    }
}

fn redis_of_version_1() -> Redis {
    let redis = Redis::start().unwrap();
    restore_version_1(std::slice::from_ref(&redis), 1);
    redis
}

#[cfg(feature = "cluster")]
#[tokio::test]
async fn redis_entries_of_version_1_on_a_cluster() {
    let cluster = testkit::Cluster::start().unwrap();
    restore_version_1(&cluster.servers, 16);
    let rows = rows().redis(cluster.url()).unwrap().redis_budget(PATIENT);
    opens_whole(rows, Cache::http("pages").redis(cluster.url()).unwrap().redis_budget(PATIENT)).await;
}

#[tokio::test]
async fn redis_entries_of_version_1() {
    let redis = redis_of_version_1();
    let rows = rows().redis(redis.url()).unwrap().redis_budget(PATIENT);
    opens_whole(rows, Cache::http("pages").redis(redis.url()).unwrap().redis_budget(PATIENT)).await;
}

#[tokio::test]
async fn an_entry_of_version_1_does_not_outlive_an_invalidation_of_either_release() {
    let (redis, source) = (redis_of_version_1(), Source::default());
    let read = async |key| Node::start(&redis.url(), &source).await.read(key).await;
    // 0.1 invalidates the tag `odd`, which is its slot 1470.
    redis.run::<()>(&["ZADD", "stampede:{rows:262144:0/1}:log", "1", "2940"]).unwrap();
    assert_eq!((read(1).await, read(2).await), (1, 7));

    let writer = Node::start(&redis.url(), &source).await;
    writer.cache.invalidate_tag("even").await;
    redis.run::<()>(&["DEL", "stampede:{rows:v2:0/1}:log"]).unwrap();
    eventually("the writer has missed its log", async || writer.redis().gaps > 0).await;
    assert_eq!(read(2).await, 1);
}

#[tokio::test]
async fn snapshots_of_version_1() {
    let folder = tempfile::tempdir().unwrap();
    let [rows_file, pages_file] =
        ["rows-1.snapshot", "pages-1.snapshot"].map(|name| copy_of(name, folder.path()));
    // The fixtures were written long ago, by a node without Redis.
    opens_whole(
        rows().snapshot(rows_file).fresh_while_cut_off(Duration::MAX),
        Cache::http("pages").snapshot(pages_file),
    )
    .await;
}

/// The fixtures of version 2 have the same rows, and their page is kept.
async fn version_2_opens_whole(rows: CacheBuilder<Rows>, pages: CacheBuilder<Http>) {
    let (rows, pages) = (rows.build(), pages.build());
    tokio::join!(rows.ready(), pages.ready());
    let service = StampedeLayer::new(&rows, MINUTE).layer(Source::default());
    assert_eq!((service.read_all([1, 2]).await, service.try_read(3).await.unwrap()), (vec![7, 7], None));
    assert_eq!(page(&pages).await, "stored");

    tokio::join!(rows.invalidate_tag("odd"), rows.invalidate(&3));
    assert_eq!(service.read_all([1, 2, 3]).await, [1, 7, 1]);
    rows.observe(str::from_utf8(&fixture("token-2.txt")).unwrap().parse::<WriteToken>().unwrap());
    assert_eq!(service.read(2).await, 1);
}

#[tokio::test]
async fn redis_entries_of_version_2() {
    const SET: &str = "redis.call('SET', KEYS[1], (ARGV[1]:gsub('..', function(byte) return string.char(tonumber(byte, 16)) end)))";
    let redis = Redis::start().unwrap();
    for line in str::from_utf8(&fixture("redis-2.txt")).unwrap().lines() {
        let (key, value) = line.split_once(' ').unwrap();
        redis.run::<()>(&["EVAL", SET, "1", key, value]).unwrap();
    }
    let rows = rows().redis(redis.url()).unwrap().redis_budget(PATIENT);
    version_2_opens_whole(rows, Cache::http("pages").redis(redis.url()).unwrap().redis_budget(PATIENT)).await;
}

#[tokio::test]
async fn snapshots_of_version_2() {
    let folder = tempfile::tempdir().unwrap();
    let [rows_file, pages_file] =
        ["rows-2.snapshot", "pages-2.snapshot"].map(|name| copy_of(name, folder.path()));
    let pages = Cache::http("pages").snapshot(pages_file).fresh_while_cut_off(Duration::MAX);
    version_2_opens_whole(rows().snapshot(rows_file).fresh_while_cut_off(Duration::MAX), pages).await;
}
