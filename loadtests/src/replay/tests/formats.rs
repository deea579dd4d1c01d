use super::*;

#[test]
fn every_format_gives_the_path_and_the_time() {
    for text in [
        r#"192.0.2.1 - - [01/Jan/2024:12:00:00 +0000] "GET /a?b=1 HTTP/1.1" 200 5"#,
        r#"[2001:db8::1] - jo [01/Jan/2024:13:00:00 +0100] "GET /a?b=1 HTTP/2.0" 200 5 "-" "A \"b\"" 0.3"#,
        r#"shop:80 "192.0.2.1, 192.0.2.2" [2024-01-01T12:00:00Z] "GET http://shop.invalid/a?b=1 HTTP/1.0" 200"#,
        r#"::1 - - [01/Jan/2024:12:00:00 +0000] "GET /a?b=1 HTTP/1.1" 200 5 "https://cut"#,
        r#"{"time_iso8601":"2024-01-01T12:00:00+00:00","request":"GET /a?b=1 HTTP/1.1"}"#,
        r#"{"ts":1704110400.0,"request":{"method":"GET","uri":"/a?b=1"}}"#,
        r#"{"timestamp":1704110400000,"time":0.25,"url":"https://shop.invalid/a?b=1"}"#,
        r#"{"time":"2024-01-01 12:00:00","method":"get","path":"/a?b=1"}"#,
        r#"2024-01-01T12:00:00Z stdout F {"method":"GET","uri":"/a","args":"b=1"}"#,
        r#"{"time":"2024-01-01T12:00:00Z","path":"/a","url":"http://shop.invalid/a?b=1","query":"b=1"}"#,
        r#"{"time":"2024-01-01T12:00:00Z","req":{"method":"GET","path":"/a","query":{"b":1}}}"#,
        r#"{"time":"2024-01-01T12:00:00Z","log":"GET /a?b=1\n"}"#,
        "2024-01-01T12:00:00Z app: method=GET path=/a?b=1",
        "#Fields: date time cs-uri-stem cs-uri-query\n2024-01-01 12:00:00 /a b=1",
    ] {
        let entry = first_entry(text);
        assert_eq!((&*entry.path, entry.time), ("/a?b=1", Some(NOON)), "{text}");
    }
}

