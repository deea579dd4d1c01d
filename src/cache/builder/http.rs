//! The settings of an HTTP cache.

use super::{CacheBuilder, message::DEFAULT_BYTES};
use crate::{
    Cache, Head, Http, Invalidates,
    protocol::{
        http::{HttpRules, RoutePattern},
        message::{Message, Pattern, UserRule, rules::HeaderRule},
    },
};
use std::{fmt::Display, sync::Arc, time::Duration};

impl Cache<Http> {
    /// A cache for an HTTP server or client. `name` appears in `Cache-Status`, metrics and Redis keys.
    ///
    /// **Authentication goes outside the cache**, since a hit skips everything inside it.
    ///
    /// What fills the cache depends only on its key: the URL, the response's `Vary`, and every request header that is
    /// not known to be harmless. A request with credentials, an unknown cookie or an unknown extension bypasses. A
    /// response that sets a cookie, carries a token or says `private` goes to its own caller only.
    ///
    /// ```
    /// # use tower_stampede::Cache;
    /// let cache = Cache::http("catalog").ignore_query("utm_*").max_bytes(256 << 20).build();
    /// ```
    pub fn http(name: impl Into<String>) -> CacheBuilder<Http> {
        let name = name.into();
        CacheBuilder::new(name.clone(), Http::new(&name)).max_bytes(DEFAULT_BYTES)
    }
}

/// For HTTP.
impl CacheBuilder<Http> {
    /// Says that this request header changes no answer: it stays out of the key, and causes no bypass.
    ///
    /// The name may end in `*`. That covers credentials only if the text before it names one, as in `x-auth-*`.
    /// With [`user_by`](Self::user_by), a request that has a credential and no user still bypasses.
    pub fn ignore_header(self, name: impl AsRef<str>) -> Self {
        self.with_header_rule("ignore_header", name.as_ref(), HeaderRule::Ignore)
    }

    /// Gives each value of this request header its own entry. On `authorization`, that caches for each user.
    pub fn key_header(self, name: impl AsRef<str>) -> Self {
        self.with_header_rule("key_header", name.as_ref(), HeaderRule::Key)
    }

    /// Leaves unknown headers, `Accept` and their like out of the key unless `Vary` names them, as RFC 9111 does.
    /// Credentials still bypass.
    pub fn trust_vary(mut self) -> Self {
        self.protocol.settings().trust_vary = true;
        self
    }

    /// Gives a response that has `Last-Modified` and states no lifetime a tenth of the time that it has gone
    /// unmodified, up to `longest`, in place of the layer's (RFC 9111, section 4.2.2).
    pub fn estimate_lifetimes(mut self, longest: Duration) -> Self {
        self.protocol.rules().longest_estimate = Some(longest);
        self
    }

    /// Leaves this query parameter out of the key. The backend still gets it. The name may end in `*`.
    pub fn ignore_query(mut self, parameter: impl Into<String>) -> Self {
        let name = parameter.into();
        let pattern = Pattern::new(name.trim()).filter(|_| !name.contains(['=', '&', '?']));
        let is_name = pattern.is_some();
        self.protocol.rules().query_rules.get_or_insert_default().ignored.extend(pattern);
        self.check(
            is_name,
            "ignore_query",
            format_args!("{name:?} is not a parameter's name, or the start of one and `*`"),
        )
    }

    /// Gives queries that differ only in the order of their parameters one entry.
    pub fn sort_query(mut self) -> Self {
        self.protocol.rules().query_rules.get_or_insert_default().sorted = true;
        self
    }

    /// Says who makes a request, and gives each user their own entries. `None` or an empty name is an anonymous caller.
    ///
    /// [`store_private`](Self::store_private) and [`Invalidates::OwnEntry`] need it. It lifts no other rule: credentials
    /// and unknown extensions bypass until a setting covers them. A request with an ignored credential or cookie still
    /// bypasses if it has no user, as with a service's token or a guest's session.
    ///
    /// ```
    /// # use tower_stampede::Cache;
    /// #[derive(Clone)]
    /// struct UserId(u64); // From the authentication outside the cache.
    ///
    /// let cache = Cache::http("shop")
    ///     .user_by(|head| head.extensions.get::<UserId>().map(|user| user.0))
    ///     .ignore_extension::<UserId>()
    ///     .ignore_header("authorization")
    ///     .store_private()
    ///     .build();
    /// ```
    pub fn user_by<T: Display>(
        mut self,
        user: impl Fn(Head<'_>) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let rule: UserRule =
            Arc::new(move |head| Some(user(head)?.to_string()).filter(|name| !name.trim().is_empty()));
        let settings = self.protocol.settings();
        settings.user_rule = Some(rule.clone());
        settings.key_rules.push(Arc::new(move |head, key| {
            key.push(rule(head).unwrap_or_default().as_bytes());
            true
        }));
        self
    }

    /// Stores a response that says `private`, if [`user_by`](Self::user_by) finds a user in its request.
    ///
    /// `no-store`, `Set-Cookie` and tokens still keep a response out.
    pub fn store_private(mut self) -> Self {
        self.protocol.settings().stores_private = true;
        self
    }

    /// Sends the reads of a route straight to the backend. They still pass the breaker and the limit.
    ///
    /// `route` is an Axum route such as `/users/{id}/feed`, a path, or the start of a path and `*`. It includes the
    /// prefix of any `nest`, and a parameter stands for any one segment.
    pub fn bypass_route(self, route: &str) -> Self {
        self.with_route("bypass_route", route, |rules, route| rules.bypassed_routes.push(route))
    }

    /// Says what a POST, PUT, PATCH or DELETE to `route` invalidates. The route is written as for
    /// [`bypass_route`](Self::bypass_route), and of several that match, the last wins.
    ///
    /// ```
    /// # use tower_stampede::{Cache, Invalidates};
    /// let cache = Cache::http("shop")
    ///     .key_header("x-user")
    ///     .user_by(|head| Some(head.headers.get("x-user")?.to_str().ok()?.to_owned()))
    ///     .on_write("/cart", Invalidates::OwnEntry)
    ///     .on_write("/search", Invalidates::Nothing)
    ///     .build();
    /// ```
    pub fn on_write(self, route: &str, invalidates: Invalidates) -> Self {
        self.with_route("on_write", route, |rules, route| rules.write_rules.push((route, invalidates)))
    }

    fn with_route(
        mut self,
        setting: &'static str,
        text: &str,
        apply: impl FnOnce(&mut HttpRules, RoutePattern),
    ) -> Self {
        let is_route =
            RoutePattern::new(text.trim()).map(|route| apply(self.protocol.rules(), route)).is_some();
        self.check(
            is_route,
            setting,
            format_args!("{text:?} is not an Axum route, a path, or the start of a path and `*`"),
        )
    }

    /// Answers 404, without asking Redis or the backend, to a cacheable request whose path fails `is_valid`.
    pub fn valid_if(mut self, is_valid: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.validator = Some(Box::new(move |key| {
            is_valid(&percent_encoding::percent_decode(key.name()).decode_utf8_lossy())
        }));
        self
    }
}
