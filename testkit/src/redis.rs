//! One real Redis or Valkey server.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use redis::FromRedisValue;
use tempfile::TempDir;

use crate::{Port, Process, wait_until};

/// How long a server may take to start, sync or fail over. Generous, as CI machines stall.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const CONFIG: &str = "redis.conf";
const LOG: &str = "redis.log";
const SNAPSHOT: &str = "dump.rdb";

/// A private Redis server on loopback, killed on drop. It keeps its port across restarts.
#[derive(Debug)]
pub struct Redis {
    // First, so that the server is gone before its folder and its port are.
    process: Option<Process>,
    args: Vec<String>,
    dir: TempDir,
    port: Port,
}

impl Redis {
    /// Starts an empty server that saves nothing by itself, and waits until it answers.
    pub fn start() -> Result<Self> {
        Self::start_with(&[])
    }

    /// Starts a server with more arguments, such as `["--maxmemory", "2mb"]`.
    pub fn start_with(args: &[&str]) -> Result<Self> {
        Self::start_on(Port::reserve()?, args)
    }

    /// As [`start_with`](Self::start_with), on `port`.
    pub(crate) fn start_on(port: Port, args: &[&str]) -> Result<Self> {
        let debug = if server_version()? >= (7, 0) { "enable-debug-command local\n" } else { "" };
        Self::start_configured(port, &format!("save \"\"\nrepl-diskless-sync-delay 0\n{debug}"), args)
    }

    /// Starts a replica of `primary`, and waits until it holds the primary's data.
    pub fn replica_of(primary: &Self) -> Result<Self> {
        let replica = Self::start_with(&["--replicaof", "127.0.0.1", &primary.port().to_string()])?;
        replica.wait_for_sync()?;
        Ok(replica)
    }

    pub(crate) fn start_configured(port: Port, config: &str, args: &[&str]) -> Result<Self> {
        let mut redis = Self {
            process: None,
            args: args.iter().map(|&arg| arg.to_owned()).collect(),
            dir: TempDir::with_prefix("stampede-redis-")?,
            port,
        };
        let config = format!("bind 127.0.0.1\nport {}\n{config}", redis.port());
        fs::write(redis.file(CONFIG), config)?;
        redis.launch()?;
        Ok(redis)
    }

