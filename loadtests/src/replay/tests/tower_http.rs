use itertools::Itertools;

use super::*;

const TEXT: &str = r#"2024-01-01T11:59:00Z  INFO shop: listening url=http://127.0.0.1:3000
2024-01-01T12:00:00Z DEBUG request{method=GET uri=/a?b=1 version=HTTP/1.1}: tower_http::trace::on_request: started processing request
2024-01-01T12:00:01Z DEBUG request{method=GET uri=/a?b=1 version=HTTP/1.1}: tower_http::trace::on_request: started processing request
2024-01-01T12:00:01Z  INFO request{method=GET uri=/a?b=1 version=HTTP/1.1}:load{id=1}: shop: called url=http://db.invalid/x status=204
2024-01-01T12:00:02Z DEBUG request{method=POST uri=/c version=HTTP/1.1}: tower_http::trace::on_request: started processing request
2024-01-01T12:00:02Z DEBUG request{method=GET uri=/a?b=1 version=HTTP/1.1}: tower_http::trace::on_response: finished processing request latency=2 ms status=500
2024-01-01T12:00:02Z ERROR request{method=GET uri=/a?b=1 version=HTTP/1.1}: tower_http::trace::on_failure: response failed classification=Status code: 500 latency=2 ms
2024-01-01T12:00:03Z DEBUG request{method=GET uri=/a?b=1 version=HTTP/1.1}: tower_http::trace::on_response: finished processing request latency=2 ms status=500
2024-01-01T12:00:03Z DEBUG request{method=GET uri=/a?b=1 version=HTTP/1.1}: tower_http::trace::on_eos: end of stream stream_duration=1 ms
2024-01-01T12:00:04Z DEBUG request{method=HEAD uri=/cancelled version=HTTP/1.1 headers={"host": "x"}}: tower_http::trace::on_request: started processing request"#;

#[test]
fn each_traced_request_counts_once() {
    let expected = ["GET /a?b=1 500", "GET /a?b=1 500", "HEAD /cancelled -"];
    let coloured =
        TEXT.replace("method=", "\x1b[3mmethod\x1b[0m\x1b[2m=\x1b[0m").replace("}:", "\x1b[1m}\x1b[0m:");
    let in_docker = coloured.lines().map(|line| serde_json::json!({"log": line})).join("\n");
    for text in [TEXT, &coloured, &in_docker] {
        assert_eq!(requests(text), expected);
        assert_eq!(first_entry(text).time, Some(NOON));
    }
    let reversed = TEXT.lines().rev().join("\n");
    assert_eq!(requests(&reversed).into_iter().rev().collect_vec(), expected);
}

#[test]
fn json_events_count_once_with_span_or_spans() {
    let span = r#"{"method":"GET","uri":"/a","name":"request"}"#;
    for spans in [
        format!(r#""span":{span}"#),
        format!(r#""spans":[{span}]"#),
        format!(r#""span":{span},"spans":[{span}]"#),
    ] {
        let events = [
            r#""message":"started processing request""#,
            r#""message":"read","path":"/etc/x","status":204"#,
            r#""message":"finished processing request","status":404"#,
        ];
        let text = events.map(|event| format!(r#"{{"fields":{{{event}}},"target":"shop::web",{spans}}}"#));
        assert_eq!(requests(&text.join("\n")), ["GET /a 404"]);
    }
}

#[test]
fn compact_lines_count_once() {
    let events = ["started processing request", "cache miss", "finished processing request status=200"];
    let text = events.map(|event| format!("DEBUG request: shop: {event} method=GET uri=/a")).join("\n");
    assert_eq!(requests(&text), ["GET /a 200"]);
}

#[test]
fn without_the_default_events_those_with_a_status_count() {
    let text =
        "INFO http{method=GET uri=/a}: shop: begun\nINFO http{method=GET uri=/a}: shop: done status=200 OK";
    assert_eq!(requests(text), ["GET /a 200"]);
}
