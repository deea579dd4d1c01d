//! The settings of a gRPC cache.

use super::{CacheBuilder, message::DEFAULT_BYTES};
use crate::{Cache, Grpc, protocol::message::rules::HeaderRule};

fn without_slash(method: &str) -> &str {
    method.trim().trim_start_matches('/')
}

impl Cache<Grpc> {
    /// A cache for a tonic channel or server. Only the unary `methods`, such as `/shop.Catalog/GetProduct`, are cached.
    ///
    /// The key is the method, the message, and all metadata that is not known to be harmless. On a server, a call with
    /// credentials bypasses. On a client they are in the key, if the interceptor that adds them is outside the cache.
    ///
    /// A channel adds its address beneath the cache, so channels to different backends each need their own cache.
    ///
    /// ```
    /// # use {std::time::Duration, tonic::transport::Channel, tower::Layer, tower_stampede::{Cache, StampedeLayer}};
    /// # fn connect(channel: Channel) {
    /// let cache = Cache::grpc("catalog", ["/shop.Catalog/GetProduct"]).build();
    /// let channel = StampedeLayer::new(&cache, Duration::from_secs(60)).layer(channel); // For `CatalogClient::new`.
    /// # }
    /// ```
    pub fn grpc(name: impl Into<String>, methods: impl IntoIterator<Item: AsRef<str>>) -> CacheBuilder<Grpc> {
        let name = name.into();
        let methods: Vec<_> = methods.into_iter().collect();
        let methods: Vec<_> = methods.iter().map(|method| without_slash(method.as_ref())).collect();
        let is_method = |method: &str| {
            method.matches('/').count() == 1 && !method.ends_with('/') && !method.contains('*')
        };
        let builder = CacheBuilder::new(name.clone(), Grpc::new(&name, &methods)).max_bytes(DEFAULT_BYTES);
        let builder = builder.check(!methods.is_empty(), "methods", "must list at least one");
        methods.into_iter().fold(builder, |builder, method| {
            let problem = format_args!("\"/{method}\" is not of the form /package.Service/Method");
            builder.check(is_method(method), "methods", problem)
        })
    }
}

/// For gRPC.
impl CacheBuilder<Grpc> {
    /// Says that this metadata changes no answer: it stays out of the key, and causes no bypass.
    ///
    /// The name may end in `*`. That covers credentials only if the text before it names one, as in `x-auth-*`.
    pub fn ignore_metadata(self, name: impl AsRef<str>) -> Self {
        self.with_header_rule("ignore_metadata", name.as_ref(), HeaderRule::Ignore)
    }

    /// Gives each value of this metadata its own entry. On `authorization`, a server then caches for each user.
    pub fn key_metadata(self, name: impl AsRef<str>) -> Self {
        self.with_header_rule("key_metadata", name.as_ref(), HeaderRule::Key)
    }

    /// Names the type of `method`'s request, so that `invalidate((method, &message))` drops only that message's answers.
    ///
    /// Without the type, the cache cannot tell which bytes mean the same message, and invalidates the whole method.
    ///
    /// ```
    /// # use {testkit::shop::GetProductRequest, tower_stampede::Cache};
    /// # #[tokio::main] async fn main() {
    /// const GET_PRODUCT: &str = "/shop.Catalog/GetProduct";
    ///
    /// let cache = Cache::grpc("catalog", [GET_PRODUCT]).request_type::<GetProductRequest>(GET_PRODUCT).build();
    /// cache.invalidate((GET_PRODUCT, &GetProductRequest { id: 7 })).await;
    /// # }
    /// ```
    pub fn request_type<M: prost::Message + Default>(mut self, method: &str) -> Self {
        let is_listed = self.protocol.set_request_type::<M>(without_slash(method));
        self.check(is_listed, "request_type", format_args!("{method:?} is not one of the cache's methods"))
    }
}
