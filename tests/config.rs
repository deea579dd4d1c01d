//! Settings from a file.

use serde::{Deserialize, Serialize};
use std::{io, time::Duration};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{
    BreakerConfig, Cache, CacheConfig, CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer, Error,
    Lifetime, LimitConfig, Values,
};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Settings {
    lifetime: Option<Lifetime>,
    cache: CacheConfig,
    breaker: BreakerConfig,
    limit: LimitConfig,
}

fn read(text: &str) -> Settings {
    toml::from_str(text).unwrap()
}

#[test]
fn a_lifetime_is_a_duration_or_a_table() {
    for text in ["90s", "1m 30s", "1m30s", " 90 seconds "] {
        assert_eq!(read(&format!("lifetime = {text:?}")).lifetime, Some(Lifetime::new(secs(90))), "{text}");
    }
    let table = r#"lifetime = { ttl = "1m", stale_while_revalidate = "2s", stale_if_error = "3s", absent_for = "4s", soft_timeout = "5s", jitter = 0, early_refresh = 2, refresh_ahead = 6 }"#;
    let by_hand = Lifetime::new(secs(60))
        .stale_while_revalidate(secs(2))
        .stale_if_error(secs(3))
        .absent_for(secs(4))
        .soft_timeout(secs(5))
        .jitter(0.0)
        .early_refresh(2.0)
        .refresh_ahead(6);
    assert_eq!(read(table).lifetime, Some(by_hand));
}

#[test]
fn what_is_written_is_read_back() {
    let settings = read(
        r#"
        lifetime = { ttl = "1500ms", stale_if_error = "1h" }
        cache = { max_bytes = 123456789, max_body = "1 MiB", load_timeout = "2s" }
        breaker = { failure_rate = { rate = 0.25, calls = 20 } }
        limit = { adaptive = { min = 2, max = 9 }, rate = { calls = 5, per = "1s" } }
        "#,
    );
    assert_eq!(read(&toml::to_string(&settings).unwrap()), settings);
    assert_eq!(
        serde_json::from_value::<Settings>(serde_json::to_value(&settings).unwrap()).unwrap(),
        settings
    );
}

#[test]
fn a_bad_setting_is_an_error_that_names_its_field_in_any_format() {
    let cases = [
        (r#"lifetime = "soon""#, "lifetime"),
        (r#"lifetime = 30"#, "lifetime"),
        (r#"lifetime = { stale_if_error = "1s" }"#, "ttl"),
        (r#"lifetime = { ttl = "30" }"#, "`ttl`"),
        (r#"lifetime = { ttl = "1s", jitter = 10 }"#, "`jitter`"),
        (r#"lifetime = { ttl = "1s", early_refresh = -1 }"#, "`early_refresh`"),
        (r#"lifetime = { ttl = "1s", stale_on_error = "1s" }"#, "`stale_on_error`"),
        (r#"cache = { load_timeout = "0s" }"#, "`load_timeout`"),
        (r#"cache = { load_timeout = 30 }"#, "`load_timeout`"),
        (r#"cache = { max_entries = -1 }"#, "`max_entries`"),
        (r#"cache = { max_entries = 1, max_bytes = 1 }"#, "`max_bytes`"),
        (r#"cache = { max_body = "2 GiB" }"#, "`max_body`"),
        (r#"cache = { max_bytes = "lots" }"#, "`max_bytes`"),
        (r#"breaker = { probes = 0 }"#, "`probes`"),
        (r#"breaker = { cooldown = "-5s" }"#, "`cooldown`"),
        (r#"breaker = { failure_rate = 0.5 }"#, "`failure_rate`"),
        (r#"breaker = { failure_rate = { rate = 50, calls = 100 } }"#, "`failure_rate`"),
        (r#"limit = { max = 0 }"#, "`max`"),
        (r#"limit = { max = 4, adaptive = { min = 1, max = 2 } }"#, "`adaptive`"),
        (r#"limit = { adaptive = { min = 9, max = 2 } }"#, "`adaptive`"),
        (r#"limit = { rate = { calls = 1, per = "x" } }"#, "`rate.per`"),
    ];
    for (text, field) in cases {
        let json = serde_json::to_string(&toml::from_str::<toml::Table>(text).unwrap()).unwrap();
        let in_toml = toml::from_str::<Settings>(text).unwrap_err().message().to_owned();
        let in_json = serde_json::from_str::<Settings>(&json).unwrap_err().to_string();
        assert!(in_toml.contains(field) && in_json.contains(field), "{text}\n{in_toml}\n{in_json}");
    }
}

#[test]
fn a_keyed_cache_refuses_what_only_http_has() {
    let config = read("cache = { max_bytes = 1000 }").cache;
    assert_eq!(Cache::<Values<u8, u8>>::values("rows").config(&config).unwrap_err().setting(), "max_bytes");
}

#[tokio::test(start_paused = true)]
async fn the_settings_take_effect_and_leave_the_others_alone() {
    let settings = read(
        r#"
        cache = { load_timeout = "2s" }
        breaker = { consecutive_failures = 1, cooldown = "1m" }
        limit = { queue = 0 }
        "#,
    );
    let hang = || std::future::pending::<io::Result<u8>>();
    let cache = Cache::values("rows").config(&settings.cache).unwrap().build();
    let began = tokio::time::Instant::now();
    assert!(matches!(cache.get_or_load(1, secs(1), hang).await, Err(Error::Timeout)));
    assert_eq!(began.elapsed(), secs(2));

    let breaker = CircuitBreakerLayer::plain().config(&settings.breaker);
    breaker
        .layer(service_fn(async |()| Err::<(), _>(io::Error::other("down"))))
        .oneshot(())
        .await
        .unwrap_err();
    tokio::time::sleep(secs(59)).await;
    assert_eq!(breaker.state(), CircuitState::Open);

    let limited =
        ConcurrencyLimitLayer::plain().max(1).config(&settings.limit).layer(service_fn(move |()| hang()));
    tokio::spawn(limited.clone().oneshot(()));
    tokio::task::yield_now().await;
    let began = tokio::time::Instant::now();
    assert!(matches!(limited.oneshot(()).await, Err(Error::Shed)) && began.elapsed().is_zero());
}

#[test]
fn stats_serialize_with_plain_numbers() {
    let stats = serde_json::to_value(Cache::http("pages").build().stats()).unwrap();
    assert_eq!(
        (&stats["memory_hits"], &stats["waited_seconds"], &stats["enabled"]),
        (&0.into(), &0.0.into(), &true.into())
    );
}
