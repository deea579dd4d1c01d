//! Clients that share a real Redis.

use crate::rig::*;
use futures_util::future::join_all;
use testkit::Redis;
use tonic::Code;
use tower_stampede::{Cache, Grpc};

async fn join(redis: &Redis, shop: &Shop) -> (Cache<Grpc>, Client) {
    let cache = cache().redis(redis.url()).unwrap().redis_budget(PATIENCE).build();
    assert!(cache.ready().await);
    let client = shop.behind(Side::Client, &preset(&cache));
    (cache, client)
}

#[tokio::test]
async fn five_hundred_calls_from_four_clients_reach_the_server_once() {
    for (script, expected) in [
        (Script { trailers: &[("x-kept", "1")], ..OK }, Ok(1)),
        (Script { metadata: &[("x-kept", "1")], ..failing(Code::NotFound) }, Err(Code::NotFound)),
    ] {
        let (redis, shop) = (Redis::start().unwrap(), Shop::saying(script));
        let clients = join_all((0..4).map(|_| join(&redis, &shop))).await;

        shop.calls.hold();
        let started =
            join_all(clients.iter().map(|(_, client)| client.start((0..125).map(|_| get(1))))).await;
        shop.calls.release();
        let answers: Vec<_> = join_all(started).await.into_iter().flat_map(Result::unwrap).collect();

        let whole = |answer: &&Answer| gist(answer) == expected && metadata(answer, "x-kept") == "1";
        assert_eq!((answers.iter().filter(whole).count(), shop.calls.count()), (500, 1));
        assert_eq!(served(&answers, "hit; detail=redis"), 375);
    }
}

#[tokio::test]
async fn invalidations_of_a_call_and_of_a_method_reach_other_clients() {
    let (redis, shop) = (Redis::start().unwrap(), Shop::default());
    let ((cache, _), (_, client)) = (join(&redis, &shop).await, join(&redis, &shop).await);
    assert_eq!(client.get(1).await, Ok(1));

    for old in [1, 2] {
        let call = (GET_PRODUCT, &GetProductRequest { id: 1 });
        assert!(
            if old == 1 { cache.invalidate(call) } else { cache.invalidate_method(GET_PRODUCT) }
                .await
                .in_redis()
        );
        let follows = async { while client.get(1).await == Ok(old) {} };
        tokio::time::timeout(PATIENCE, follows).await.unwrap();
        assert_eq!(client.get(1).await, Ok(old + 1));
    }
}

#[tokio::test]
async fn neither_credentials_nor_private_answers_reach_redis() {
    let (redis, shop) =
        (Redis::start().unwrap(), Shop::saying(Script { metadata: &[("x-a", "shared")], ..OK }));
    let mut monitor = Monitor::start(&redis).await;
    let ((_, one), (_, other)) = (join(&redis, &shop).await, join(&redis, &shop).await);

    for client in [&one, &other] {
        assert_eq!(gist(&client.call(get_with(1, &[("authorization", "secret")])).await), Ok(1));
    }
    shop.now_says(Script { metadata: &[("set-cookie", "secret")], ..OK });
    assert_eq!([one.get(1).await, other.get(1).await], [Ok(2), Ok(3)]);

    let commands = monitor.commands(&redis).await;
    assert!(commands.contains("shared") && !commands.contains("secret"));
}
