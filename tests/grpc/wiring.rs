//! The ways that an application puts the layers on a channel or a server, with no type erased.

use crate::rig::*;
use tonic::{
    Code, Request, Status,
    service::{InterceptorLayer, LayerExt, Routes},
    transport::{Channel, Server},
};
use tower::{Layer, ServiceBuilder};
use tower_stampede::{
    CircuitBreakerLayer, ConcurrencyLimitLayer, Grpc, NegativeCacheLayer, SingleFlightLayer, Stampede,
    SwrLayer,
};

#[tokio::test]
async fn a_clients_interceptor_gives_each_credential_its_own_entry() {
    let protected: Stampede<Grpc, Channel> = preset(&cache().build()).layer(Shop::default().channel());
    for (user, call) in [("ann", 1), ("bob", 2), ("ann", 1)] {
        let mut client =
            CatalogClient::with_interceptor(protected.clone(), move |mut request: Request<()>| {
                request.metadata_mut().insert("authorization", user.parse().unwrap());
                Ok(request)
            });
        let spawned = tokio::spawn(async move { client.get_product(get(1)).await });
        assert_eq!(gist(&spawned.await.unwrap()), Ok(call));
    }
}

#[tokio::test]
async fn a_servers_interceptor_checks_every_call_and_can_key_it() {
    #[derive(Clone)]
    struct Tenant(char);
    let authenticate = |mut request: Request<()>| {
        let token = request.metadata_mut().remove("authorization").ok_or(Status::unauthenticated("who?"))?;
        request.extensions_mut().insert(Tenant(token.as_bytes()[0].into()));
        Ok(request)
    };
    let cache = cache().key_by(|head| Some(head.extensions.get::<Tenant>()?.0)).build();
    let (incoming, channel) = socket();
    let mut server = Server::builder().layer(InterceptorLayer::new(authenticate)).layer(preset(&cache));
    tokio::spawn(server.add_service(CatalogServer::new(Shop::default())).serve_with_incoming(incoming));

    for (metadata, expected) in [
        (&[("authorization", "a-1")][..], Ok(1)),
        (&[("authorization", "a-2")], Ok(1)),
        (&[("authorization", "b-1")], Ok(2)),
        (&[], Err(Code::Unauthenticated)),
    ] {
        assert_eq!(
            gist(&CatalogClient::new(channel.clone()).get_product(get_with(1, metadata)).await),
            expected
        );
    }
}

#[tokio::test]
async fn the_five_layers_stack_on_a_channel_and_on_a_server() {
    let five = |cache| {
        ServiceBuilder::new()
            .layer(SwrLayer::new(&cache, MINUTE))
            .layer(NegativeCacheLayer::new(&cache, MINUTE))
            .layer(SingleFlightLayer::new(&cache))
            .layer(CircuitBreakerLayer::grpc())
            .layer(ConcurrencyLimitLayer::grpc())
    };
    let (shop, (incoming, channel)) = (Shop::default(), socket());
    let mut server = Server::builder().layer(five(cache().build()));
    tokio::spawn(server.add_service(CatalogServer::new(shop.clone())).serve_with_incoming(incoming));

    for (id, script, expected) in [(1, OK, Ok(1)), (2, failing(Code::NotFound), Err(Code::NotFound))] {
        shop.now_says(script);
        let caches = [cache().build(), cache().build()];
        for cache in caches {
            let mut client = CatalogClient::new(five(cache.clone()).service(channel.clone()));
            for _ in 0..2 {
                assert_eq!(gist(&client.get_product(get(id)).await), expected);
            }
            assert_eq!((cache.stats().misses, cache.stats().memory_hits), (1, 1));
        }
        assert_eq!(shop.calls.count() as u64, id);
    }
}

async fn assert_cached(routes: Routes) {
    let (incoming, channel) = socket();
    tokio::spawn(Server::builder().add_routes(routes).serve_with_incoming(incoming));
    let mut client = CatalogClient::new(channel);
    for (id, call) in [(1, 1), (2, 2), (1, 1)] {
        assert_eq!(gist(&client.get_product(get(id)).await), Ok(call));
    }
}

#[tokio::test]
async fn one_service_of_a_server_can_be_wrapped() {
    assert_cached(Routes::new(preset(&cache().build()).named_layer(CatalogServer::new(Shop::default()))))
        .await;
}

#[tokio::test]
async fn services_in_an_axum_router_can_be_wrapped() {
    let router = Routes::new(CatalogServer::new(Shop::default())).into_axum_router();
    assert_cached(router.layer(preset(&cache().build())).into()).await;
}
