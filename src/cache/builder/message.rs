//! The settings that HTTP and gRPC caches share.

use super::CacheBuilder;
use crate::{
    Head,
    protocol::{
        caching::Storage,
        message::{
            Message, MessageKey, MessageSettings, Pattern,
            rules::{ExtensionType, HeaderRule},
        },
    },
};
use http::HeaderName;
use std::{fmt::Display, sync::Arc, time::Duration};

pub const DEFAULT_BYTES: u64 = 64 << 20;

/// For HTTP and gRPC.
impl<P: Storage + Message> CacheBuilder<P> {
    /// Holds at most this many bytes of responses in memory, counting keys and bookkeeping. The default is 64 MiB.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        (self.capacity, self.weighed) = (bytes, true);
        self
    }

    /// Passes a longer body through to its own caller, whole and unstored. The default is 1 MiB.
    pub fn max_body(mut self, bytes: usize) -> Self {
        self.protocol.settings().max_body = bytes;
        self.check(bytes <= 1 << 30, "max_body", "must be at most 1 GiB")
    }

    /// Takes a body of unknown length for a stream if it has not ended this long after its head. The default is 250 ms.
    ///
    /// An HTTP 200 that states a lifetime then flows to its caller, and is still stored if it ends.
    pub fn stream_after(mut self, wait: Duration) -> Self {
        self.protocol.settings().stream_after = wait;
        self
    }

    /// Adds `part` of a request to its key, such as a tenant that an outer layer put in its extensions. A request for
    /// which it is `None` bypasses.
    ///
    /// It says that the key covers the caller's identity, so unknown extensions and client certificates no longer
    /// bypass. Credentials in headers still do, until `ignore_header`, `ignore_metadata` or `public` covers them.
    ///
    /// ```
    /// # use tower_stampede::{Cache, KeyState};
    /// #[derive(Clone)]
    /// struct Tenant(u64); // From the authentication outside the cache.
    ///
    /// let cache = Cache::http("catalog").key_by(|head| head.extensions.get::<Tenant>().map(|tenant| tenant.0)).build();
    /// let without_a_tenant = http::Request::get("/products").body(()).unwrap();
    /// assert!(matches!(cache.explain(&without_a_tenant).state, KeyState::Bypass { .. }));
    /// ```
    pub fn key_by<T: Display>(
        mut self,
        part: impl Fn(Head<'_>) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let rule = move |head: Head<'_>, key: &mut MessageKey| {
            part(head).map(|part| key.push(part.to_string().as_bytes())).is_some()
        };
        self.protocol.settings().key_rules.push(Arc::new(rule));
        self.protocol.settings().covers_identity = true;
        self
    }

    /// Sends a request for which `bypasses` holds straight to the backend.
    pub fn bypass_if(mut self, bypasses: impl Fn(Head<'_>) -> bool + Send + Sync + 'static) -> Self {
        self.protocol.settings().key_rules.push(Arc::new(move |head, _| !bypasses(head)));
        self
    }

    /// Says that everyone gets the same answer, so that credentials, cookies and extensions neither bypass nor enter
    /// the key.
    ///
    /// That covers every header whose name looks like a credential's. Name one that does change the answer, such as
    /// `x-partition-key`, in `key_header` or `key_metadata`.
    pub fn public(mut self) -> Self {
        self.protocol.settings().public = true;
        self.protocol.settings().covers_identity = true;
        self
    }

    /// Says that an extension of type `T` changes no answer, such as a database pool, so that it causes no bypass.
    ///
    /// ```
    /// # use {axum::{Extension, Router, routing::get}, std::time::Duration, tower_stampede::{Cache, StampedeLayer}};
    /// #[derive(Clone)]
    /// struct Pool;
    ///
    /// let cache = Cache::http("catalog").ignore_extension::<Pool>().build();
    /// let app: Router = Router::new()
    ///     .route("/products", get(async |_: Extension<Pool>| "[]"))
    ///     .layer(StampedeLayer::new(&cache, Duration::from_secs(60)))
    ///     .layer(Extension(Pool));
    /// ```
    pub fn ignore_extension<T: Send + Sync + 'static>(mut self) -> Self {
        self.protocol.settings().ignored_extensions.push(ExtensionType::of::<T>());
        self
    }

    /// Says that this cookie changes no answer: it stays out of the key, and causes no bypass. The name may end in `*`.
    ///
    /// With `user_by`, a request that has this cookie and no user still bypasses.
    pub fn ignore_cookie(self, name: impl AsRef<str>) -> Self {
        self.with_cookie("ignore_cookie", name.as_ref(), |settings| &mut settings.ignored_cookies)
    }

    /// Gives each value of this cookie its own entry. Other cookies still bypass, unless they are ignored.
    pub fn key_cookie(self, name: impl AsRef<str>) -> Self {
        self.with_cookie("key_cookie", name.as_ref(), |settings| &mut settings.key_cookies)
    }

    /// Says that this response header is no secret, although its name looks like a token's or a session's.
    pub fn share_header(self, name: impl AsRef<str>) -> Self {
        self.with_header("share_header", name.as_ref(), |settings, pattern| {
            settings.shared_headers.push(pattern)
        })
    }

    /// The response header that holds a value's version, as a whole number, for [`invalidate_at`](crate::Cache::invalidate_at).
    pub fn version_header(mut self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        let header = name.trim().parse().ok().filter(|_| !name.contains('*'));
        let is_name = header.is_some();
        self.protocol.settings().version_header = header;
        self.check(is_name, "version_header", format_args!("{name:?} is not a header name"))
    }

    pub(super) fn with_header_rule(self, setting: &'static str, name: &str, rule: HeaderRule) -> Self {
        self.with_header(setting, name, |settings, pattern| settings.header_rules.push((pattern, rule)))
    }

    fn with_header(
        mut self,
        setting: &'static str,
        name: &str,
        apply: impl FnOnce(&mut MessageSettings, Pattern),
    ) -> Self {
        let pattern = name.trim().parse().ok().and_then(|name: HeaderName| Pattern::new(name.as_str()));
        let is_name = pattern.map(|pattern| apply(self.protocol.settings(), pattern)).is_some();
        self.check(
            is_name,
            setting,
            format_args!("{name:?} is not a header name, or the start of one and `*`"),
        )
    }

    fn with_cookie(
        mut self,
        setting: &'static str,
        name: &str,
        list: fn(&mut MessageSettings) -> &mut Vec<Pattern>,
    ) -> Self {
        let pattern = Pattern::new(name.trim()).filter(|_| !name.trim().contains(['=', ';', ',', ' ']));
        let is_name = pattern.is_some();
        list(self.protocol.settings()).extend(pattern);
        self.check(
            is_name,
            setting,
            format_args!("{name:?} is not a cookie name, or the start of one and `*`"),
        )
    }
}
