//! Two nodes, a real Redis and a real PostgreSQL, changed from `psql`.
//!
//! They may install PostgreSQL, so they run only when asked: `cargo test -p postgres_shop -- --ignored`.

use anyhow::{Result, ensure};
use reqwest::{
    Method,
    blocking::{Client, RequestBuilder},
};
use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::{Duration, Instant},
};
use tempfile::TempDir;
use testkit::{Link, Port, Process, Proxy, Redis, wait_until};

const PROMISE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(300);

struct Shop {
    nodes: Vec<(Process, Port)>,
    postgres: Option<Process>,
    folder: TempDir,
    /// Between the nodes and Redis.
    network: Proxy,
    _redis: Redis,
    http: Client,
}

impl Shop {
    fn start() -> Result<Self> {
        let (redis, folder) = (Redis::start()?, TempDir::new()?);
        let (network, http) = (Proxy::start(redis.addr())?, Client::builder().no_proxy().build()?);
        let mut shop = Self { nodes: Vec::new(), postgres: None, folder, network, _redis: redis, http };
        shop.start_postgres()?;
        shop.sql(include_str!("../schema.sql"))?;
        shop.start_nodes()?;
        Ok(shop)
    }

    fn script(&self, verb: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/postgres.sh"));
        command.arg(verb).arg(self.folder.path());
        command
    }

    fn start_postgres(&mut self) -> Result<()> {
        let mut postgres = Process::spawn(self.script("start").stdout(Stdio::null()))?;
        wait_until("PostgreSQL", PATIENCE, || {
            ensure!(postgres.exit_status()?.is_none(), "postgres.sh has ended");
            Ok(self.sql("SELECT 1").is_ok())
        })?;
        self.postgres = Some(postgres);
        Ok(())
    }

    fn stop_postgres(&mut self) {
        // On SIGTERM it would wait for its clients to leave. SIGINT does not.
        if let Some(postgres) = self.postgres.take() {
            let _ = Command::new("sh").args(["-c", &format!("kill -INT {}", postgres.id())]).status();
            postgres.terminate(Duration::from_secs(30));
        }
    }

    fn start_nodes(&mut self) -> Result<()> {
        for node in 0..2 {
            let (port, mut command) = (Port::reserve()?, Command::new(env!("CARGO_BIN_EXE_postgres_shop")));
            command
                .args(["--port", &port.number().to_string(), "--redis-url", &self.network.url()])
                .env("SHOP__CACHE__REDIS_BUDGET", "5s")
                .args(["--admin-token", "operator"])
                .args(["--api-token", "secret", "--outbox-seconds", "1", "--database-url"])
                .arg(format!("host={} user=shop dbname=postgres", self.folder.path().display()));
            self.nodes.push((Process::spawn(command.stdout(Stdio::null()))?, port));
            wait_until("a node", PATIENCE, || {
                ensure!(self.nodes[node].0.exit_status()?.is_none(), "the node has ended");
                Ok(self.request(node, Method::GET, "/ready").send().is_ok())
            })?;
        }
        Ok(())
    }

