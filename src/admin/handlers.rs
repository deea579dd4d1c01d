//! The routes of [`Admin`]. Their inputs are in the URL, so that curl needs no body.

use super::{Admin, caches::AnyCache};
use crate::{
    Cache, CircuitMode, Head, Http,
    layer::breaker::Circuits,
    policy::mistake_in_tag,
    protocol::caching::{Storage, Target},
};
use axum::{
    Json, Router,
    extract::{ConnectInfo, Path, Query, Request, State, rejection::QueryRejection},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderValue, StatusCode, Uri, header};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, net::SocketAddr, num::NonZeroUsize, sync::Arc};

const MAX_LISTED_ENTRIES: usize = 50;

type JsonReply = Result<Json<Value>, Refusal>;
type Parameters<T> = Result<Query<T>, QueryRejection>;

pub fn router<S: Clone + Send + Sync + 'static>(admin: Arc<Admin>) -> Router<S> {
    Router::new()
        .route("/", get(overview))
        .route("/caches/{name}/purge", post(purge))
        .route("/caches/{name}/explain", get(explain))
        .route("/caches/{name}/{switch}", post(switch))
        .route("/limits/{name}/{limit}", post(force_limit))
        .route("/breakers/{name}/{mode}", post(force_breaker))
        .method_not_allowed_fallback(async || {
            Refusal(StatusCode::METHOD_NOT_ALLOWED, "a change takes POST, and a question GET".into())
        })
        .route_layer(from_fn_with_state(admin.clone(), guard))
        .with_state(admin)
}

