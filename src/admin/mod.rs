//! HTTP routes for an incident.

mod caches;
mod handlers;

use self::caches::AnyCache;
use crate::{
    Cache, CircuitBreakerLayer, ConcurrencyLimitLayer, Head,
    error::{ConfigError, or_panic, require},
    layer::{breaker::Circuits, limit::Limiter},
    protocol::{caching::Storage, message::fields},
};
use axum::Router;
use http::header;
use std::{collections::BTreeMap, fmt, sync::Arc};

type Check = Box<dyn Fn(Head<'_>) -> bool + Send + Sync>;

/// Routes that show and change caches, limits and breakers while the program runs. They answer in JSON, and never
/// with a stored body or a credential.
///
/// ```
/// # use {axum::{Router, routing::get}, std::time::Duration, tower_stampede::{Admin, Cache, StampedeLayer}};
/// # let token = "from the environment";
/// let pages = Cache::http("pages").build();
/// let stampede = StampedeLayer::new(&pages, Duration::from_secs(60));
/// let admin = Admin::new(token).cache(&pages).limit(stampede.limit_layer()).breaker(stampede.breaker_layer());
///
/// let app: Router = Router::new()
///     .route("/products", get(async || "[]"))
///     .route_layer(stampede)
///     .nest("/_cache", admin.router()); // After the layer, so that an open circuit does not lock you out.
/// ```
///
/// | Request | Effect |
/// |---|---|
/// | `GET /` | The state of everything |
/// | `POST /caches/{name}/purge?path=/products/42`, `?tag=sale` or `?all=true` | Invalidates, on every node |
/// | `GET /caches/{name}/explain?url=/products/42` | What this request would find at that URL, and the path's entries |
/// | `POST /caches/{name}/off`, `/on` | [Switches the cache](Cache::set_enabled) on this node |
/// | `POST /limits/{name}/8`, `/auto` | [Forces the limit](ConcurrencyLimitLayer::force) on this node, or releases it |
/// | `POST /breakers/{name}/open`, `/closed`, `/auto` | [Forces](CircuitBreakerLayer::force) every circuit on this node, or with `?circuit=` one |
#[must_use]
pub struct Admin {
    check: Check,
    caches: BTreeMap<String, Arc<dyn AnyCache>>,
    limits: BTreeMap<String, Arc<Limiter>>,
    breakers: BTreeMap<String, Arc<Circuits>>,
}

impl Admin {
    /// Lets in the requests that have `Authorization: Bearer` and this token. Spaces and line ends around it do not count.
    ///
    /// # Panics
    /// If the token is empty.
    #[track_caller]
    pub fn new(bearer_token: impl AsRef<str>) -> Self {
        let token = bearer_token.as_ref().trim();
        or_panic(require(!token.is_empty(), "bearer_token", "must not be empty"));
        // Two of these hashes are compared in constant time.
        let expected = blake3::hash(token.as_bytes());
        Self::with_check(move |head| {
            let credentials = fields::single(head.headers, header::AUTHORIZATION);
            credentials.and_then(|credentials| credentials.split_at_checked("bearer ".len())).is_some_and(
                |(scheme, token)| {
                    scheme.eq_ignore_ascii_case(b"bearer ") && blake3::hash(token.trim_ascii()) == expected
                },
            )
        })
    }

    /// Lets in the requests for which `is_allowed` holds, such as those that an outer layer has given an operator's role.
    ///
    /// ```
    /// # use {axum::Router, tower_stampede::Admin};
    /// #[derive(Clone)]
    /// struct Operator; // From the authentication outside these routes.
    ///
    /// let routes: Router = Admin::with_check(|head| head.extensions.get::<Operator>().is_some()).router();
    /// ```
    pub fn with_check(is_allowed: impl Fn(Head<'_>) -> bool + Send + Sync + 'static) -> Self {
        Self {
            check: Box::new(is_allowed),
            caches: BTreeMap::new(),
            limits: BTreeMap::new(),
            breakers: BTreeMap::new(),
        }
    }

    /// Adds a cache, under its name.
    ///
    /// # Panics
    /// If a cache of that name has been added.
    #[track_caller]
    pub fn cache<P: Storage>(mut self, cache: &Cache<P>) -> Self {
        or_panic(add(&mut self.caches, "cache", &cache.0.name, Arc::new(cache.clone())));
        self
    }

    /// Adds a limit, under its name. Give it its settings first, since a change makes another limit.
    ///
    /// # Panics
    /// If a limit of that name has been added.
    #[track_caller]
    pub fn limit<P, F>(mut self, limit: &ConcurrencyLimitLayer<P, F>) -> Self {
        or_panic(add(&mut self.limits, "limit", &limit.limiter.settings.name, limit.limiter.clone()));
        self
    }

    /// Adds a breaker, under its name. Give it its settings first, since a change makes another breaker.
    ///
    /// # Panics
    /// If a breaker of that name has been added.
    #[track_caller]
    pub fn breaker<P, F>(mut self, breaker: &CircuitBreakerLayer<P, F>) -> Self {
        or_panic(add(
            &mut self.breakers,
            "breaker",
            &breaker.circuits.settings().name,
            breaker.circuits.clone(),
        ));
        self
    }

    /// The routes, behind the check. Mount them outside the layers that they control.
    pub fn router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        handlers::router(Arc::new(self))
    }
}

fn add<T>(all: &mut BTreeMap<String, T>, kind: &'static str, name: &str, item: T) -> Result<(), ConfigError> {
    let is_new = all.insert(name.into(), item).is_none();
    require(is_new, kind, &format!("one with the name {name:?} has been added already; give each its own"))
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin")
            .field("caches", &self.caches.keys())
            .field("limits", &self.limits.keys())
            .field("breakers", &self.breakers.keys())
            .finish_non_exhaustive()
    }
}
