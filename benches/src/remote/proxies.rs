//! nginx and Varnish, as caches in front of an origin.

use anyhow::{Result, bail};
use std::{
    fs::{self, File, Permissions},
    net::{SocketAddr, TcpStream},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    time::Duration,
};
use tempfile::TempDir;
use testkit::{Port, Process, wait_until};

/// The records that Varnish would write to its log for each hit.
const VARNISH_LOG_MASK: &str = "-ReqHeader,-ReqMethod,-ReqProtocol,-ReqStart,-ReqURL,-ReqUnset,-ReqAcct,-RespHeader,\
    -RespProtocol,-RespReason,-RespStatus,-RespUnset,-Timestamp,-VCL_call,-VCL_return,-Hit,-Filters";

/// It ends, and its files go, when this is dropped.
pub struct Proxy {
    _process: Process,
    _dir: TempDir,
    pub port: Port,
}

impl Proxy {
    pub fn nginx(origin: SocketAddr, workers: usize) -> Result<Self> {
        Self::start(|dir, address| {
            let config =
                format!(include_str!("nginx.conf"), workers = workers, address = address, origin = origin);
            fs::write(dir.join("nginx.conf"), config)?;
            let mut nginx = Command::new("nginx");
            nginx.arg("-p").arg(dir).args(["-c", "nginx.conf", "-e", "stderr"]);
            Ok(nginx)
        })
    }

    pub fn varnish(origin: SocketAddr) -> Result<Self> {
        Self::start(|dir, address| {
            let mut varnish = Command::new("varnishd");
            varnish.args(["-j", "none", "-F", "-T", "none", "-s", "malloc,256m", "-n"]).arg(dir.join("work"));
            varnish.args(["-a", &address.to_string(), "-b", &origin.to_string()]);
            varnish.args(["-p", &format!("vsl_mask={VARNISH_LOG_MASK}")]);
            Ok(varnish)
        })
    }

    fn start(command: impl FnOnce(&Path, SocketAddr) -> Result<Command>) -> Result<Self> {
        let (dir, port) = (TempDir::with_prefix("stampede-proxy-")?, Port::reserve()?);
        // Started by root, nginx's workers run as another user.
        fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
        let log = dir.path().join("log");
        let output = File::create(&log)?;
        let mut command = command(dir.path(), port.addr())?;
        let mut process = Process::spawn(command.stdout(output.try_clone()?).stderr(output))?;
        wait_until("a proxy to start", Duration::from_secs(30), || {
            if let Some(status) = process.exit_status()? {
                bail!("{command:?} ended ({status}):\n{}", fs::read_to_string(&log)?);
            }
            Ok(TcpStream::connect(port.addr()).is_ok())
        })?;
        Ok(Self { _process: process, _dir: dir, port })
    }
}
