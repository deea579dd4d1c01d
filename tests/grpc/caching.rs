//! What is stored, under which key, and how it is invalidated.

use crate::rig::*;
use std::collections::HashSet;
use tonic::Code;
use tower_stampede::{Cache, NegativeCacheLayer, SingleFlightLayer, SwrLayer};

#[tokio::test]
async fn hits_and_waiters_get_the_metadata_and_the_trailers() {
    for side in SIDES {
        let shop = Shop::saying(Script { metadata: &[("x-head", "1")], trailers: &[("x-tail", "2")], ..OK });
        let client = shop.cached(side);
        let mut answers = client.crowd(&shop, 20).await;
        answers.push(client.call(get(1)).await);

        for answer in &answers {
            assert_eq!(
                (gist(answer), metadata(answer, "x-head"), metadata(answer, "x-tail")),
                (Ok(1), "1", "2")
            );
        }
        let ways = ["fwd=miss; stored", "fwd=miss; collapsed", "hit; detail=memory"];
        assert_eq!(ways.map(|how| served(&answers, how)), [1, 19, 1], "{side:?}");
    }
}

#[tokio::test]
async fn each_caching_layer_alone_does_its_own_job() {
    let absent = failing(Code::NotFound);
    for side in SIDES {
        for (script, expected) in [(OK, [1, 2, 11]), (absent, [2, 2, 10])] {
            let shops = [(); 3].map(|()| Shop::saying(script));
            let clients = [
                shops[0].behind(side, &SwrLayer::new(&cache().build(), MINUTE)),
                shops[1].behind(side, &SingleFlightLayer::new(&cache().build())),
                shops[2].behind(side, &NegativeCacheLayer::new(&cache().build(), MINUTE)),
            ];
            for (client, shop) in clients.iter().zip(&shops) {
                client.crowd(shop, 10).await;
                assert_eq!(client.get(1).await.err(), script.error);
            }
            assert_eq!(shops.map(|shop| shop.calls.count()), expected, "{side:?}: {script:?}");
        }
    }
}

#[tokio::test]
async fn the_key_is_the_message_and_all_metadata_but_the_per_call_kinds() {
    let per_call: Pairs = &[("traceparent", "1"), ("x-request-id", "2"), ("grpc-timeout", "1M")];
    for side in SIDES {
        for (cache, id, metadata, calls) in [
            (cache(), 2, &[][..], 2),
            (cache(), 0, &[], 2),
            (cache(), 1, &[("authorization", "ann")], if side == Side::Client { 2 } else { 3 }),
            (cache().key_metadata("authorization"), 1, &[("authorization", "ann")], 2),
            (cache(), 1, &[("baggage", "tenant.id=7")], 2),
            (cache(), 1, &[("baggage", "sentry-trace_id=7"), ("cookie", "_ga=7")], 1),
            (cache().ignore_metadata("x-b*"), 1, &[("x-build", "7")], 1),
            (cache(), 1, &[("x-tenant-bin", "AQ")], 2),
            (cache(), 1, per_call, 1),
            (cache().ignore_metadata("X-Build"), 1, &[("x-build", "7")], 1),
            (cache().key_by(|head| Some(head.headers.contains_key("b3"))), 1, &[("b3", "7")], 2),
            (cache().bypass_if(|head| head.headers.contains_key("b3")), 1, &[("b3", "7")], 3),
            (cache().max_body(50), 1, &[], 4),
        ] {
            let shop = Shop::default();
            let client = shop.behind(side, &preset(&cache.build()));
            for _ in 0..2 {
                client.get(1).await.unwrap();
                assert_eq!(client.call(get_with(id, metadata)).await.unwrap().get_ref().id, id);
            }
            assert_eq!(shop.calls.count(), calls, "{side:?}: {id} with {metadata:?}");
        }
    }
}

#[tokio::test]
async fn methods_are_cached_only_if_listed_and_apart_and_long_messages_bypass() {
    let both = || Cache::grpc("test", [GET_PRODUCT, "shop.Catalog/UpdateProduct"]).stream_after(PATIENCE);
    for side in SIDES {
        for (cache, length, versions) in [(cache(), 0, [2, 3]), (both(), 0, [2, 2]), (both(), 70_000, [2, 3])]
        {
            let mut client = Shop::default().behind(side, &preset(&cache.build()));
            client.get(1).await.unwrap();
            // With no name, its bytes are those of the first request.
            let product = Product { id: 1, name: "n".repeat(length), version: 0 };
            for version in versions {
                assert_eq!(gist(&client.stub.update_product(product.clone()).await), Ok(version), "{side:?}");
            }
        }
    }
}

#[tokio::test]
async fn compressed_calls_hit_and_one_invalidation_covers_every_encoding() {
    for side in SIDES {
        let (cache, shop) = (cache().build(), Shop::default());
        let plain = shop.behind(side, &preset(&cache));
        let mut clients = vec![plain.clone(); 4];
        for (client, encoding) in clients.iter_mut().zip(ENCODINGS) {
            client.stub = plain.stub.clone().send_compressed(encoding).accept_compressed(encoding);
        }
        for first in [1, 5] {
            for (client, call) in clients.iter().zip(first..) {
                assert_eq!([client.get(7).await, client.get(7).await], [Ok(call); 2], "{side:?}");
            }
            cache.invalidate((GET_PRODUCT, &GetProductRequest { id: 7 })).await;
        }
    }
}

