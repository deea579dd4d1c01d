//! The launchers give real servers, and break them as they say.

use anyhow::Result;
use testkit::{Cluster, Redis, Sentinel};

#[test]
fn a_restart_is_empty_unless_it_is_from_a_snapshot() -> Result<()> {
    let mut redis = Redis::start()?;
    redis.run::<()>(&["SET", "key", "saved"])?;
    redis.save()?;
    redis.run::<()>(&["SET", "key", "lost"])?;
    redis.kill();
    assert!(redis.run::<()>(&["PING"]).is_err());

    redis.restart_from_snapshot()?;
    assert_eq!(redis.run::<String>(&["GET", "key"])?, "saved");
    redis.restart()?;
    assert_eq!(redis.run::<u64>(&["DBSIZE"])?, 0);
    Ok(())
}

#[test]
fn a_bad_argument_is_reported_in_the_words_of_redis() {
    let error = Redis::start_with(&["--no-such-setting", "1"]).unwrap_err();
    assert!(error.to_string().contains("no-such-setting"), "{error}");
}

#[test]
fn sentinels_promote_the_replica() -> Result<()> {
    let mut sentinel = Sentinel::start()?;
    sentinel.primary()?.kill();
    sentinel.wait_for_primary()?;
    assert_eq!(sentinel.primary()?.port(), sentinel.servers[1].port());
    Ok(())
}

#[test]
fn a_cluster_promotes_the_replica() -> Result<()> {
    let mut cluster = Cluster::start()?;
    cluster.servers[0].kill();
    cluster.wait_until_serving()?;
    assert!(cluster.servers[3].is_primary());
    Ok(())
}
