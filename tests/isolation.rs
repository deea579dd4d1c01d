//! The property that holds for every request: no caller gets anything of another's, but what is passed on.
//!
//! Callers draw parts of every kind, each with a value of their own or with one that they have in common. The backend
//! echoes all that it can see.

use axum::{body::Body, extract::ConnectInfo};
use futures_util::future::join_all;
use http::{HeaderName, Request, Response};
use http_body_util::BodyExt;
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};
use std::{cell::Cell, convert::Infallible, net::SocketAddr, time::Duration};
use tonic::transport::server::TcpConnectInfo;
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_stampede::{Cache, NegativeCacheLayer, SingleFlightLayer, StampedeLayer};

const METHOD: &str = "/shop.Catalog/GetProduct";
const MINUTE: Duration = Duration::from_secs(60);

/// What a caller may count on.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Promise {
    /// Its answer was made with its value.
    Own,
    /// Nobody else sees its value.
    Hidden,
    HiddenOnServers,
    HiddenOverHttp,
    Nothing,
}

impl Promise {
    fn hides_value(self, dialect: Dialect) -> bool {
        match self {
            Self::Own | Self::Hidden => true,
            Self::HiddenOnServers => dialect != Dialect::GrpcClient,
            Self::HiddenOverHttp => dialect == Dialect::Http,
            Self::Nothing => false,
        }
    }
}

/// A name, and a value in which `$` stands for an address that tells callers apart.
type Part = (&'static str, &'static str, Promise);

#[rustfmt::skip]
const PARTS: &[Part] = {
    use Promise::*;
    &[
        ("x-customer", "$", Own), ("accept", "$", Own), ("accept-language", "$", Own), ("origin", "$", Own),
        ("x-envoy-internal", "$", Own), ("x-forwarded-host", "$", Own), ("host", "$", Own), ("sec-user", "$", Own),
        ("baggage", "sentry-release=1,tenant.id=$", Own), ("baggage", "sentry-user_id=$", Own),
        ("forwarded", "for=a;host=$", Own), ("x-forwarded-client-cert", "$", Own), ("?", "$", Own),
        ("authorization", "$", Own), ("x-api-key", "$", Own), ("x-auth-request-id", "$", Own),
        ("cookie", "session=$", Own), ("cookie", "_ga=1; remember_me=$", Own), ("cookie", "lang=$", Own),
        ("cookie", "l%61ng=$", Own), ("cookie", "lang=de; remember_me=$", Own), ("User", "$", Own),
        ("x-forwarded-for", "$, 10.0.0.1", Hidden), ("x-real-ip", "$", Hidden), ("client-ip", "$:1", Hidden),
        ("cf-connecting-ip", "$", Hidden), ("forwarded", "for=\"$\";proto=https, BY=$", Hidden),
        ("ConnectInfo", "$", Hidden), ("TcpConnectInfo", "$", Hidden),
        ("cookie", "_ga=$", Hidden), ("cookie", "lang=de; AWSALB=$", Hidden), ("cookie", "_ga_A1=$,id=1", Hidden),
        ("x-our-request-id", "$", Hidden), ("x-our-traceparent", "$", Hidden),
        ("referer", "$", HiddenOnServers), ("user-agent", "$", HiddenOverHttp),
        ("traceparent", "$", Nothing), ("x-request-id", "$", Nothing),
        ("cookie", "theme=$", Nothing), ("sec-fetch-site", "$", Nothing), ("baggage", "sentry-trace_id=$", Nothing),
    ]
};

#[derive(Clone)]
struct User(String);

/// Each part, and whether its value is this caller's own.
type Caller = Vec<(Part, bool)>;

fn value(caller: usize, place: usize, is_own: bool) -> String {
    if is_own { format!("10.{caller}.{place}.77") } else { "172.16.0.1".into() }
}

fn request(number: usize, caller: &Caller, dialect: Dialect) -> Request<Body> {
    let is_http = dialect == Dialect::Http;
    let mut request = Request::new(Body::from(if is_http { &[][..] } else { &[0; 5] }));
    let mut query = String::new();
    for (place, &((name, template, _), is_own)) in caller.iter().enumerate() {
        let value = template.replace('$', &value(number, place, is_own));
        let address = || SocketAddr::new(value.parse().unwrap(), 4711);
        let extensions = request.extensions_mut();
        match name {
            "?" => query = format!("?q={value}"),
            "User" => drop(extensions.insert(User(value))),
            "ConnectInfo" => _ = extensions.insert(ConnectInfo(address())),
            "TcpConnectInfo" => {
                _ = extensions.insert(TcpConnectInfo { local_addr: None, remote_addr: Some(address()) })
            }
            _ => _ = request.headers_mut().append(HeaderName::from_static(name), value.parse().unwrap()),
        }
    }
    if dialect == Dialect::GrpcClient {
        request.extensions_mut().insert(tonic::GrpcMethod::new("shop.Catalog", "GetProduct"));
    }
    *request.uri_mut() = format!("{METHOD}{query}").parse().unwrap();
    request
}

