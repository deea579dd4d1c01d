//! Redis URLs. No error from here quotes its input, which may hold a password.

use super::{login::Login, topology::Layout};
use crate::error::ConfigError;
use redis::{ConnectionInfo, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo};

const DEFAULT_PARTITIONS: usize = 16;

pub struct RedisUrl {
    pub layout: Layout,
    pub login: Login,
    pub security: Security,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Security {
    Plain,
    Tls,
    UnverifiedTls,
}

fn bad_url(problem: impl ToString) -> ConfigError {
    ConfigError::new("redis URL", problem)
}

fn needs_feature(feature: &str) -> ConfigError {
    bad_url(format!("its scheme needs tower-stampede's `{feature}` feature"))
}

pub fn parse(url: &str) -> Result<RedisUrl, ConfigError> {
    let url = url.trim();
    let (scheme, rest) = url.split_once(':').unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let (transport, layout) = scheme.split_once('+').unwrap_or((&scheme, ""));
    let (security, rest) = match (transport, rest.strip_suffix("#insecure")) {
        ("rediss" | "valkeys", Some(rest)) => (Security::UnverifiedTls, rest),
        ("rediss" | "valkeys", None) => (Security::Tls, rest),
        _ => (Security::Plain, rest),
    };
    let (layout, server) = match (transport, layout, rest.strip_prefix("//")) {
        ("unix", "", _) | ("redis" | "valkey", "unix", _) => standalone(server(url)?),
        _ if security != Security::Plain && !cfg!(feature = "tls-no-provider") => {
            return Err(needs_feature("tls"));
        }
        (_, "sentinel", _) if !cfg!(feature = "sentinel") => return Err(needs_feature("sentinel")),
        (_, "cluster", _) if !cfg!(feature = "cluster") => return Err(needs_feature("cluster")),
        ("redis" | "rediss" | "valkey" | "valkeys", "" | "sentinel" | "cluster", Some(rest)) => {
            over_tcp(layout, rest)?
        }
        _ => {
            return Err(bad_url(
                "it must begin with redis://, rediss://, redis+sentinel://, redis+cluster:// or unix://",
            ));
        }
    };
    let login = Login::new(server.redis_settings().clone().set_protocol(ProtocolVersion::RESP2));
    Ok(RedisUrl { layout, login, security })
}

fn standalone(server: ConnectionInfo) -> (Layout, ConnectionInfo) {
    (Layout::Standalone(server.addr().clone()), server)
}

/// `rest` is `[user:password@]host[:port][,host[:port]...][/path][?query]`. Returns the layout, and a server with its login.
fn over_tcp(layout: &str, rest: &str) -> Result<(Layout, ConnectionInfo), ConfigError> {
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if tail.contains('@') {
        return Err(bad_url("`/`, `?`, `#` and `@` in a password must be percent-encoded"));
    }
    if tail.contains('#') {
        return Err(bad_url("only `#insecure` may end it, and only with rediss://"));
    }
    let (userinfo, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let at = |userinfo: &str, host: &str, tail: &str| server(&format!("redis://{userinfo}{host}{tail}"));
    let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
    let hosts = || hosts.split(',').map(str::trim);

    // redis-rs would ignore them, and `?db=3` would quietly mean database 0.
    if layout != "sentinel"
        && !query.is_empty()
        && !query.split('&').all(|option| option.starts_with("protocol="))
    {
        return Err(bad_url("it takes no options; write it as redis://user:password@host:port/db"));
    }
    match layout {
        "sentinel" => {
            let path = path.trim_matches('/');
            let (service, database) = path.split_once('/').unwrap_or((path, ""));
            if service.is_empty() {
                return Err(bad_url("it must name the service, as in redis+sentinel://host:26379/mymaster"));
            }
            let mut settings = RedisConnectionInfo::default();
            // A `+` in a password is a plus, not a form's space.
            for (name, value) in url::form_urlencoded::parse(query.replace('+', "%2B").as_bytes()) {
                settings = match &*name {
                    "sentinel_username" => settings.set_username(value),
                    "sentinel_password" => settings.set_password(value),
                    _ => {
                        return Err(bad_url(
                            "its only options are `sentinel_username` and `sentinel_password`",
                        ));
                    }
                };
            }
            let sentinel = |host: &str| {
                let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
                at("", host, if has_port { "" } else { ":26379" }).map(|sentinel| sentinel.addr().clone())
            };
            let sentinels = hosts().map(sentinel).collect::<Result<_, _>>()?;
            let server = at(userinfo, hosts().next().unwrap_or_default(), &format!("/{database}"))?;
            let service = percent_encoding::percent_decode_str(service).decode_utf8_lossy().into_owned();
            Ok((Layout::Sentinel { sentinels, service, login: Login::new(settings).into() }, server))
        }
        "cluster" => {
            let seeds = hosts().map(|host| at(userinfo, host, tail)).collect::<Result<Vec<_>, _>>()?;
            let server = seeds[0].clone();
            if server.redis_settings().db() != 0 {
                return Err(bad_url("a Cluster has only database 0"));
            }
            let seeds = seeds.iter().map(|seed| seed.addr().clone()).collect();
            Ok((Layout::Cluster { seeds, partitions: DEFAULT_PARTITIONS }, server))
        }
        _ if hosts().count() > 1 => Err(bad_url("several hosts need redis+sentinel:// or redis+cluster://")),
        _ => at("", authority, tail).map(standalone),
    }
}

fn server(url: &str) -> Result<ConnectionInfo, ConfigError> {
    url::Url::parse(url).map_err(bad_url)?.into_connection_info().map_err(bad_url)
}