#[test]
fn every_format_gives_the_status_and_skips_writes() {
    for (start, row, end) in [
        ("", r#"/logs/old.log:::1 - - [x] "METHOD /a?b=1 HTTP/1.1" 404 5 "http://shop.invalid/""#, ""),
        ("", r#"h2 lb 0.1 0.1 0.1 404 - 30 200 "METHOD https://shop.invalid:443/a?b=1 HTTP/2.0" "curl""#, ""),
        (
            "",
            r#"{"http":{"request":{"method":"METHOD"},"response":{"status_code":404}},"url":{"path":"/a","query":"b=1"}}"#,
            "",
        ),
        ("", r#"{"log":"::1 - - [x] \"METHOD /a?b=1 HTTP/1.1\" 404 5\n","stream":"stdout"}"#, ""),
        ("", r#"web-1 | {"httpMethod":"METHOD","path":"/a?b=1","status":"404","target":"shop::web"}"#, ""),
        ("", r#"/logs/old.log:method=METHOD msg="a path=/c" path="/a?b=1" status=404"#, ""),
        ("", "METHOD /a?b=1 404 0.5 ms", ""),
        (
            "#Fields: cs-method cs-uri-stem cs(User-Agent) sc-status cs-uri-query\n",
            "METHOD\t/a\tA b\t404\tb=1",
            "",
        ),
        ("path,method,status\n", "/a?b=1,METHOD,404", ""),
        (
            "Visits, all\r\n\r\nNote;URL;Method;Status Code\r\n",
            "\"x;\ny\";\"/a?b=1\";METHOD;404\r",
            ";;;\r\n",
        ),
        ("Method\tPath\tStatus\n", "METHOD\t/a?b=1\t404", ""),
        ("[", r#"{"method":"METHOD","path":"/a?b=1","status":404},"#, "{}]"),
    ] {
        let rows = ["POST", "HEAD"].map(|method| row.replace("METHOD", method) + "\n").concat();
        assert_eq!(requests(&format!("{start}{rows}{end}")), ["HEAD /a?b=1 404"], "{row}");
    }
}

#[test]
fn a_har_file_may_be_one_long_line_or_cut_off() {
    let entry = |method, status| {
        serde_json::json!({
            "startedDateTime": "2024-01-01T12:00:00Z",
            "time": 12.5,
            "request": {"method": method, "url": "https://shop.invalid/a?b=1", "queryString": [{"name": "b"}]},
            "response": {"status": status, "content": {"text": "x".repeat(70_000)}},
        })
    };
    let entries = [entry("GET", 304), entry("PUT", 200), entry("GET", 0)];
    let har = serde_json::json!({"log": {"version": "1.2", "entries": entries}}).to_string();
    assert_eq!(requests(&har), ["GET /a?b=1 304", "GET /a?b=1 -"]);
    assert_eq!(first_entry(&har).time, Some(NOON));

    let cut = open(&har.as_bytes()[..100_000]).0.unwrap().to_string();
    assert!(cut.ends_with("1 request over 1 s\n  skipped 1 record: cut off (first at record 2)"), "{cut}");
}

#[test]
fn a_list_needs_only_paths() {
    let list = "# a, b\n// a comment\n \r\n/a b\n  HEAD /a\r\nhttps://shop.invalid?a\n/b\t301\nGET /c 250 ms\n/d?e={\"f\":1}";
    let expected = ["GET /a b -", "HEAD /a -", "GET /?a -", "GET /b 301", "GET /c -", "GET /d?e={\"f\":1} -"];
    assert_eq!(requests(list), expected);
    assert!(!open(list.as_bytes()).0.unwrap().to_string().contains("skipped"));
}

#[test]
fn a_path_without_a_method_is_no_request_where_others_have_one() {
    let config = r#"{"msg":"loaded","path":"/etc/shop.toml"}"#;
    let log = format!("{config}\n{}\n{config}", r#"{"method":"GET","path":"/a"}"#);
    assert_eq!(requests(&log), ["GET /a -"]);
    let summary = open(log.as_bytes()).0.unwrap().to_string();
    assert!(summary.contains("skipped 2 lines: a path but no method (first at line 1)"));
}

#[test]
fn a_table_without_methods_is_sent_as_get_and_says_so() {
    let table = "path,status\ntext,code\n/a,200.0";
    assert_eq!(requests(table), ["GET /a 200"]);
    assert!(open(table.as_bytes()).0.unwrap().to_string().contains("every request is sent as GET"));
}

#[test]
fn a_skipped_line_has_its_reason() {
    for (text, reason) in [
        (r#"::1 - - [x] "DELETE /a HTTP/1.1" 200 5"#, "neither GET nor HEAD"),
        (r#"{"method":"POST","path":"/a"}"#, "neither GET nor HEAD"),
        (r#"{"method":"GET","request":"POST /a HTTP/1.1"}"#, "neither GET nor HEAD"),
        (r#"::1 - - [x] "GET /a/cut"#, "cut off"),
        (r#"/logs/old.log:::1 - - [x] "GET /a/cut"#, "cut off"),
        (r#"{"path":"/a/cut"#, "cut off"),
        ("path,method\n/a/cut", "cut off"),
        (r#"::1 - - [x] "-" 408 0 "https://shop.invalid/a" "-""#, "no request"),
        (r#"{"level":"info"}"#, "no request"),
        (r#"{"msg":"/etc/shop.toml is missing"}"#, "no request"),
        ("/a\r/b", "lines that end in CR alone"),
        ("path,method\n/a,", "a path but no method"),
        ("products/1", "no request"),
    ] {
        let error = refusal(text);
        assert!(error.contains(&format!("skipped 1 line: {reason}")), "{text}: {error}");
    }
}
