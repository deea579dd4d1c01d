//! The scripts that change anything in Redis. None has a shebang, which some servers refuse.

use super::connect::Server;
use redis::{RedisResult, Script};
use std::sync::LazyLock;

pub static SYNC: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("sync.lua")));
pub static ACQUIRE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("acquire.lua")));
pub static RELEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("release.lua")));

/// Otherwise the first requests would spend their budget on it.
pub async fn load(server: &Server) -> RedisResult<()> {
    let load = async || {
        let mut pipeline = redis::pipe();
        for script in [&SYNC, &ACQUIRE, &RELEASE] {
            pipeline.load_script(script);
        }
        pipeline.exec_async(&mut server.control.clone()).await
    };
    server.has_scripts.get_or_try_init(load).await.copied()
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_script_has_a_shebang() {
        let scripts = [include_str!("sync.lua"), include_str!("acquire.lua"), include_str!("release.lua")];
        assert!(scripts.iter().all(|script| !script.starts_with("#!")));
    }
}
