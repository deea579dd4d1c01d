//! The pool, and the two metrics by which the harness sees the database's load.

use anyhow::{Context, Result};
use deadpool_postgres::{Manager, Pool, Runtime};
use metrics::{counter, gauge};
use std::time::Duration;
use tokio_postgres::{Config, NoTls, Row, types::ToSql};

pub fn pool(url: &str, size: usize) -> Result<Pool> {
    let config: Config = url.parse().context("invalid database URL")?;
    let pool = Pool::builder(Manager::new(config, NoTls)).max_size(size).runtime(Runtime::Tokio1);
    Ok(pool.create_timeout(Some(Duration::from_secs(2))).build()?)
}

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    delay_ms: u32,
}

impl Database {
    pub fn new(pool: Pool, delay_ms: u32) -> Self {
        Self { pool, delay_ms }
    }

    pub async fn query(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Option<Row>> {
        let _in_flight = InFlight::start();
        let client = self.pool.get().await?;
        if self.delay_ms > 0 {
            let sleep = client.prepare_cached("SELECT pg_sleep($1)").await?;
            client.execute(&sleep, &[&(f64::from(self.delay_ms) / 1000.0)]).await?;
        }
        Ok(client.query_opt(&client.prepare_cached(sql).await?, parameters).await?)
    }
}

/// Counts a query, including any wait for its connection.
struct InFlight;

impl InFlight {
    fn start() -> Self {
        counter!("shop_queries_total").increment(1);
        gauge!("shop_queries_in_flight").increment(1);
        Self
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        gauge!("shop_queries_in_flight").decrement(1);
    }
}
