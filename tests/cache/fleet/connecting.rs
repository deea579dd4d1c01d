//! Every way to reach one Redis, and what managed servers refuse or change.

use super::{Node, PATIENT, keys, shares_and_invalidates};
use crate::{logs::Logs, source::*};
use parking_lot::Mutex;
use std::{convert::Infallible, sync::Arc};
use testkit::{CallCounter, Link, Proxy, Redis};
use tower_stampede::RedisLink;

#[tokio::test]
async fn an_acl_user_needs_only_the_documented_rights_and_no_channels() {
    let redis = Redis::start().unwrap();
    let rights = "+@scripting +@read +@write +@pubsub +@connection +select ~stampede:*";
    for (user, channels) in [("hears", "resetchannels &stampede:*"), ("polls", "resetchannels")] {
        let rule = format!("ACL SETUSER {user} on >p@ss/w#rd {rights} {channels}");
        redis.run::<()>(&rule.split(' ').collect::<Vec<_>>()).unwrap();
    }
    shares_and_invalidates(|| {
        RedisLink::new(format!("redis://hears:p%40ss%2Fw%23rd@{}/1", redis.addr())).unwrap()
    })
    .await;
    shares_and_invalidates(|| {
        RedisLink::builder(redis.url()).unwrap().credentials("polls", "p@ss/w#rd").build().unwrap()
    })
    .await;
}

#[tokio::test]
async fn a_unix_socket_with_a_password() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("redis.sock");
    let redis = Redis::start_with(&["--unixsocket", socket.to_str().unwrap()]).unwrap();
    redis.run::<()>(&["CONFIG", "SET", "requirepass", "secret"]).unwrap();
    shares_and_invalidates(|| RedisLink::new(format!("unix://{}?pass=secret", socket.display())).unwrap())
        .await;
}

#[tokio::test]
async fn a_server_that_lacks_info_time_and_resp3() {
    let lacking =
        ["INFO", "TIME", "HELLO", "CONFIG", "CLIENT"].map(|command| ["--rename-command", command, ""]);
    let redis = Redis::start_with(lacking.as_flattened()).unwrap();
    assert!(redis.run::<()>(&["EVAL", "return redis.call('TIME')", "0"]).is_err());
    shares_and_invalidates(|| RedisLink::new(format!("{}?protocol=resp3", redis.url())).unwrap()).await;
}

#[tokio::test]
async fn a_node_is_connected_only_while_it_has_every_right_that_sharing_needs() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let grant = |rights: &[&str]| redis.run::<()>(&[&["ACL", "SETUSER", "app"], rights].concat()).unwrap();
    grant(&["on", ">secret", "~*", "&*", "+@all"]);
    let node = Node::start(&format!("redis://app:secret@{}", redis.addr()), &source).await;
    for (key, denied) in (0..).zip(["-mget", "-xrange", "-get", "-set", "-pexpire", "-evalsha"]) {
        let (logs, _guard) = Logs::capture();
        grant(&[denied]);
        assert_eq!(node.read(key).await, 1);
        eventually("the cure is logged", async || !logs.lines_with("+@scripting").is_empty()).await;
        assert!(!node.redis().connected, "{denied}");
        grant(&["+@all"]);
        node.wait_for_link(true).await;
    }
}

#[tokio::test]
async fn a_password_that_rotates_is_fetched_again() {
    let (redis, source, secret) = (Redis::start().unwrap(), Source::default(), Arc::new(Mutex::new("one")));
    let set_user = |rules: &[&str]| redis.run::<()>(&[&["ACL", "SETUSER"], rules].concat()).unwrap();
    let start = async |interval| {
        let secret = secret.clone();
        let fetch =
            move || std::future::ready(Ok::<_, Infallible>((secret.lock().to_string(), "password".into())));
        let link =
            RedisLink::builder(redis.url()).unwrap().rotating_credentials(interval, fetch).build().unwrap();
        Node::with(rows().redis_link(&link), MINUTE, &source).await
    };
    ["one", "two"].iter().for_each(|user| set_user(&[user, "on", ">password", "~*", "&*", "+@all"]));
    let (eager, lazy) = (start(secs(1)).await, start(secs(3600)).await);

    *secret.lock() = "two";
    let signed_in = |user| redis.run::<String>(&["CLIENT", "LIST"]).unwrap().matches(user).count();
    eventually("the open connections sign in again", async || signed_in("user=two") == 2).await;
    redis.run::<()>(&["ACL", "DELUSER", "one"]).unwrap();
    eventually("the closed ones are made anew", async || signed_in("user=two") == 6).await;
    for (key, node) in [(1, eager), (2, lazy)] {
        node.wait_for_link(true).await;
        node.fill(key).await;
    }
    assert_eq!(keys(&redis, "entry").len(), 2);
}

#[tokio::test]
async fn a_callback_for_credentials_may_be_slow_or_fail_and_is_not_called_by_every_cache() {
    let (redis, counter) = (Redis::start().unwrap(), CallCounter::default());
    redis.configure(&[("requirepass", "new")]).unwrap();
    let counted = counter.clone();
    let fetch = move || {
        let call = counted.begin().number();
        async move {
            tokio::time::sleep(millis(800)).await;
            match call {
                1 => Err(Fault::Down),
                2 => std::panic::resume_unwind(Box::new("as planned")),
                3 => Ok(("default".into(), "old".into())),
                _ => Ok(("default".into(), "new".into())),
            }
        }
    };
    let link =
        RedisLink::builder(redis.url()).unwrap().rotating_credentials(secs(3600), fetch).build().unwrap();
    let caches: Vec<_> = (0..20).map(|_| rows().redis_link(&link).build()).collect();
    for cache in &caches {
        eventually("it connects", async || cache.ready().await).await;
    }
    assert_eq!(counter.calls(), 4);
}