    /// `redis://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("redis://{}", self.addr())
    }

    /// Where the server listens.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// The port that the server listens on.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Runs one command on a new connection: `redis.run::<u64>(&["DBSIZE"])`.
    pub fn run<T: FromRedisValue>(&self, command: &[&str]) -> Result<T> {
        self.query(command).with_context(|| format!("`{}` failed on {}", command.join(" "), self.url()))
    }

    /// One field of `INFO`, such as `role` or `connected_clients`.
    pub fn info(&self, field: &str) -> Result<String> {
        let info: redis::InfoDict = self.run(&["INFO"])?;
        info.get(field).with_context(|| format!("INFO has no `{field}`"))
    }

    /// Changes settings, in this order.
    pub fn configure(&self, settings: &[(&str, &str)]) -> Result<()> {
        settings.iter().try_for_each(|(name, value)| self.run(&["CONFIG", "SET", name, value]))
    }

    /// Gives these hash slots to a server that runs in cluster mode.
    pub fn serve_slots(&self, slots: std::ops::Range<usize>) -> Result<()> {
        let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
        let command: Vec<_> =
            ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str)).collect();
        self.query(&command).context("CLUSTER ADDSLOTS failed")
    }

    /// Fetches a copy of the data as `redis-cli --rdb` does, by posing as a replica.
    pub fn back_up(&self) -> Result<()> {
        let mut stream = TcpStream::connect(self.addr())?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(b"SYNC\r\n")?;
        // Empty lines keep the connection alive until the copy is ready.
        let mut reply = BufReader::new(stream);
        let length = reply.by_ref().lines().find(|line| !line.as_ref().is_ok_and(String::is_empty));
        let length = length.context("Redis closed the connection")??;
        let bytes =
            length.strip_prefix('$').with_context(|| format!("Redis refused a backup: {length}"))?.parse()?;
        ensure!(io::copy(&mut reply.take(bytes), &mut io::sink())? == bytes, "the backup was cut short");
        Ok(())
    }

    /// Whether the server is a primary now. A killed one is not.
    pub fn is_primary(&self) -> bool {
        self.info("role").is_ok_and(|role| role == "master")
    }

    /// Kills the server with SIGKILL, and returns once it is gone.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, and starts it empty on the same port.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        if self.file(SNAPSHOT).exists() {
            fs::remove_file(self.file(SNAPSHOT))?;
        }
        self.launch()
    }

    /// Saves a snapshot for [`restart_from_snapshot`](Self::restart_from_snapshot).
    pub fn save(&self) -> Result<()> {
        self.run(&["SAVE"])
    }

    /// Kills the server if it runs, and starts it with the data of the last [`save`](Self::save).
    pub fn restart_from_snapshot(&mut self) -> Result<()> {
        if !self.file(SNAPSHOT).exists() {
            bail!("there is no snapshot: call `save` first");
        }
        self.kill();
        self.launch()
    }

    /// Goes back to the data of the last [`save`](Self::save), and keeps its connections.
    pub fn roll_back(&self) -> Result<()> {
        self.run(&["DEBUG", "RELOAD", "NOSAVE"])
    }

    /// Stops the server with SIGSTOP: connections stay open, and nothing is answered.
    pub fn freeze(&self) -> Result<()> {
        self.running()?.freeze()
    }

    /// Resumes a frozen server, which then runs the commands that it was sent meanwhile.
    pub fn thaw(&self) -> Result<()> {
        self.running()?.thaw()
    }

    /// Waits until this primary's replica has all that has been written so far.
    pub fn wait_for_replica(&self) -> Result<()> {
        let written: u64 = self.info("master_repl_offset")?.parse()?;
        wait_until("a replica to catch up", PATIENCE, || {
            let replica = self.info("slave0").unwrap_or_default();
            let offset =
                replica.split(',').find_map(|field| field.strip_prefix("offset=")?.parse::<u64>().ok());
            Ok(offset >= Some(written))
        })
    }

    /// Waits until this replica holds its primary's data.
    pub fn wait_for_sync(&self) -> Result<()> {
        wait_until("a replica to sync", PATIENCE, || {
            let link = self.info("master_link_status");
            Ok(link.is_ok_and(|status| status == "up"))
        })
    }

    /// What the server has logged since its last start.
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.file(LOG)).unwrap_or_else(|error| error.to_string())
    }

    fn running(&self) -> Result<&Process> {
        self.process.as_ref().context("Redis has been killed")
    }

    fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn query<T: FromRedisValue>(&self, command: &[&str]) -> redis::RedisResult<T> {
        let client = redis::Client::open(self.url())?;
        let mut connection = client.get_connection_with_timeout(COMMAND_TIMEOUT)?;
        connection.set_read_timeout(Some(COMMAND_TIMEOUT))?;
        redis::Cmd::new().arg(command).query(&mut connection)
    }

    fn launch(&mut self) -> Result<()> {
        let version = server_version()?;
        if version < (6, 2) {
            bail!("the Redis on PATH is {}.{}; install Redis 6.2 or later, or Valkey", version.0, version.1);
        }
        let log = File::create(self.file(LOG))?;
        let mut process = Process::spawn(
            Command::new(server_program()?)
                .arg(self.file(CONFIG))
                .args(&self.args)
                .current_dir(self.dir.path())
                .stdout(log.try_clone()?)
                .stderr(log),
        )?;
        wait_until("Redis to start", PATIENCE, || {
            if let Some(status) = process.exit_status()? {
                bail!("Redis ended as it started ({status}):\n{}", self.log().trim());
            }
            // A server that asks for a password is up too.
            Ok(match self.query::<()>(&["PING"]) {
                Ok(()) => true,
                Err(error) => error.code() == Some("NOAUTH"),
            })
        })?;
        self.process = Some(process);
        Ok(())
    }
}

/// The major and minor version of the server on PATH.
fn server_version() -> Result<(u32, u32)> {
    static VERSION: OnceLock<(u32, u32)> = OnceLock::new();
    if let Some(&version) = VERSION.get() {
        return Ok(version);
    }
    let said = String::from_utf8(Command::new(server_program()?).arg("--version").output()?.stdout)?;
    let mut numbers =
        said.split_once(" v=").unwrap_or_default().1.split('.').map_while(|part| part.parse().ok());
    let version =
        numbers.next().zip(numbers.next()).with_context(|| format!("found no version in `{said}`"))?;
    Ok(*VERSION.get_or_init(|| version))
}

fn server_program() -> Result<PathBuf> {
    ["redis-server", "valkey-server"].into_iter().find_map(|name| which::which(name).ok()).context(
        "neither redis-server nor valkey-server is on PATH; install one, for example with \
             `apt-get install redis-server` or `brew install redis`",
    )
}
