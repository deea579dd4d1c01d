//! No caller gets another's answer.

use crate::rig::*;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};
use tonic::{
    Code, Request, Status,
    service::InterceptorLayer,
    transport::{
        Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig, server::TcpIncoming,
    },
};
use tower_stampede::{CacheBuilder, Grpc};

/// A server with `check` inside the cache.
fn checked(
    check: impl FnMut(Request<()>) -> Result<Request<()>, Status> + Clone + Send + Sync + 'static,
) -> CatalogClient<tonic::transport::Channel> {
    let (incoming, channel) = socket();
    let mut server = Server::builder().layer(preset(&cache().build())).layer(InterceptorLayer::new(check));
    tokio::spawn(server.add_service(CatalogServer::new(Shop::default())).serve_with_incoming(incoming));
    CatalogClient::new(channel)
}

#[tokio::test]
async fn a_revoked_token_is_refused_by_a_check_inside_the_cache() {
    for metadata in [&[("authorization", "ann")], &[("x-api-key", "ann")], &[("cookie", "id=ann")]] {
        let revoked = Arc::new(AtomicBool::new(false));
        let is_revoked = revoked.clone();
        let mut client =
            checked(
                move |request| {
                    if is_revoked.load(Relaxed) { Err(Status::unauthenticated("")) } else { Ok(request) }
                },
            );
        assert_eq!(gist(&client.get_product(get_with(1, metadata)).await), Ok(1));
        revoked.store(true, Relaxed);
        assert_eq!(gist(&client.get_product(get_with(1, metadata)).await), Err(Code::Unauthenticated));
    }
}

#[tokio::test]
async fn a_call_for_inside_addresses_is_answered_and_never_stored() {
    for refusal in [Code::PermissionDenied, Code::Unauthenticated, Code::ResourceExhausted] {
        let mut client = checked(move |request| match request.remote_addr() {
            Some(peer) if !peer.ip().is_loopback() => Err(Status::new(refusal, "")),
            _ => Ok(request),
        });
        for call in 1..=100 {
            assert_eq!(gist(&client.get_product(get(1)).await), Ok(call), "{refusal:?}");
        }
    }
}

#[tokio::test]
async fn an_identity_in_the_extensions_bypasses_until_it_is_declared() {
    #[derive(Clone)]
    struct Tenant;
    let identify = |mut request: Request<()>| {
        request.extensions_mut().insert(Tenant);
        Ok(request)
    };
    for (cache, second) in [(cache(), 2), (cache().ignore_extension::<Tenant>(), 1)] {
        let (incoming, channel) = socket();
        let mut server =
            Server::builder().layer(InterceptorLayer::new(identify)).layer(preset(&cache.build()));
        tokio::spawn(server.add_service(CatalogServer::new(Shop::default())).serve_with_incoming(incoming));
        for call in [1, second] {
            assert_eq!(gist(&CatalogClient::new(channel.clone()).get_product(get(1)).await), Ok(call));
        }
    }
}

/// The calls that answer two requests over TLS.
async fn over_tls(cache: CacheBuilder<Grpc>, with_a_client_certificate: bool) -> [Result<u64, Code>; 2] {
    let keys = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let identity = Identity::from_pem(keys.cert.pem(), keys.signing_key.serialize_pem());
    let root = Certificate::from_pem(keys.cert.pem());
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("https://{}", incoming.local_addr().unwrap());

    let tls = ServerTlsConfig::new()
        .identity(identity.clone())
        .client_ca_root(root.clone())
        .client_auth_optional(true);
    let mut server = Server::builder().tls_config(tls).unwrap().layer(preset(&cache.build()));
    tokio::spawn(server.add_service(CatalogServer::new(Shop::default())).serve_with_incoming(incoming));

    let tls = ClientTlsConfig::new().ca_certificate(root).domain_name("localhost");
    let tls = if with_a_client_certificate { tls.identity(identity) } else { tls };
    let mut client =
        CatalogClient::new(Endpoint::new(url).unwrap().tls_config(tls).unwrap().connect().await.unwrap());
    [gist(&client.get_product(get(1)).await), gist(&client.get_product(get(1)).await)]
}

#[tokio::test]
async fn tls_hits_but_a_client_certificate_bypasses() {
    assert_eq!(over_tls(cache(), false).await, [Ok(1), Ok(1)]);
    assert_eq!(over_tls(cache(), true).await, [Ok(1), Ok(2)]);
    assert_eq!(over_tls(cache().public(), true).await, [Ok(1), Ok(1)]);
}

#[tokio::test]
async fn ids_and_counters_go_to_their_own_caller_only() {
    for side in SIDES {
        let script =
            Script { metadata: &[("x-request-id", "1")], trailers: &[("ratelimit-remaining", "9")], ..OK };
        let client = Shop::saying(script).cached(side);
        for expected in [["1", "9"], ["", ""]] {
            let answer = client.call(get(1)).await;
            assert_eq!(gist(&answer), Ok(1));
            assert_eq!(["x-request-id", "ratelimit-remaining"].map(|name| metadata(&answer, name)), expected);
        }
    }
}

#[tokio::test]
async fn an_invalidation_covers_a_client_that_sends_one_more_field() {
    let typed = || cache().request_type::<GetProductRequest>(GET_PRODUCT);
    for side in SIDES {
        for (cache, then) in [(typed(), [3, 2]), (cache(), [3, 4])] {
            let cache = cache.build();
            let client = Shop::default().behind(side, &preset(&cache));
            let both =
                async || [client.get_with_another_field(1).await, client.get(2).await].map(Result::unwrap);
            assert_eq!([both().await, both().await], [[1, 2]; 2]);
            cache.invalidate((GET_PRODUCT, &GetProductRequest { id: 1 })).await;
            assert_eq!(both().await, then, "{side:?}");
        }
    }
}

#[tokio::test]
async fn the_key_filter_does_not_turn_away_a_client_that_sends_one_more_field() {
    for (cache, unknown) in
        [(cache().request_type::<GetProductRequest>(GET_PRODUCT), Err(Code::NotFound)), (cache(), Ok(2))]
    {
        let cache = cache.build();
        let scan = cache.filter_keys(0.0001, async |keys| {
            keys.insert((GET_PRODUCT, &GetProductRequest { id: 1 }));
            Ok::<_, Status>(())
        });
        scan.await.unwrap();
        let client = Shop::default().behind(Side::Server, &preset(&cache));
        assert_eq!([client.get_with_another_field(1).await, client.get(2).await], [Ok(1), unknown]);
    }
}