#[tokio::test]
async fn a_name_that_moves_is_followed_though_the_old_server_lives() {
    let ((logs, _guard), source) = (Logs::capture(), Source::default());
    let (old, new) = (Redis::start().unwrap(), Redis::start().unwrap());
    let address = Arc::new(Mutex::new(old.addr()));
    let start = async || {
        let address = address.clone();
        let link = RedisLink::builder("redis://cache.invalid").unwrap();
        let link = link.resolver(move |_, _| std::future::ready(Ok(vec![*address.lock()]))).build().unwrap();
        Node::with(rows().redis_link(&link).redis_budget(PATIENT), secs(600), &source).await
    };
    let early = start().await;
    early.fill(1).await;
    *address.lock() = new.addr();
    source.write(1, 2);
    assert!(start().await.cache.invalidate(&1).await.in_redis());
    eventually("it has moved", async || early.redis().resets == 1).await;
    source.write(1, 3);
    assert!(start().await.cache.invalidate(&1).await.in_redis());
    early.comes_to_read(1, 3).await;
    assert_eq!(logs.lines_with("Redis is down"), [""; 0]);
}

#[tokio::test]
async fn a_connection_may_take_its_time() {
    let redis = Redis::start().unwrap();
    let proxy = Proxy::start(redis.addr()).unwrap();
    proxy.set(Link::SlowToConnect(millis(800)));
    shares_and_invalidates(|| RedisLink::new(proxy.url()).unwrap()).await;
    proxy.set(Link::SlowToConnect(secs(3)));
    Node::start(&proxy.url(), &Source::default()).await.wait_for_link(true).await;
}

#[cfg(feature = "tls")]
mod tls {
    use super::*;

    /// A server with a self-signed certificate for one name.
    struct TlsServer {
        redis: Redis,
        port: testkit::Port,
        certificate: String,
        key: String,
        _bus: testkit::Port,
        _folder: tempfile::TempDir,
    }

    fn server(name: &str, more: &[&str]) -> TlsServer {
        let (folder, (port, bus)) =
            (tempfile::tempdir().unwrap(), testkit::Port::reserve_with_bus().unwrap());
        let identity = rcgen::generate_simple_self_signed([name.into()]).unwrap();
        let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
        let [certificate_file, key_file] =
            [("certificate", &certificate), ("key", &key)].map(|(name, pem)| {
                let path = folder.path().join(name);
                std::fs::write(&path, pem).unwrap();
                path.into_os_string().into_string().unwrap()
            });
        let tls = [
            ["--tls-port", &port.number().to_string()],
            ["--tls-cert-file", &certificate_file],
            ["--tls-key-file", &key_file],
            ["--tls-ca-cert-file", &certificate_file],
        ];
        let redis = Redis::start_with(&[tls.as_flattened(), more].concat()).unwrap();
        TlsServer { redis, port, certificate, key, _bus: bus, _folder: folder }
    }

    async fn connects(link: tower_stampede::RedisLinkBuilder) -> bool {
        rows().redis_link(&link.build().unwrap()).build().ready().await
    }

    #[tokio::test]
    async fn certificates_both_ways_and_never_an_untrusted_server() {
        let TlsServer { port, certificate, key, .. } = &server("127.0.0.1", &[]);
        let link = || {
            RedisLink::builder(format!("rediss://{}", port.addr()))
                .unwrap()
                .client_certificate(&**certificate, &**key)
        };
        shares_and_invalidates(|| link().root_certificate(&**certificate).build().unwrap()).await;
        assert!(!connects(link()).await);
        assert_eq!(link().root_certificate("not PEM").build().unwrap_err().setting(), "certificate");
    }

    #[tokio::test]
    async fn a_certificate_for_another_name_is_accepted_only_on_request() {
        let ((logs, _guard), server) =
            (Logs::capture(), server("elsewhere.invalid", &["--tls-auth-clients", "no"]));
        let link = |end| RedisLink::builder(format!("rediss://{}{end}", server.port.addr())).unwrap();
        assert!(!connects(link("").root_certificate(&*server.certificate)).await);
        assert_eq!(logs.lines_with("#insecure").len(), 1);
        assert!(connects(link("").danger_accept_any_certificate()).await);
        shares_and_invalidates(|| link("#insecure").build().unwrap()).await;
        assert_eq!(keys(&server.redis, "log").len(), 1);
    }

    #[cfg(feature = "cluster")]
    #[tokio::test]
    async fn a_cluster_that_announces_addresses_and_has_a_certificate_for_its_name() {
        let settings = [
            ["--cluster-enabled", "yes"],
            ["--tls-cluster", "yes"],
            ["--tls-auth-clients", "no"],
            ["--cluster-announce-ip", "127.0.0.1"],
        ];
        let server = server("localhost", settings.as_flattened());
        server.redis.serve_slots(0..16_384).unwrap();
        eventually("it serves", async || server.redis.run::<()>(&["EXISTS", "key"]).is_ok()).await;
        let link =
            || RedisLink::builder(format!("rediss+cluster://localhost:{}", server.port.number())).unwrap();
        shares_and_invalidates(|| link().root_certificate(&*server.certificate).build().unwrap()).await;
    }
}
