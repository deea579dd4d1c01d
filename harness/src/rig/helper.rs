//! A running helper, and the proxy between it and the service.

use anyhow::{Context, Result, ensure};
use loadtests::Name;
use tempfile::TempDir;
use testkit::{Link, Proxy};

use super::server::Server;

pub struct RunningHelper {
    pub name: Name,
    /// Only if a fault needs one.
    pub proxy: Option<Proxy>,
    pub server: Server,
    pub _folder: TempDir,
}

impl RunningHelper {
    /// Returns what [`heal_link`](Self::heal_link) needs to tell that the service met the fault.
    pub fn break_link(&self, link: Link) -> Result<u64> {
        let proxy = self.proxy()?;
        proxy.set(link);
        Ok(proxy.activity())
    }

    pub fn heal_link(&self, activity_before: u64) -> Result<()> {
        let proxy = self.proxy()?;
        let activity = proxy.activity();
        proxy.set(Link::Pass);
        ensure!(
            activity > activity_before,
            "the service sent nothing to {} meanwhile, so the phase proves nothing; it must connect to the \
             helper's own port variable over TCP, and some requests must miss its cache",
            self.name
        );
        Ok(())
    }

    fn proxy(&self) -> Result<&Proxy> {
        self.proxy.as_ref().context("there is no proxy in front of it")
    }
}
