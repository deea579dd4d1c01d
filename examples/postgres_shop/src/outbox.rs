//! Turns the rows of the outbox table into invalidations.
//!
//! Every node reads every row, and reading takes nothing away. So a node that dies with rows in hand loses none, and
//! changes reach all nodes while Redis is down.

use anyhow::{Context, Result};
use deadpool_postgres::Pool;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use tower_stampede::{Cache, Http};

const POLL_EVERY: Duration = Duration::from_millis(100);
const PRUNE_EVERY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);

/// Beyond this many tags at once, everything is invalidated instead.
const MOST_TAGS: usize = 10_000;

/// A transaction can draw a low serial number and commit late, so "above the last number that I saw" would miss it. The
/// position is a snapshot instead: the new rows are those that this statement sees and the last one could not.
/// The last condition leaves out rows restored from another server's dump, which would be new at every poll.
const READ: &str = "
    SELECT pg_current_snapshot()::text, ARRAY(
        SELECT DISTINCT tag FROM outbox
        WHERE xid >= pg_snapshot_xmin($1::text::pg_snapshot)
          AND NOT pg_visible_in_snapshot(xid, $1::text::pg_snapshot)
          AND xid < pg_snapshot_xmax(pg_current_snapshot())
        LIMIT $2)";

const PRUNE: &str = "
    DELETE FROM outbox WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM outbox
        WHERE pg_visible_in_snapshot(xid, $1::text::pg_snapshot) AND created < now() - make_interval(secs => $2)
        LIMIT 100000 FOR UPDATE SKIP LOCKED))";

/// The snapshot that sees no row.
const BEGINNING: &str = "1:1:";

pub struct Outbox {
    pool: Pool,
    cache: Cache<Http>,
    keep_seconds: u32,
    /// Every row that this snapshot sees has been invalidated on this node.
    seen: String,
    pruned_at: Instant,
}

impl Outbox {
    pub fn new(pool: Pool, cache: &Cache<Http>, keep_seconds: u32) -> Self {
        Self { pool, cache: cache.clone(), keep_seconds, seen: BEGINNING.into(), pruned_at: Instant::now() }
    }

    pub async fn follow(mut self) {
        let mut failing = false;
        loop {
            sleep(POLL_EVERY).await;
            let polled = timeout(PATIENCE, async {
                self.catch_up().await?;
                self.prune().await
            })
            .await;
            if polled.is_err() {
                // The connection may never answer again.
                self.pool.retain(|_, _| false);
            }
            match (polled.context("the database is silent").flatten(), failing) {
                (Err(error), false) => tracing::warn!("changes are not reaching the cache: {error:#}"),
                (Ok(()), true) => tracing::info!("changes are reaching the cache again"),
                _ => continue,
            }
            failing = !failing;
        }
    }

    pub async fn catch_up(&mut self) -> Result<()> {
        let client = self.pool.get().await.context("cannot reach the database")?;
        let read = client.prepare_cached(READ).await.context("cannot read the outbox")?;
        let row = client.query_one(&read, &[&self.seen, &(MOST_TAGS as i64)]).await?;
        let tags: Vec<&str> = row.get(1);
        // An invalidation holds on this node once it is called, and goes to Redis whether or not it is awaited.
        if tags.len() == MOST_TAGS || tags.contains(&"*") {
            drop(self.cache.invalidate_all());
        } else {
            tags.into_iter().for_each(|tag| drop(self.cache.invalidate_tag(tag)));
        }
        self.seen = row.get(0);
        Ok(())
    }

    /// Until Redis has an invalidation, its row is all that would tell a new node not to trust Redis's copy of the page.
    async fn prune(&mut self) -> Result<()> {
        if self.pruned_at.elapsed() < PRUNE_EVERY {
            return Ok(());
        }
        self.pruned_at = Instant::now();
        if self.cache.stats().redis.is_none_or(|redis| redis.connected && redis.pending_invalidations == 0) {
            self.pool.get().await?.execute(PRUNE, &[&self.seen, &f64::from(self.keep_seconds)]).await?;
        }
        Ok(())
    }
}