fn all_that_can_be_seen(request: &Request<Body>) -> String {
    let extensions = request.extensions();
    let user = extensions.get::<User>().map(|user| &user.0);
    let connections = (extensions.get::<ConnectInfo<SocketAddr>>(), extensions.get::<TcpConnectInfo>());
    format!("{} {:?} {user:?} {connections:?}", request.uri(), request.headers())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Dialect {
    Http,
    GrpcServer,
    GrpcClient,
}

#[derive(Clone, Copy, Debug)]
enum Stack {
    Preset,
    SingleFlightOutside,
    NegativeAlone,
}

/// An HTTP status, its gRPC code, and a header.
type Answer = (u16, u16, (&'static str, &'static str));

const ANSWERS: &[Answer] = &[
    (200, 0, ("x-plain", "1")),
    (200, 0, ("vary", "cookie, user-agent")),
    (200, 0, ("vary", "x-forwarded-for, x-our-request-id")),
    (200, 0, ("cache-control", "private")),
    (404, 5, ("x-plain", "1")),
    (403, 7, ("cache-control", "max-age=60")),
    (429, 8, ("x-plain", "1")),
    (500, 13, ("x-plain", "1")),
];

type Service = BoxCloneService<Request<Body>, Response<tower_stampede::Body>, Infallible>;

/// The backend gives the `answers` in turn.
fn service(dialect: Dialect, stack: Stack, answers: Vec<Answer>) -> Service {
    let answers = std::sync::Arc::new(parking_lot::Mutex::new(answers.into_iter().cycle()));
    let backend = service_fn(move |request: Request<Body>| {
        let (status, code, (name, value)) = answers.lock().next().unwrap();
        async move {
            tokio::task::yield_now().await;
            let seen = all_that_can_be_seen(&request);
            let response = Response::builder().header(name, value);
            let response = match dialect {
                Dialect::Http => response.status(status),
                _ => response.header("grpc-status", code),
            };
            let message = [&[0][..], &(seen.len() as u32).to_be_bytes(), seen.as_bytes()].concat();
            Ok(response.body(Body::from(message)).unwrap())
        }
    });
    macro_rules! layered {
        ($builder:expr) => {{
            let cache = $builder.key_cookie("lang").ignore_cookie("theme").build();
            let preset =
                StampedeLayer::new(&cache, MINUTE).breaker(|breaker| breaker.consecutive_failures(99));
            match stack {
                Stack::Preset => Service::new(preset.layer(backend)),
                Stack::SingleFlightOutside => {
                    Service::new(SingleFlightLayer::new(&cache).layer(preset.layer(backend)))
                }
                Stack::NegativeAlone => Service::new(NegativeCacheLayer::new(&cache, MINUTE).layer(backend)),
            }
        }};
    }
    if dialect == Dialect::Http {
        layered!(Cache::http("test"))
    } else {
        layered!(Cache::grpc("test", [METHOD]))
    }
}

/// Returns how many callers got an answer that another's request made.
async fn check(service: Service, dialect: Dialect, callers: &[Caller]) -> usize {
    let ask = async |number: usize| {
        let response = service.clone().oneshot(request(number, &callers[number], dialect)).await.unwrap();
        let status = format!("{:?}", response.headers().get_all("cache-status"));
        let body = response.into_body().collect().await.unwrap().to_bytes();
        (number, status, String::from_utf8_lossy(&body).into_owned())
    };
    let mut answers = join_all((0..callers.len()).map(ask)).await;
    for number in 0..callers.len() {
        answers.push(ask(number).await);
    }

    // An answer without a body is the cache's own, in place of a failure that cannot be shared.
    answers.retain(|(_, _, echo)| !echo.is_empty());
    for (number, _, echo) in &answers {
        let sent = all_that_can_be_seen(&request(*number, &callers[*number], dialect));
        for (owner, caller) in callers.iter().enumerate() {
            for (place, (part, _)) in caller.iter().enumerate() {
                let value = value(owner, place, true);
                if owner != *number && part.2.hides_value(dialect) {
                    assert!(!echo.contains(&value), "caller {number} got {part:?} of caller {owner}: {echo}");
                } else if part.2 == Promise::Own && sent.contains(&value) {
                    assert!(echo.contains(&value), "caller {number} lost its {part:?}: {echo}");
                }
            }
        }
    }
    answers.iter().filter(|(_, status, _)| status.contains("hit") || status.contains("collapsed")).count()
}

#[test]
fn no_caller_gets_anything_of_anothers() {
    let config = Config { cases: 1000, failure_persistence: None, ..Config::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    // Callers who draw from the same few parts often have the same key.
    let callers =
        vec(select(PARTS), 1..5).prop_flat_map(|parts| vec(vec((select(parts), any::<bool>()), 0..4), 2..7));
    let dialect = select(&[Dialect::Http, Dialect::GrpcServer, Dialect::GrpcClient][..]);
    let stack = select(&[Stack::Preset, Stack::SingleFlightOutside, Stack::NegativeAlone][..]);

    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let shared = Cell::new(0);
    let case = (dialect, stack, vec(select(ANSWERS), 1..4), callers);
    let result =
        TestRunner::new(Config { rng_seed, ..config }).run(&case, |(dialect, stack, answers, callers)| {
            let run = async { check(service(dialect, stack, answers), dialect, &callers).await };
            shared.set(shared.get() + runtime.block_on(run));
            Ok(())
        });
    result.unwrap();
    assert!(shared.get() > 1000, "only {} answers were shared, so little was tested", shared.get());
}
