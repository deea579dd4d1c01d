//! A reqwest client behind the five layers, against a server that it starts itself.
//!
//! `cargo run --features reqwest --example reqwest_client`

use anyhow::Result;
use axum::{Router, extract::Path, http::StatusCode, routing::get};
use futures_util::future::join_all;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};
use tokio::{net::TcpListener, time::sleep};
use tower_stampede::{Cache, StampedeLayer, StampedeMiddleware};

static CALLS: AtomicUsize = AtomicUsize::new(0);
static IS_DOWN: AtomicBool = AtomicBool::new(false);

async fn rate(Path(currency): Path<String>) -> Result<&'static str, StatusCode> {
    CALLS.fetch_add(1, Relaxed);
    sleep(Duration::from_millis(50)).await;
    match &*currency {
        _ if IS_DOWN.load(Relaxed) => Err(StatusCode::SERVICE_UNAVAILABLE),
        "EUR" => Ok("1.08"),
        _ => Err(StatusCode::NOT_FOUND),
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let rates = format!("http://{}/rates", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().route("/rates/{currency}", get(rate))).into_future());

    let (cache, http) = (Cache::http("rates").build(), reqwest::Client::builder().no_proxy().build()?);
    let stampede = StampedeLayer::new(&cache, Duration::from_secs(1))
        .stale_if_error(Duration::from_secs(600))
        .limit(|limit| limit.max(20).queue(0));
    let client = ClientBuilder::new(http.clone()).with(StampedeMiddleware::new(stampede, http)).build();

    crowd("a cold key", &client, |_| format!("{rates}/EUR")).await;
    crowd("the same key", &client, |_| format!("{rates}/EUR")).await;
    crowd("an absent key", &client, |_| format!("{rates}/XXX")).await;
    crowd("the same absent key", &client, |_| format!("{rates}/XXX")).await;
    IS_DOWN.store(true, Relaxed);
    sleep(Duration::from_secs(1)).await;
    crowd("an expired key, while the server is down", &client, |_| format!("{rates}/EUR")).await;
    crowd("100 keys, while it is down", &client, |n| format!("{rates}/{n}")).await;
    crowd("the same 100 keys", &client, |n| format!("{rates}/{n}")).await;
    Ok(())
}

/// Sends 100 requests at once, and prints how they ended.
async fn crowd(title: &str, client: &ClientWithMiddleware, url: impl Fn(usize) -> String) {
    let mut endings = BTreeMap::<_, usize>::new();
    for answer in join_all((0..100).map(|n| client.get(url(n)).send())).await {
        let ending = match answer {
            Ok(response) => {
                format!("{} {:?}", response.status().as_u16(), response.headers()["cache-status"])
            }
            Err(error) => error.to_string(),
        };
        *endings.entry(ending).or_default() += 1;
    }
    println!("{title}: {} call(s) of the server", CALLS.swap(0, Relaxed));
    endings.iter().for_each(|(ending, count)| println!("  {count:>3} x {ending}"));
}
