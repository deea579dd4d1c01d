//! A response that depends on `Referer` or `User-Agent` without `Vary`, or on a credential without a user.

use crate::rig::*;
use axum::body::Body;
use futures_util::stream;
use std::{convert::Infallible, time::Duration};
use tower_stampede::{CacheBuilder, Head, Http};

const WINDOWS: &str = "Mozilla/5.0 (Windows NT 10.0; Win64; x64) Chrome/140.0.0.0 Safari/537.36";
const LINUX: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:142.0) Gecko/20100101 Firefox/142.0";
const IPHONE: &str = "Mozilla/5.0 (iPhone; CPU iPhone OS 18_6 like Mac OS X) Mobile/15E148 Safari/604.1";
const ANDROID: &str = "Mozilla/5.0 (Linux; Android 10; K) Chrome/140.0.0.0 Mobile Safari/537.36";

fn format_request(user_agent: &str) -> String {
    format!("GET /a | user-agent: {user_agent}")
}

#[tokio::test]
async fn a_shared_load_has_no_referer_unless_a_setting_passes_it_on() {
    let requests = ["GET /a | referer: /reset?code=1", "GET /a | referer: /other"];
    for (builder, line, expected_bodies) in [
        (cache(), "200", ["", ""]),
        (cache(), "200 | vary: referer", ["/reset?code=1", "/other"]),
        (cache().key_header("referer"), "200", ["/reset?code=1", "/other"]),
        (cache().ignore_header("referer"), "200", ["/reset?code=1"; 2]),
        (cache().trust_vary(), "200", ["/reset?code=1"; 2]),
    ] {
        let node = Backend::echoing("referer", line).behind(&builder.build()).on_http1().await;
        assert_eq!(node.send_each(requests).await, expected_bodies);
    }
}

#[tokio::test]
async fn a_backend_that_requires_a_referer_gets_each_callers_own() {
    let backend = Backend::new(|request, _| {
        response(if request.headers.contains_key("referer") { "200" } else { "403" }, "")
    });
    let node = backend.cached().on_http1().await;
    for (line, expected_status) in
        [("GET /a | referer: /b", 200), ("GET /a", 403), ("GET /a | referer: /c", 200)]
    {
        assert_eq!(node.send(line).await.status, expected_status);
    }
}

#[tokio::test]
async fn mobile_devices_share_one_entry_and_other_clients_another() {
    for (builder, expected_call_numbers) in
        [(cache(), [1, 2, 1, 2]), (cache().ignore_header("user-*"), [1; 4]), (cache().trust_vary(), [1; 4])]
    {
        let node = Backend::answering("200").behind(&builder.build()).on_http1().await;
        for (user_agent, number) in [IPHONE, WINDOWS, ANDROID, LINUX].into_iter().zip(expected_call_numbers) {
            assert_eq!(node.send(&format_request(user_agent)).await.body, format!("call {number}"));
        }
    }
}

#[tokio::test]
async fn a_response_that_contains_the_user_agent_is_neither_stored_nor_shared() {
    let create_responses: [fn(&str) -> axum::response::Response; _] = [
        |user_agent| response("200", user_agent.to_owned()),
        |user_agent| response("200", format!("<p>{}</p>", user_agent.replace('/', "&#x2F;"))),
        |user_agent| response("404", user_agent.replace('/', "\\/")),
        |user_agent| response(&format!("200 | x-client: {user_agent}"), ""),
    ];
    for create_response in create_responses {
        let backend =
            Backend::new(move |request, _| create_response(request.headers["user-agent"].to_str().unwrap()));
        let (node, lines) = (backend.cached().on_http1().await, [WINDOWS, LINUX].map(format_request));
        let mut responses = node.crowd(&backend, &lines).await;
        responses.extend([node.send(&lines[0]).await, node.send(&lines[1]).await]);
        for (response, expected) in responses.iter().zip(["Windows", "Linux"].into_iter().cycle()) {
            assert!((response.header("x-client") + &response.body).contains(expected), "{response:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_that_contains_the_user_agent_is_not_stored() {
    let backend = Backend::new(|request, _| {
        let user_agent = request.headers["user-agent"].as_bytes().to_vec();
        let chunk = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok::<_, Infallible>(user_agent)
        };
        response("200 | cache-control: max-age=60", Body::from_stream(stream::once(chunk)))
    });
    let lines = [WINDOWS, LINUX].map(format_request);
    assert_eq!(backend.cached().send_each([&lines[0], &lines[1]]).await, [WINDOWS, LINUX]);
}

#[tokio::test]
async fn a_response_that_contains_the_user_agent_is_stored_if_the_key_covers_that() {
    for (builder, line) in [(cache(), "200 | vary: user-agent"), (cache().key_header("user-agent"), "200")] {
        let backend = Backend::echoing("user-agent", line);
        let (node, [windows, linux]) =
            (backend.behind(&builder.build()), [WINDOWS, LINUX].map(format_request));
        assert_eq!(
            node.send_each([&windows, &linux, &windows, &linux]).await,
            [WINDOWS, LINUX, WINDOWS, LINUX]
        );
        assert_eq!(backend.calls.count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_user_agent_that_is_a_part_of_the_page_does_not_end_its_entry() {
    let backend = Backend::answering("200 | cache-control: max-age=1, stale-if-error=60");
    let node = backend.cached();
    node.send("GET /a").await;
    tokio::time::sleep(secs(2)).await;
    assert_eq!(node.send("GET /a | user-agent: call 2").await.body, "call 2");
    backend.now_answers("503");
    assert_eq!(node.send("GET /a").await.gist(), (200, "call 1"));
}

fn find_user(head: Head<'_>) -> Option<String> {
    Some(head.headers.get("x-user")?.to_str().ok()?.to_owned())
}

#[tokio::test]
async fn an_ignored_credential_without_a_user_bypasses() {
    let cases: [(CacheBuilder<Http>, _); _] = [
        (cache().ignore_header("authorization"), "authorization: Bearer service"),
        (cache().ignore_header("x-api-key"), "x-api-key: service"),
        (cache().ignore_cookie("id"), "cookie: _ga=1; id=guest"),
        (cache().ignore_header("cookie"), "cookie: id=guest"),
        (cache().ignore_header("cookie").key_cookie("id"), "cookie: id=guest"),
        (cache().public(), "authorization: Bearer service"),
        (cache().public(), "cookie: id=guest"),
    ];
    for (builder, credential) in cases {
        let node = Backend::answering("200").behind(&builder.user_by(find_user).build()).on_http1().await;
        let (without_user, with_user) =
            (format!("GET /a | {credential}"), format!("GET /a | {credential} | x-user: 1"));
        let anonymous = "GET /a | cookie: _ga=1 | postman-token: 1";
        assert_eq!(
            node.send_each([&without_user, "GET /a", anonymous, &without_user, &with_user, &with_user]).await,
            ["call 1", "call 2", "call 2", "call 3", "call 4", "call 4"],
            "{credential}"
        );
    }
}

#[tokio::test]
async fn chat_widgets_and_api_tools_share_an_entry_and_a_consent_cookie_bypasses() {
    let node = Backend::answering("200").cached();
    let lines = [
        "GET /a | cookie: intercom-id-ab12=1; intercom-session-ab12=2; intercom-device-id-ab12=3",
        "GET /a | cookie: _hjFirstSeen=1; _hjIncludedInSessionSample_7=0; __zlcmid=4",
        "GET /a | postman-token: 5",
        "GET /a | cookie: OptanonConsent=groups",
    ];
    assert_eq!(node.send_each(lines).await, ["call 1", "call 1", "call 1", "call 2"]);
}