    fn sql(&self, sql: &str) -> Result<String> {
        let output = self.script("psql").args(["-At", "--command", sql]).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    fn request(&self, node: usize, method: Method, path: &str) -> RequestBuilder {
        self.http
            .request(method, format!("http://{}{path}", self.nodes[node].1.addr()))
            .header("host", "shop.test")
    }

    /// The status, `Cache-Status` and body.
    fn get(&self, node: usize, path: &str) -> Result<String> {
        let response = self.request(node, Method::GET, path).bearer_auth("secret").send()?;
        let head = format!("{} {:?}", response.status(), response.headers()["cache-status"]);
        Ok(format!("{head} {}", response.text()?))
    }

    /// Waits for both nodes to show `text`.
    fn shows(&self, path: &str, text: &str, limit: Duration) -> Result<()> {
        let shown = || Ok([self.get(0, path)?, self.get(1, path)?].iter().all(|page| page.contains(text)));
        wait_until(&format!("{path} to show {text}"), limit, shown)
    }

    fn cache(&self, path: &str) -> Result<()> {
        self.shows(path, "hit; detail=memory", Duration::from_secs(10))
    }

    /// The time counts from before `psql` starts.
    fn change(&self, sql: &str, path: &str, text: &str) -> Result<()> {
        self.cache(path)?;
        ensure!(!self.get(0, path)?.contains(text), "{path} shows {text} already");
        let start = Instant::now();
        self.sql(sql)?;
        self.shows(path, text, PROMISE)?;
        println!("{:>4} ms  {sql}", start.elapsed().as_millis());
        ensure!(start.elapsed() < PROMISE, "{sql} took {:?} to show", start.elapsed());
        Ok(())
    }

    fn outbox_empties(&self) -> Result<()> {
        wait_until("pruning", Duration::from_secs(30), || Ok(self.sql("SELECT count(*) FROM outbox")? == "0"))
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        self.nodes.clear();
        self.stop_postgres();
    }
}

fn every_kind_of_change_shows(shop: &Shop) -> Result<()> {
    shop.change("UPDATE products SET cents = 777 WHERE id = 1", "/products/1", r#""cents":777"#)?;
    shop.change("UPDATE categories SET name = 'Teas' WHERE id = 2", "/products/21", "Teas")?;
    shop.change("UPDATE products SET category = 5 WHERE id = 1", "/categories/5", r#""Product 1""#)?;
    shop.change("INSERT INTO products VALUES (5000, 1, 'Kettle', 1)", "/products/5000", "Kettle")?;
    shop.change("DELETE FROM products WHERE id = 2", "/products/2", "404 Not Found")?;
    shop.change("TRUNCATE products", "/products/3", "404 Not Found")
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_change_in_psql_shows_on_two_nodes_within_a_second() -> Result<()> {
    let shop = Shop::start()?;
    every_kind_of_change_shows(&shop)?;
    shop.outbox_empties()
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_change_shows_as_soon_while_redis_is_down() -> Result<()> {
    let shop = Shop::start()?;
    shop.network.set(Link::Refuse);
    every_kind_of_change_shows(&shop)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_flood_of_tags_invalidates_everything_once() -> Result<()> {
    let shop = Shop::start()?;
    shop.sql("INSERT INTO outbox (tag, xid) VALUES ('*', '999999999'); -- as from another server's dump")?;
    shop.cache("/products/1")?;
    shop.sql("ALTER TABLE products DISABLE TRIGGER changed; UPDATE products SET name = 'Bulk'")?;
    std::thread::sleep(Duration::from_millis(300));
    shop.change("INSERT INTO outbox SELECT 'other:' || generate_series(1, 10000)", "/products/1", "Bulk")
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_transaction_that_commits_after_a_later_one_is_not_missed() -> Result<()> {
    let shop = Shop::start()?;
    let mut slow = shop.script("psql").arg("-q").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = (slow.stdin.take().unwrap(), slow.stdout.take().unwrap());
    writeln!(input, "BEGIN; UPDATE products SET name = 'Late' WHERE id = 1;\n\\echo updated")?;
    assert_eq!(BufReader::new(output).lines().next().transpose()?.as_deref(), Some("updated"));

    shop.change("UPDATE products SET name = 'Early' WHERE id = 2", "/products/2", "Early")?;
    shop.outbox_empties()?;
    shop.cache("/products/1")?;
    writeln!(input, "COMMIT;")?;
    drop(input);
    assert!(slow.wait()?.success());
    shop.shows("/products/1", "Late", PROMISE)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_invalidation_outlives_nodes_that_die_before_redis_has_it() -> Result<()> {
    let mut shop = Shop::start()?;
    shop.cache("/products/1")?;
    shop.cache("/products/2")?;
    shop.network.set(Link::Refuse);
    shop.change("UPDATE products SET name = 'New' WHERE id = 1", "/products/1", "New")?;
    // Long enough for the rows to be pruned, if only their age kept them.
    std::thread::sleep(Duration::from_secs(3));
    shop.nodes.clear();

    shop.network.set(Link::Pass);
    shop.start_nodes()?;
    assert!(shop.get(0, "/products/1")?.contains("New"));
    assert!(shop.get(0, "/products/2")?.contains("hit; detail=redis"), "Redis has lost the old pages");
    shop.outbox_empties()
}

#[test]
#[ignore = "needs PostgreSQL"]
fn pages_are_served_while_postgres_restarts_and_changes_show_afterwards() -> Result<()> {
    let mut shop = Shop::start()?;
    shop.cache("/products/1")?;
    shop.stop_postgres();
    assert!(shop.get(0, "/products/1")?.starts_with("200"));
    assert!(shop.get(0, "/products/2")?.starts_with("500"));
    shop.start_postgres()?;
    shop.change("UPDATE products SET name = 'Back' WHERE id = 1", "/products/1", "Back")
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_cached_page_needs_the_token_and_a_write_shows_at_once() -> Result<()> {
    let shop = Shop::start()?;
    shop.cache("/products/1")?;
    let request = |method| shop.request(0, method, "/products/1");
    assert_eq!(request(Method::GET).send()?.status(), 401);
    assert_eq!(request(Method::GET).bearer_auth("wrong").send()?.status(), 401);

    let patch = request(Method::PATCH).bearer_auth("secret").header("content-type", "application/json");
    assert_eq!(patch.body("5").send()?.status(), 204);
    assert!(shop.get(0, "/products/1")?.contains(r#""cents":5,"#));
    Ok(())
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_purge_on_one_node_ends_the_page_on_the_other() -> Result<()> {
    let shop = Shop::start()?;
    shop.sql("ALTER TABLE products DISABLE TRIGGER changed")?;
    for (what, cents) in [("path=/products/1", 701), ("tag=product:1", 702), ("all=true", 703)] {
        shop.cache("/products/1")?;
        shop.sql(&format!("UPDATE products SET cents = {cents} WHERE id = 1"))?;
        let (purge, price) = (
            || shop.request(0, Method::POST, &format!("/_cache/caches/shop/purge?{what}")),
            format!(r#""cents":{cents},"#),
        );
        assert_eq!(purge().bearer_auth("secret").send()?.status(), 401);
        assert!(!shop.get(1, "/products/1")?.contains(&price), "the page was not cached");
        assert!(shop.get(1, "/products/1/price")?.ends_with(&cents.to_string()), "the price was cached");

        assert!(purge().bearer_auth("operator").send()?.text()?.contains(r#""in_redis":true"#));
        wait_until("the other node", PROMISE, || Ok(shop.get(1, "/products/1")?.contains(&price)))?;
    }
    Ok(())
}

#[test]
fn a_bad_setting_ends_the_node_and_is_named() -> Result<()> {
    let mut node = Command::new(env!("CARGO_BIN_EXE_postgres_shop"));
    let ended = node
        .args(["--api-token", "secret", "--database-url", ""])
        .env("SHOP__BREAKER__COOLDOWN", "soon")
        .output()?;
    let error = String::from_utf8(ended.stderr)?;
    assert!(ended.status.code() == Some(1) && error.contains("cooldown"), "{error}");
    Ok(())
}
