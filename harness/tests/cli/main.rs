//! The installed program, with real processes and real load.

mod commands;
mod comparisons;
mod faults;
mod folder;
mod requests;
mod service;
mod trust;

const DEMO: &str = r#"
version = 1
demo = { nodes = 1, backend_latency = "1ms" }
request = [{ name = "read", path = "/products/{key}", keys = { count = 5 }, expect.contains = "item {path} " }]
"#;

/// One node of [`service`].
const SERVICE: &str = r#"
version = 1
service = { command = 'PLAY_SERVICE=1 exec "$SERVICE"', ready = "/status/200" }
"#;

/// Another, for it to depend on.
const DATABASE: &str = r#"
[[helper]]
name = "db"
command = 'PLAY_SERVICE=1 exec "$SERVICE"'
"#;

fn request(path: &str) -> String {
    format!("[[request]]\nname = 'read'\npath = '{path}'\n")
}

fn phase(name: &str, duration: &str, fault: &str, gate: &str) -> String {
    format!("[[phase]]\nname = '{name}'\nduration = '{duration}'\nfault = {fault}\ngates = ['{gate}']\n")
}

fn calm(duration: &str) -> String {
    phase("calm", duration, "'traffic'", "success >= 100%")
}
