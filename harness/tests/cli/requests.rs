//! Logins, keys from files, variables and gRPC.

use std::collections::BTreeSet;

use crate::folder::{Folder, expect};
use crate::{SERVICE, calm, phase, request};

const VISITORS: &str = r#"
[login]
path = "/login"
sessions = 2
body = "user{key}:{env.PASSWORD}"
capture = { token = '"token":"(.*?)"' }

[[request]]
name = "member"
path = "/note/{key}"
keys = { file = "slugs" }
headers = { Authorization = "{login.token}" }

[[request]]
name = "stranger"
path = "/note/stranger"
anonymous = true
"#;

const CALLS: &str = r#"
[[request]]
name = "read"
path = "/shop.Catalog/GetProduct"
grpc.file = "shop.proto"
body = '{"id": {key}}'
keys.count = 5
expect.contains = '"name":"product {key}"'

[[request]]
name = "absent"
path = "/shop.Catalog/GetProduct"
grpc.file = "shop.proto"
expect.status = "NOT_FOUND"

[[request]]
name = "write"
path = "/shop.Catalog/UpdateProduct"
grpc.file = "shop.proto"
"#;

#[test]
fn each_session_keeps_its_own_cookie_and_token() {
    let folder = Folder::new(&[SERVICE, VISITORS, &calm("1s")]);
    folder.write("slugs", "green tea?\n");
    let run = |password, arguments| folder.command(arguments).env("PASSWORD", password).output().unwrap();

    expect(run("open sesame", "chaos chaos.toml --logs logs"), 0, "PASSED");
    assert_eq!(
        folder.read("notes").lines().collect::<BTreeSet<_>>(),
        BTreeSet::from([
            "/note/green%20tea%3F user=user1 of-user1",
            "/note/green%20tea%3F user=user2 of-user2",
            "/note/stranger - -",
        ])
    );
    assert!(folder.read("logs/chaos/protected/goose.txt").contains("50 [200]"));

    assert!(!expect(run("hunter2", "chaos chaos.toml"), 2, "failed: status 403").contains("hunter2"));
    assert!(!expect(run("hunter2", "check chaos.toml"), 0, "user1:{env.PASSWORD}").contains("hunter2"));
    folder.expect("check chaos.toml", 2, "PASSWORD is not set");
}

#[test]
fn grpc_calls_are_made_from_a_proto_file_or_a_descriptor_set() {
    let gates = "read.success >= 100%', 'absent.success >= 100%', 'write.shed >= 100%";
    let scenario = [SERVICE, CALLS, &phase("calls", "500ms", "[]", gates)].concat();
    let folder = Folder::new(&[&scenario]);
    folder.write("shop.proto", include_str!("../../../testkit/proto/shop.proto"));
    folder.expect("chaos chaos.toml", 0, "UNAVAILABLE");

    let mut compiler = protox::Compiler::new([folder.dir.path()]).unwrap();
    let set = compiler.open_file("shop.proto").unwrap().encode_file_descriptor_set();
    std::fs::write(folder.dir.path().join("shop.binpb"), set).unwrap();
    folder.write("chaos.toml", &scenario.replace("shop.proto", "shop.binpb"));
    folder.expect("chaos chaos.toml", 0, "PASSED");

    for (right, wrong, words) in [
        ("UpdateProduct", "Update", "it has: /shop.Catalog/GetProduct"),
        ("UpdateProduct", "WatchProducts", "only unary calls"),
        (r#""id""#, r#""number""#, "no shop.GetProductRequest in JSON"),
    ] {
        folder.write("chaos.toml", &scenario.replace(right, wrong));
        folder.expect("check chaos.toml", 2, words);
    }
}

#[test]
fn a_secret_that_the_service_echoes_is_not_printed() {
    let folder = Folder::new(&[SERVICE, &request("/echo/{env.KEY}"), &calm("500ms")]);
    let output = folder.command("chaos chaos.toml").env("KEY", "hunter 2").output().unwrap();
    assert!(!expect(output, 1, r#"body "/echo/{env.KEY}""#).contains("hunter"));
}

#[test]
fn a_login_that_leaves_nothing_to_send_gives_no_verdict() {
    let folder =
        Folder::new(&[SERVICE, "login.path = '/status/302'\n", &request("/status/401"), &calm("500ms")]);
    folder.expect("chaos chaos.toml", 2, "answered 302, but set no cookie");
}
