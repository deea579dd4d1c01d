//! Hits over loopback. wrk gets half of the cores' worth of threads, and each server the other half.

use super::proxies::Proxy;
use crate::cases::{OURS, http::cached};
use anyhow::{Context, Result, ensure};
use axum::{Router, body::Body, serve::ListenerExt};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use std::{fs, net::SocketAddr, path::Path, process::Command};
use tokio::{net::TcpListener, runtime::Runtime};
use yardstick::{
    backend::Loads,
    cells,
    keys::Keys,
    measure::block_on,
    others::http::axum_response_cache,
    page::Pages,
    rounds::{interleave, median, ratio},
    table::{Table, target},
};

const ROUNDS: usize = 9;
const CONNECTIONS_PER_THREAD: usize = 32;
const PAGES: usize = 10_000;

struct Server {
    name: &'static str,
    address: SocketAddr,
    /// A backend that no timed request may reach.
    spared: Option<Loads>,
}

pub fn run() -> Result<bool> {
    super::script("install-proxies")?;
    let threads = (std::thread::available_parallelism()?.get() / 2).max(1);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let (pages, loads) = (Pages::new(PAGES, 1024), Loads::default());
    let origin = serve(&runtime, || pages.router(loads))?;
    let (nginx, varnish) = (Proxy::nginx(origin, threads)?, Proxy::varnish(origin)?);
    let cache = |name, address| Server { name, address, spared: Some(loads) };
    let servers = [
        Server { name: "Axum", address: serve(&runtime, || pages.router(Loads::default()))?, spared: None },
        cache(OURS, serve(&runtime, || cached(pages.router(loads)))?),
        cache("axum-response-cache", serve(&runtime, || axum_response_cache(pages.router(loads)))?),
        cache("nginx", nginx.port.addr()),
        cache("Varnish", varnish.port.addr()),
    ];
    for server in &servers[1..] {
        block_on(server.fill(pages)).context(server.name)?;
    }

    let dir = tempfile::tempdir()?;
    fs::write(dir.path().join("wrk.lua"), include_str!("wrk.lua"))?;
    let mut table = Table::new(&[
        "Share of bare Axum's rate",
        "Axum, thousands a second",
        "Ours",
        "axum-response-cache",
        "nginx",
        "Varnish",
    ]);
    for (load, keys) in Keys::standard() {
        let paths: String = (0..1 << 16).map(|number| format!("/products/{}\n", keys.at(number))).collect();
        fs::write(dir.path().join("paths"), paths)?;
        let rates =
            interleave(&servers, ROUNDS, |server| server.rate(dir.path(), threads).context(server.name));
        let rates: Vec<Vec<f64>> = rates.into_iter().map(Result::from_iter).collect::<Result<_>>()?;
        let bare = median(rates[0].iter().copied()) / 1e3;
        let [ours, layer, nginx, varnish] = [1, 2, 3, 4].map(|server| ratio(&rates[server], &rates[0]));
        table.row(
            cells!["{load}", "{bare:.0}", "{ours:.2}", "{layer:.2}", "{nginx:.2}", "{varnish:.2}"],
            target("0.97", ours >= 0.97),
        );
    }
    runtime.shutdown_background();
    Ok(table.finish())
}

fn serve(runtime: &Runtime, app: impl FnOnce() -> Router) -> Result<SocketAddr> {
    let _context = runtime.enter();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).expect("a TCP socket"));
    runtime.spawn(axum::serve(listener, app()).into_future());
    Ok(address)
}

impl Server {
    async fn fill(&self, pages: &Pages) -> Result<()> {
        let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
        for key in 0..PAGES {
            pages.read(client.get(format!("http://{}/products/{key}", self.address).parse()?).await?).await;
        }
        Ok(())
    }

    /// The requests that it answers in a second.
    fn rate(&self, dir: &Path, threads: usize) -> Result<f64> {
        let loads = self.spared.map(Loads::count);
        let output = Command::new("wrk")
            .args([format!("-t{threads}"), format!("-c{}", threads * CONNECTIONS_PER_THREAD)])
            .args(["-d1s", "-swrk.lua", &format!("http://{}", self.address), "--", "paths"])
            .current_dir(dir)
            .output()?;
        ensure!(output.status.success(), "wrk failed: {}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8(output.stdout)?;
        let totals: Vec<f64> = text.lines().last().unwrap_or("").split(' ').flat_map(str::parse).collect();
        let [requests, micros, errors] =
            totals.try_into().ok().with_context(|| format!("wrk said: {text}"))?;
        ensure!(errors == 0.0, "requests failed: {text}");
        ensure!(self.spared.map(Loads::count) == loads, "it missed where it should hit");
        Ok(requests / micros * 1e6)
    }
}
