//! How the shop caches, from `shop.toml` and the environment.

use anyhow::{Context, Result};
use config::{Environment, File, FileFormat};
use serde::Deserialize;
use std::path::Path;
use tower_stampede::{BreakerConfig, CacheConfig, Lifetime, LimitConfig};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub lifetime: Lifetime,
    pub listing_lifetime: Lifetime,
    #[serde(default)]
    pub cache: CacheConfig,
    #[serde(default)]
    pub breaker: BreakerConfig,
    #[serde(default)]
    pub limit: LimitConfig,
}

impl Config {
    /// A variable such as `SHOP__CACHE__MAX_ENTRIES` overrides the file.
    pub fn read(file: Option<&Path>) -> Result<Self> {
        let sources = match file {
            Some(file) => config::Config::builder().add_source(File::from(file).format(FileFormat::Toml)),
            None => config::Config::builder()
                .add_source(File::from_str(include_str!("../shop.toml"), FileFormat::Toml)),
        };
        let sources = sources.add_source(Environment::with_prefix("SHOP").separator("__"));
        sources.build().and_then(config::Config::try_deserialize).context("cannot read the configuration")
    }
}
