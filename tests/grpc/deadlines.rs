//! Each caller keeps its own deadline.

use crate::rig::*;
use std::time::Duration;
use tonic::{Code, Request};

fn hurried() -> Request<GetProductRequest> {
    let mut request = get(1);
    request.set_timeout(Duration::from_millis(500));
    request
}

/// Past a socket, tonic's own timers race ours, and they say `CANCELLED`.
fn assert_timed_out(answers: Vec<Answer>, side: Side) {
    let code = gist(&answers[0]).unwrap_err();
    assert!(
        code == Code::DeadlineExceeded || (side, code) == (Side::Server, Code::Cancelled),
        "{side:?}: {code:?}"
    );
}

#[tokio::test]
async fn a_short_deadline_fails_its_own_caller_whether_it_leads_or_waits() {
    for side in SIDES {
        for hurried_leads in [true, false] {
            let shop = Shop::default();
            let client = shop.cached(side);
            shop.calls.hold();
            let (first, second) = if hurried_leads { (hurried(), get(1)) } else { (get(1), hurried()) };
            let (first, second) = (client.start([first]).await, client.start([second]).await);
            let (hurried, patient) = if hurried_leads { (first, second) } else { (second, first) };

            assert_timed_out(hurried.await.unwrap(), side);
            shop.calls.release();
            assert_eq!(gist(&patient.await.unwrap()[0]), Ok(1), "{side:?}");
            assert_eq!((shop.calls.count(), shop.calls.last("grpc-timeout")), (1, None), "{side:?}");
        }
    }
}

#[tokio::test]
async fn a_load_fills_the_cache_after_its_only_caller_has_timed_out() {
    for side in SIDES {
        let (cache, shop) = (cache().build(), Shop::default());
        let client = shop.behind(side, &preset(&cache));
        shop.calls.hold();
        assert_timed_out(vec![client.call(hurried()).await], side);
        shop.calls.release();

        until("the load", || cache.stats().entries == 1).await;
        assert_eq!(client.get(1).await, Ok(1), "{side:?}");
    }
}

#[tokio::test]
async fn a_load_that_hangs_ends_at_the_caches_own_deadline() {
    for side in SIDES {
        let shop = Shop::default();
        let client = shop.behind(side, &preset(&cache().load_timeout(Duration::from_millis(200)).build()));
        shop.calls.hold();
        assert_eq!(client.get(1).await, Err(Code::DeadlineExceeded), "{side:?}");
    }
}

#[tokio::test]
async fn a_call_that_is_not_cached_takes_its_deadline_to_the_server() {
    let shop = Shop::default();
    let mut request = Request::new(Product::default());
    request.set_timeout(MINUTE);
    shop.cached(Side::Client).stub.update_product(request).await.unwrap();
    assert!(shop.calls.last("grpc-timeout").is_some());
}
