//! The layers as a middleware for reqwest.

mod body;

use crate::{
    Error, Http, Lifetime, Stampede, StampedeLayer,
    layer::breaker::HUNG_AFTER,
    policy::Digest,
    protocol::http::client::{ClientCall, FINAL_URL},
};
use futures_util::{FutureExt, future::BoxFuture};
use http::{Extensions, StatusCode, Version};
use reqwest::{Client, Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{Middleware, Next};
use std::{
    task::{Context, Poll},
    time::Duration,
};
use tower::{Layer, Service};

/// A caller waits this much longer than its timeout, so that a load of its own ends first and a stale copy can stand in.
const GRACE: Duration = Duration::from_millis(10);

/// A [`StampedeLayer`] for [`reqwest_middleware`]: caching, absences, coalescing, a circuit for each host, and a limit.
///
/// **Add it last.** It sends requests with its own `client`, since a load outlives its caller, so a middleware after it never runs.
///
/// ```
/// use reqwest_middleware::ClientBuilder;
/// use std::time::Duration;
/// use tower_stampede::{Cache, StampedeLayer, StampedeMiddleware};
///
/// let (cache, http) = (Cache::http("rates").build(), reqwest::Client::new());
/// let stampede = StampedeLayer::new(&cache, Duration::from_secs(5));
/// let client = ClientBuilder::new(http.clone()).with(StampedeMiddleware::new(stampede, http)).build();
/// ```
///
/// A call that the server has not answered, such as one that is shed, fails with an [`Error`] inside
/// [`reqwest_middleware::Error::Middleware`]. A timeout fails as reqwest's own do.
#[derive(Clone, Debug)]
pub struct StampedeMiddleware {
    service: Stampede<Http, ClientService>,
    owner: Digest,
}

impl StampedeMiddleware {
    /// Its entries are its own and its clones', since `client` may add default headers and cookies that the cache cannot see.
    pub fn new(stampede: StampedeLayer<Http>, client: Client) -> Self {
        Self { service: stampede.layer(ClientService(client)), owner: Digest(rand::random()) }
    }

    /// Shares entries and loads with every middleware of this cache, on any node, that is given the same `name`.
    ///
    /// It says that their clients get the same answers: they have the same default headers, cookies and certificates.
    #[must_use]
    pub fn shared_as(mut self, name: impl AsRef<str>) -> Self {
        self.owner = Digest::of(name.as_ref().as_bytes());
        self
    }
}

#[async_trait::async_trait]
impl Middleware for StampedeMiddleware {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let url = request.url().clone();
        let call =
            ClientCall { owner: self.owner, version: request.version(), timeout: request.timeout().copied() };
        let mut request = http::Request::try_from(request)?;
        // They are for `user_by`, `key_by` and `bypass_if`. The request's own hold only reqwest's settings.
        request.extensions_mut().clone_from(extensions);
        request.extensions_mut().insert(call);
        // Under HTTP/1 the cache would take a body of unknown length for none, since no header declares it yet.
        *request.version_mut() = Version::HTTP_2;

        let answer = self.service.clone().call(request);
        let answer = match call.timeout {
            Some(timeout) => tokio::time::timeout(timeout.saturating_add(GRACE), answer).await.ok(),
            None => Some(answer.await),
        };
        let Some(answer) = answer else { return Err(body::timed_out().with_url(url).into()) };
        let (mut head, body) = answer?.into_parts();
        match head.extensions.remove() {
            None | Some(Error::Absent(_)) => {}
            Some(error) if matches!(error, Error::Timeout) || error.is_leaders_timeout() => {
                return Err(body::timed_out().with_url(url).into());
            }
            Some(error) => return Err(reqwest_middleware::Error::middleware(error)),
        }

        let final_url = head.headers.remove(FINAL_URL).and_then(|url| Url::parse(url.to_str().ok()?).ok());
        // Only a builder can make the extension in which reqwest looks for the URL.
        let mut with_url = http::Response::builder().url(final_url.unwrap_or(url));
        let mut extensions = with_url.extensions_mut().map(std::mem::take).unwrap_or_default();
        extensions.extend(head.extensions);
        head.extensions = extensions;
        Ok(http::Response::from_parts(head, body::for_reqwest(body)).into())
    }
}

/// The backend.
#[derive(Clone, Debug)]
struct ClientService(Client);

impl Service<http::Request<reqwest::Body>> for ClientService {
    type Response = http::Response<reqwest::Body>;
    type Error = reqwest::Error;
    type Future = BoxFuture<'static, reqwest::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<reqwest::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<reqwest::Body>) -> Self::Future {
        send(self.0.clone(), request).boxed()
    }
}

async fn send(
    client: Client,
    mut request: http::Request<reqwest::Body>,
) -> reqwest::Result<http::Response<reqwest::Body>> {
    let call: ClientCall =
        std::mem::take(request.extensions_mut()).remove().expect("the middleware has added it");
    *request.version_mut() = call.version;
    let mut request = Request::try_from(request)?;
    *request.timeout_mut() = call.timeout;

    let (asked, is_write) = (request.url().clone(), !request.method().is_safe());
    let response = match client.execute(request).await {
        // As an answer of our own, it can tell the breaker that it says nothing about the server.
        Err(error) if error.is_timeout() && call.timeout.is_some_and(|timeout| timeout < HUNG_AFTER) => {
            let mut response = http::Response::<reqwest::Body>::default();
            *response.status_mut() = StatusCode::GATEWAY_TIMEOUT;
            response.extensions_mut().insert(Error::leaders_timeout());
            return Ok(response);
        }
        answer => answer?,
    };
    // A write may have been redirected to its own URL, which nothing shows.
    let final_url = (is_write || *response.url() != asked)
        .then(|| response.url().as_str().parse().expect("a URL is ASCII"));
    let mut response = http::Response::from(response);
    response.headers_mut().remove(FINAL_URL);
    if let Some(url) = final_url {
        response.headers_mut().insert(FINAL_URL, url);
        // The redirect's own headers are gone, and an invalidation of the final URL would not find this copy.
        response.extensions_mut().insert(Lifetime::new(Duration::ZERO));
    }
    Ok(response)
}
