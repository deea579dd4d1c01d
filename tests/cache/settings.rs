//! A bad setting gets an error that names it.

use crate::source::*;
use std::time::Duration;
use tower_stampede::{Cache, SwrLayer};

#[test]
fn a_bad_setting_of_a_cache_is_named() {
    let bad = [
        ("name", Cache::values(" ")),
        ("load_timeout", rows().load_timeout(Duration::ZERO)),
        ("slots", rows().slots(0)),
        ("invalidate_again_after", rows().invalidate_again_after(Duration::ZERO)),
        ("snapshot", rows().snapshot(std::env::temp_dir())),
        #[cfg(feature = "redis")]
        ("redis_budget", rows().redis_budget(Duration::ZERO)),
        #[cfg(feature = "redis")]
        ("redis", rows().redis("redis://127.0.0.1:1").unwrap()),
    ];
    for (setting, builder) in bad {
        let error = builder.try_build().unwrap_err();
        assert!(error.setting() == setting && error.to_string().contains(setting), "{setting}: {error}");
    }
}

#[test]
#[should_panic(expected = "invalid `jitter`")]
fn a_bad_setting_of_a_layer_is_named() {
    let _ = SwrLayer::new(&paused(), MINUTE).jitter(f64::NAN);
}

#[cfg(feature = "redis")]
#[test]
fn a_bad_url_is_explained_without_its_password() {
    let bad = [
        ("", "must begin with"),
        ("localhost:6379", "must begin with"),
        ("http://:hunter2@localhost", "must begin with"),
        ("redis://:hunter2@", "host"),
        ("redis://:hunter2@localhost:port", "port"),
        ("redis://:hunter2@localhost/first", "database"),
        ("redis://user:12#hunter2@localhost", "percent-encoded"),
        ("redis://localhost?db=3&password=hunter2", "no options"),
        ("redis://:hunter2@one,two", "several hosts"),
        #[cfg(feature = "sentinel")]
        ("redis+sentinel://:hunter2@localhost", "name the service"),
        #[cfg(feature = "sentinel")]
        ("redis+sentinel://localhost/main?pasword=hunter2", "sentinel_password"),
        #[cfg(feature = "cluster")]
        ("redis+cluster://:hunter2@localhost/3", "database 0"),
        #[cfg(not(feature = "tls"))]
        ("rediss://:hunter2@localhost", "`tls` feature"),
    ];
    for (url, cause) in bad {
        let error = rows().redis(url).unwrap_err();
        let said = format!("{error} {error:?}");
        assert!(
            said.contains("redis URL") && said.contains(cause) && !said.contains("hunter2"),
            "{url}: {said}"
        );
    }
}

#[cfg(feature = "redis")]
#[test]
fn debug_shows_no_password() {
    let urls = [
        " redis://user:hunter2@[::1]:6379/2\n",
        "unix:///run/redis.sock?pass=hunter2",
        #[cfg(feature = "sentinel")]
        "redis+sentinel://:hunter2@one, two:26380/main/1?sentinel_password=hunter2",
        #[cfg(feature = "cluster")]
        "redis+cluster://:hunter2@one:7000,two:7001",
    ];
    for url in urls {
        let builder = tower_stampede::RedisLink::builder(url).unwrap();
        let shown = format!("{builder:?}");
        let link = builder.build().unwrap();
        let shown = format!("{shown} {link:?} {:?}", rows().redis_link(&link));
        assert!(shown.contains("RedisLink(") && !shown.contains("hunter2"), "{shown}");
    }
}
