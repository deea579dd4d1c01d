//! A repository that holds its caches in fields, and its pool behind one limit.
//!
//! `cargo run --example repository`, and `cargo test --example repository`

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tower_stampede::{Cache, ConcurrencyLimitLayer, Values};

const POOL_SIZE: usize = 4;
const LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
struct User {
    name: String,
    is_active: bool,
}

#[derive(Clone)]
struct Users {
    pool: Pool,
    by_id: Cache<Values<u64, Option<User>>>,
    ids_by_name: Cache<Values<String, Option<u64>>>,
}

impl Users {
    fn new(pool: Pool) -> Self {
        // `.redis_link(&link)` on each cache would share it with other nodes.
        let database = ConcurrencyLimitLayer::plain().name("database").max(POOL_SIZE);
        Self {
            pool,
            by_id: Cache::values("users").none_is_absent().limit(database.clone()).build(),
            ids_by_name: Cache::values("user-ids").none_is_absent().limit(database).build(),
        }
    }

    async fn find(&self, id: u64) -> Result<Option<User>> {
        let pool = self.pool.clone();
        let load = async move || pool.query(|rows| rows.get(&id).cloned()).await;
        self.by_id.get_or_load(id, LIFETIME, load).await.with_context(|| format!("cannot read user {id}"))
    }

    async fn find_by_name(&self, name: &str) -> Result<Option<User>> {
        let pool = self.pool.clone();
        let load = async move |name: String| {
            pool.query(|rows| rows.iter().find(|(_, user)| user.name == name).map(|(id, _)| *id)).await
        };
        match self.ids_by_name.get_or_load_ref(name, LIFETIME, load).await? {
            Some(id) => self.find(id).await,
            None => Ok(None),
        }
    }

    /// A write that fails may still have been committed, so it invalidates too.
    async fn deactivate(&self, ids: &[u64]) -> Result<()> {
        let update =
            |rows: &mut Rows| rows.iter_mut().for_each(|(id, user)| user.is_active &= !ids.contains(id));
        let written = self.pool.query(update).await;
        self.by_id.invalidate_many(ids).await;
        written
    }
}

type Rows = BTreeMap<u64, User>;

/// It stands for a pool of connections, such as sqlx's.
#[derive(Clone)]
struct Pool {
    rows: Arc<Mutex<Rows>>,
    queries: Arc<AtomicUsize>,
}

impl Pool {
    fn with_users(count: u64) -> Self {
        let rows = (1..=count).map(|id| (id, User { name: format!("user{id}"), is_active: true })).collect();
        Self { rows: Arc::new(Mutex::new(rows)), queries: Arc::default() }
    }

    async fn query<T>(&self, statement: impl FnOnce(&mut Rows) -> T) -> Result<T> {
        self.queries.fetch_add(1, Relaxed);
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok(statement(&mut self.rows.lock()))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let users = Users::new(Pool::with_users(10));
    try_join_all((0..500).map(|_| users.find_by_name("user7"))).await?;
    println!("500 lookups by name made {} queries", users.pool.queries.load(Relaxed));

    users.deactivate(&[7, 8]).await?;
    println!("after the write, the cache has {:?}", users.by_id.get(&7).await);
    println!("and a lookup finds {:?}", users.find(7).await?);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_write_costs_only_its_own_rows() -> Result<()> {
    let users = Users::new(Pool::with_users(2));
    let active = async || -> Result<Vec<_>> {
        let found = try_join_all([1, 2, 3].map(|id| users.find(id))).await?;
        Ok(found.into_iter().map(|user| Some(user?.is_active)).collect())
    };
    assert_eq!(active().await?, [Some(true), Some(true), None]);
    users.deactivate(&[2]).await?;
    assert_eq!(active().await?, [Some(true), Some(false), None]);
    assert_eq!(users.pool.queries.load(Relaxed), 3 + 1 + 1);
    Ok(())
}