async fn guard(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Response {
    let mut response = if (admin.check)(Head::of(&request)) {
        next.run(request).await
    } else {
        let refusal = Refusal(StatusCode::UNAUTHORIZED, "the request did not pass the check".into());
        ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
    };
    // A cache in front would otherwise answer for the check.
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

async fn overview(State(admin): State<Arc<Admin>>) -> Json<Value> {
    fn each<T>(all: &BTreeMap<String, T>, state: impl Fn(&T) -> Value) -> Value {
        all.iter().map(|(name, item)| (name, state(item))).collect()
    }

    Json(json!({
        "caches": each(&admin.caches, |cache| json!(cache.stats())),
        "limits": each(&admin.limits, |limit| json!(limit.state())),
        "breakers": each(&admin.breakers, |circuits| circuits_of(circuits)),
    }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Purge {
    path: Option<String>,
    tag: Option<String>,
    #[serde(default)]
    all: bool,
}

async fn purge(
    State(admin): State<Arc<Admin>>,
    Path(name): Path<String>,
    what: Parameters<Purge>,
    own: Uri,
) -> JsonReply {
    let cache = find(&admin.caches, "cache", &name)?;
    let (scope, pending) = match what?.0 {
        Purge { path: Some(path), tag: None, all: false } => {
            let (cache, url) = (
                http_cache(&**cache)?,
                url_in("path", own.query().and_then(|query| query.split('&').next()), &path)?,
            );
            let path = url.path();
            let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
            if cache.0.protocol.mistake_in(&Target::<Http>::into_key(decoded)).is_some() {
                return Err(bad(
                    "a path is taken literally, not as a pattern or a route; purge a tag instead",
                ));
            }
            (json!({ "path": path }), cache.invalidate(path))
        }
        Purge { path: None, tag: Some(tag), all: false } => {
            if let Some(mistake) = mistake_in_tag(&tag) {
                return Err(bad(mistake));
            }
            (json!({ "tag": tag }), cache.invalidate_tag(&tag))
        }
        Purge { path: None, tag: None, all: true } => (json!("all"), cache.invalidate_all()),
        _ => return Err(bad("give exactly one of `path`, `tag` and `all=true`")),
    };
    tracing::info!(cache = name, purged = %scope, "an operator has purged the cache");
    Ok(Json(json!({ "purged": scope, "in_redis": pending.await.in_redis() })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Explain {
    url: String,
}

/// It asks with the operator's own headers and address, less the credentials, as if curl had asked for the URL itself.
async fn explain(
    State(admin): State<Arc<Admin>>,
    Path(name): Path<String>,
    asked: Parameters<Explain>,
    own: Request,
) -> JsonReply {
    let cache = http_cache(&**find(&admin.caches, "cache", &name)?)?.clone();
    let url = url_in(
        "url",
        own.uri().query(),
        &match asked {
            Ok(Query(Explain { url })) => url,
            // What follows a plain path belongs to it.
            Err(_) if own.uri().query().is_some_and(|query| query.starts_with("url=/")) => String::new(),
            Err(rejection) => return Err(rejection.into()),
        },
    )?;

    let mut request = http::Request::new(());
    *request.headers_mut() = own.headers().clone();
    request.headers_mut().remove(header::AUTHORIZATION);
    if let Some(host) = url.authority().or(own.uri().authority()).and_then(|host| host.as_str().parse().ok())
    {
        request.headers_mut().insert(header::HOST, host);
    }
    own.extensions()
        .get::<ConnectInfo<SocketAddr>>()
        .map(|&address| request.extensions_mut().insert(address));
    *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();

    let explain = move || json!({ "request": cache.explain(&request), "entries": cache.explain_path(url.path(), MAX_LISTED_ENTRIES) });
    let explained = tokio::task::spawn_blocking(explain).await;
    explained
        .map(Json)
        .map_err(|_| Refusal(StatusCode::INTERNAL_SERVER_ERROR, "a rule of the key panicked".into()))
}

async fn switch(
    State(admin): State<Arc<Admin>>,
    Path((name, switch)): Path<(String, String)>,
    parameters: Parameters<NoParameters>,
) -> JsonReply {
    let (cache, _) = (find(&admin.caches, "cache", &name)?, parameters?);
    match &*switch {
        "on" | "off" => cache.set_enabled(switch == "on"),
        _ => {
            return Err(Refusal(
                StatusCode::NOT_FOUND,
                "a cache takes `on`, `off`, `purge` or `explain`".into(),
            ));
        }
    }
    Ok(Json(json!({ "enabled": cache.stats().enabled })))
}

/// It has no field, so that a mistaken parameter is refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoParameters {}

async fn force_limit(
    State(admin): State<Arc<Admin>>,
    Path((name, calls)): Path<(String, String)>,
    parameters: Parameters<NoParameters>,
) -> JsonReply {
    let (limit, _) = (find(&admin.limits, "limit", &name)?, parameters?);
    match calls.parse::<NonZeroUsize>() {
        Ok(calls) => limit.force(Some(calls.get())),
        Err(_) if calls == "auto" => limit.force(None),
        Err(_) => return Err(bad("a limit is a number from 1 up, or `auto`")),
    }
    Ok(Json(json!(limit.state())))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WhichCircuit {
    circuit: Option<String>,
}

async fn force_breaker(
    State(admin): State<Arc<Admin>>,
    Path((name, mode)): Path<(String, String)>,
    which: Parameters<WhichCircuit>,
) -> JsonReply {
    let circuits = find(&admin.breakers, "breaker", &name)?;
    let mode = CircuitMode::deserialize(Value::from(mode)).map_err(|error| bad(&error.to_string()))?;
    match which?.0.circuit.filter(|circuit| circuit != "*") {
        None => circuits.force_all(mode),
        // A mistyped name would make a circuit that no call uses.
        Some(circuit) if circuits.list().iter().all(|(known, ..)| *known != circuit) => {
            let known: Vec<_> = circuits.list().into_iter().map(|(name, ..)| name).collect();
            return Err(Refusal(
                StatusCode::NOT_FOUND,
                format!("no call has used that circuit; there are {known:?}"),
            ));
        }
        Some(circuit) => _ = circuits.force(&circuit, mode),
    }
    Ok(Json(circuits_of(circuits)))
}

fn circuits_of(circuits: &Circuits) -> Value {
    circuits
        .list()
        .into_iter()
        .map(|(name, state, mode)| (name, json!({ "state": state, "mode": mode })))
        .collect()
}

fn find<'a, T>(all: &'a BTreeMap<String, T>, kind: &str, name: &str) -> Result<&'a T, Refusal> {
    let known = || all.keys().collect::<Vec<_>>();
    all.get(name).ok_or_else(|| {
        Refusal(StatusCode::NOT_FOUND, format!("no {kind} has that name; there are {:?}", known()))
    })
}

fn http_cache(cache: &dyn AnyCache) -> Result<&Cache<Http>, Refusal> {
    cache.as_http().ok_or_else(|| bad("only an HTTP cache has paths"))
}

/// The parameter `name`. A plain path is taken as it stands in the query, since decoding it would make it another.
fn url_in(name: &str, query: Option<&str>, decoded: &str) -> Result<Uri, Refusal> {
    let plain = query.and_then(|query| query.strip_prefix(name)?.strip_prefix('='));
    let text = plain.filter(|plain| plain.starts_with('/')).unwrap_or(decoded.trim());
    let url = text.parse().ok().filter(|url: &Uri| url.path().starts_with('/'));
    url.ok_or_else(|| bad(&format!("`{name}` must be a path such as /products/42")))
}

struct Refusal(StatusCode, String);

fn bad(problem: &str) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, problem.into())
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        bad(&rejection.body_text())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}
