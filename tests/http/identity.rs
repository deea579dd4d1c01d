//! An identity that an outer layer holds, in extensions or in a cookie jar, never reaches another caller.

use crate::rig::*;
use axum::{
    Extension, Router,
    extract::{DefaultBodyLimit, Path, Request, State},
    middleware::map_request,
    routing::get,
};
use testkit::CallCounter;
use tower::ServiceBuilder;
use tower_cookies::{Cookie, CookieManagerLayer, Cookies};
use tower_http::{
    compression::CompressionLayer,
    cors::CorsLayer,
    limit::RequestBodyLimitLayer,
    request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer},
    trace::TraceLayer,
};
use tower_sessions::{MemoryStore, Session, SessionManagerLayer};
use tower_stampede::{CacheBuilder, Head, Http};

#[derive(Clone)]
struct User(String);

#[derive(Clone)]
struct Pool;

async fn authenticate(mut request: Request) -> Request {
    if let Some(token) = request.headers_mut().remove("authorization") {
        request.extensions_mut().insert(User(token.to_str().unwrap().into()));
    }
    request
}

async fn greeting(cache: CacheBuilder<Http>) -> Node {
    let greet = async |user: Option<Extension<User>>| user.map_or("nobody".into(), |user| user.0.0);
    let app = Router::new().route("/me", get(greet)).layer(preset(&cache.build()));
    Node::new(app.layer(map_request(authenticate))).on_http1().await
}

const ANN_BOB_AND_NOBODY: [&str; 3] =
    ["GET /me | authorization: ann", "GET /me | authorization: bob", "GET /me"];

#[tokio::test]
async fn a_user_in_the_extensions_gets_their_own_page() {
    let by_user = |head: Head<'_>| Some(head.extensions.get::<User>()?.0.clone());
    for (cache, served) in [
        (cache(), "fwd=bypass; detail=extension"),
        (cache().trust_vary(), "fwd=bypass; detail=extension"),
        (cache().ignore_extension::<Pool>(), "fwd=bypass; detail=extension"),
        (cache().key_by(by_user), "hit; detail=memory"),
    ] {
        let node = greeting(cache).await;
        for _cold_then_warm in 0..2 {
            assert_eq!(node.send_each(ANN_BOB_AND_NOBODY).await, ["ann", "bob", "nobody"]);
        }
        assert_eq!(node.send(ANN_BOB_AND_NOBODY[0]).await.served(), served);
    }
}

#[tokio::test]
async fn an_extension_that_is_declared_or_public_is_shared() {
    for cache in [cache().ignore_extension::<User>(), cache().public()] {
        assert_eq!(greeting(cache).await.send_each(ANN_BOB_AND_NOBODY).await, ["ann"; 3]);
    }
}

#[tokio::test]
async fn an_unknown_extension_cannot_take_the_place_of_a_known_one() {
    let node = Backend::answering("200").behind(&cache().ignore_extension::<Pool>().build());
    let with = |add: fn(&mut http::Extensions)| {
        let mut request = request("GET /a");
        add(request.extensions_mut());
        request
    };
    for (request, body) in [
        (with(|all| drop(all.insert(opentelemetry::Context::new()))), "call 1"),
        (with(|all| drop(all.insert(opentelemetry::trace::SpanContext::NONE))), "call 1"),
        (with(|all| drop(all.insert(tracing::Span::none()))), "call 1"),
        (with(|all| _ = all.insert(Pool)), "call 1"),
        (with(|all| drop(all.insert(User("ann".into())))), "call 2"),
    ] {
        assert_eq!(node.try_send(request).await.unwrap().body, body);
    }
}

fn counter() -> impl Fn() -> usize + Clone {
    let calls = CallCounter::default();
    move || calls.begin().number()
}

#[tokio::test]
async fn each_visitor_gets_their_own_secret_from_tower_cookies() {
    let next = counter();
    let login = async move |jar: Cookies| {
        let secret = format!("secret-{}", next());
        jar.add(Cookie::new("csrf", secret.clone()));
        secret
    };
    let app = Router::new().route("/login", get(login)).layer(preset(&cache().build()));
    let node = Node::new(app.layer(CookieManagerLayer::new())).on_http1().await;

    for visitor in 1..=3 {
        let answer = node.send("GET /login").await;
        assert_eq!(answer.body, format!("secret-{visitor}"));
        assert_eq!(answer.header("set-cookie"), format!("csrf=secret-{visitor}"));
    }
}

#[tokio::test]
async fn each_visitor_gets_their_own_session_from_tower_sessions() {
    let next = counter();
    let visit = async move |session: Session| {
        let number = session.get("visitor").await.unwrap().unwrap_or_else(&next);
        session.insert("visitor", number).await.unwrap();
        number.to_string()
    };
    let app = Router::new().route("/", get(visit)).layer(preset(&cache().build()));
    let node = Node::new(app.layer(SessionManagerLayer::new(MemoryStore::default()))).on_http1().await;

    for visitor in ["1", "2", "3"] {
        let first = node.send("GET /").await;
        let cookie = first.header("set-cookie");
        let again = node.send(&format!("GET / | cookie: {}", cookie.split(';').next().unwrap())).await;
        assert_eq!([first.body, again.body], [visitor; 2]);
    }
}

#[tokio::test]
async fn an_ordinary_router_hits_with_no_settings() {
    let next = counter();
    let product =
        async move |State(shop): State<&'static str>, Path(id): Path<u32>| format!("{shop} {id} {}", next());
    let products = Router::new().route("/products/{id}", get(product)).with_state("shop");
    let neighbours = ServiceBuilder::new()
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(TraceLayer::new_for_http())
        .layer(CompressionLayer::new())
        .layer(CorsLayer::permissive())
        .layer(RequestBodyLimitLayer::new(1000))
        .layer(DefaultBodyLimit::max(1000));
    let layer = preset(&cache().build());
    let app = Router::new()
        .nest("/inner", products.clone().layer(layer.clone()))
        .nest_service("/service", products.clone().route_layer(layer.clone()))
        .merge(Router::new().nest_service("/outer", products).layer(layer))
        .layer(neighbours);
    let node = Node::new(app).on_axum().await;

    for (prefix, call) in [("inner", 1), ("service", 2), ("outer", 3)] {
        let line = format!("GET /{prefix}/products/7");
        let (first, second) = (node.send(&line).await, node.calling_from([127, 0, 0, 2]).send(&line).await);
        assert_eq!([&first.body, &second.body], [&format!("shop 7 {call}"); 2]);
        assert_ne!(first.header("x-request-id"), second.header("x-request-id"));
    }
}