#[tokio::test]
async fn a_call_a_method_and_a_tag_can_be_invalidated() {
    for side in SIDES {
        let cache =
            cache().key_metadata("authorization").request_type::<GetProductRequest>(GET_PRODUCT).build();
        let shop = Shop::default();
        let client = shop.behind(side, &preset(&cache));
        let all = async || {
            let for_ann = gist(&client.call(get_with(1, &[("authorization", "ann")])).await);
            [for_ann, client.get(1).await, client.get(2).await].map(Result::unwrap)
        };
        assert_eq!(all().await, [1, 2, 3]);

        shop.now_says(Script { metadata: &[("cache-tag", "shoes")], ..OK });
        cache.invalidate((GET_PRODUCT, &GetProductRequest { id: 1 })).await;
        assert_eq!(all().await, [4, 5, 3]);

        shop.now_says(Script { trailers: &[("cache-tag", "boots")], ..OK });
        cache.invalidate_tag("shoes").await;
        assert_eq!(all().await, [6, 7, 3]);
        cache.invalidate_tag("boots").await;
        assert_eq!(all().await, [8, 9, 3]);

        cache.invalidate_method("/shop.Catalog/UpdateProduct").await;
        assert_eq!(all().await, [8, 9, 3]);
        cache.invalidate_method(GET_PRODUCT).await;
        assert_eq!(all().await, [10, 11, 12]);
    }
}

#[tokio::test]
async fn a_private_answer_goes_to_its_own_caller_only() {
    for side in SIDES {
        for script in [
            Script { metadata: &[("set-cookie", "id=1")], ..OK },
            Script { metadata: &[("authorization", "renewed")], ..OK },
            Script { metadata: &[("cache-control", "private")], ..OK },
            Script { trailers: &[("x-session-token", "renewed")], ..OK },
            Script { trailers: &[("cache-control", "no-store")], ..OK },
        ] {
            let shop = Shop::saying(script);
            for client in [shop.cached(side), shop.behind(side, &SingleFlightLayer::new(&cache().build()))] {
                let mut versions: HashSet<_> = client.crowd(&shop, 20).await.iter().map(gist).collect();
                versions.insert(client.get(1).await);
                assert_eq!(versions.len(), 21, "{side:?}: {script:?}");
            }
        }
    }
}

#[tokio::test]
async fn waiters_for_a_private_answer_go_in_parallel() {
    for side in SIDES {
        let shop = Shop::saying(failing(Code::PermissionDenied));
        shop.calls.hold();
        let answers = shop.cached(side).start((0..100).map(|_| get(1))).await;
        shop.calls.allow(1);
        shop.calls.reach(100).await;
        shop.calls.release();
        assert_eq!(served(&answers.await.unwrap(), "fwd=miss; detail=private"), 100, "{side:?}");
    }
}

#[tokio::test]
async fn max_age_in_the_metadata_overrides_the_layers_lifetime() {
    let client =
        Shop::saying(Script { metadata: &[("cache-control", "max-age=0")], ..OK }).cached(Side::Client);
    assert_eq!([client.get(1).await, client.get(1).await], [Ok(1), Ok(2)]);
}

#[tokio::test]
async fn the_age_from_an_earlier_cache_counts_against_max_age() {
    let young = Script { metadata: &[("cache-control", "max-age=60"), ("age", "30")], ..OK };
    let old = Script { metadata: &[("cache-control", "max-age=60"), ("age", "60")], ..OK };
    for (script, second) in [(young, 1), (old, 2)] {
        let client = Shop::saying(script).cached(Side::Client);
        assert_eq!([client.get(1).await, client.get(1).await], [Ok(1), Ok(second)]);
    }
}

#[tokio::test]
async fn a_stream_arrives_at_once_and_even_a_listed_one_is_not_stored() {
    let listed = || Cache::grpc("test", ["/shop.Catalog/WatchProducts"]);
    for side in SIDES {
        for cache in [cache().stream_after(PATIENCE * 2), listed()] {
            let mut client = Shop::default().behind(side, &preset(&cache.build()));
            for call in 1..=2 {
                let watch =
                    tokio::time::timeout(PATIENCE, client.stub.watch_products(WatchProductsRequest {}));
                let mut stream = watch.await.unwrap().unwrap().into_inner();
                assert_eq!(stream.message().await.unwrap().unwrap().version, call, "{side:?}");
            }
        }
    }
}

#[test]
fn a_bad_setting_is_named() {
    for (builder, named) in [
        (Cache::grpc("test", ["GetProduct"]), "GetProduct"),
        (Cache::grpc("test", ["/shop.Catalog/"]), "methods"),
        (Cache::grpc("test", [""; 0]), "methods"),
        (cache().ignore_metadata("x y"), "ignore_metadata"),
        (Cache::grpc("test", ["/shop.Catalog/*"]), "methods"),
        (cache().request_type::<Product>("/shop.Catalog/UpdateProduct"), "request_type"),
    ] {
        assert!(builder.try_build().unwrap_err().to_string().contains(named), "{named}");
    }
}

#[tokio::test]
async fn a_servers_own_lifetime_and_tags_hold() {
    use tower_stampede::{Lifetime, Tags};

    for (lifetime, second_call) in [(MINUTE, 1), (std::time::Duration::ZERO, 2)] {
        let (shop, cache) = (Shop::saying(OK), cache().build());
        let stating =
            tower::util::MapResponseLayer::new(move |mut response: http::Response<tonic::body::Body>| {
                response.extensions_mut().insert(Lifetime::new(lifetime));
                response.extensions_mut().insert(Tags::new(["sale"]));
                response
            });
        let client = shop.behind(Side::Server, &(preset(&cache), stating));
        assert_eq!([client.get(1).await, client.get(1).await], [Ok(1), Ok(second_call)]);
        cache.invalidate_tag("sale").await;
        assert_eq!(client.get(1).await, Ok(second_call + 1));
    }
}
