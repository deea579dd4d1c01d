//! HTTP caches that keep their entries in Redis, and a bare GET.

use super::http::{hitbox, tower_http_cache};
use crate::{backend::Loads, crowd::Reader, keys::Keys, measure::block_on, page::Pages};
use anyhow::Result;
use hitbox_backend::format::RkyvFormat;
use hitbox_redis::ConnectionMode;
use redis::{AsyncTypedCommands, Client, IntoConnectionInfo, io::tcp::TcpSettings};
use tower_http_cache::backend::redis::RedisBackend;

/// hitbox, tower-http-cache and the bare GET, each on a connection of its own.
pub fn readers(url: &str, keys: Keys, pages: &'static Pages) -> Result<[Reader; 3]> {
    let nodelay = TcpSettings::default().set_nodelay(true);
    let client = Client::open(url.into_connection_info()?.set_tcp_settings(nodelay))?;
    let manager = block_on(client.get_connection_manager())?;
    let store = hitbox_redis::RedisBackend::builder().connection(ConnectionMode::single(url));
    let store = store.value_format(RkyvFormat::new()).build()?;
    Ok([
        Reader::of_site("hitbox-redis", keys, pages, |loads| hitbox(store, pages, loads)),
        Reader::of_site("tower-http-cache", keys, pages, |loads| {
            tower_http_cache(RedisBackend::new(manager), pages, loads)
        }),
        bare_get(&client, keys, pages)?,
    ])
}

/// Fetches the body alone, and decodes nothing.
fn bare_get(client: &Client, keys: Keys, pages: &'static Pages) -> Result<Reader> {
    let mut connection = block_on(client.get_multiplexed_async_connection())?;
    for key in 0..keys.count {
        block_on(connection.set(key, pages.body()))?;
    }
    Ok(Reader::new("bare GET", keys, Loads::default(), move |key| {
        let mut connection = connection.clone();
        async move {
            let body: Vec<u8> =
                redis::cmd("GET").arg(key).query_async(&mut connection).await.expect("a reply");
            assert_eq!(body.len(), pages.body().len());
        }
    }))
}
