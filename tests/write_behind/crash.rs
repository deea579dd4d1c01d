//! A real process that dies, or whose disk fills, in the middle of its work.
//!
//! Every write is a serial number, appended to one of a few keys, so one that is lost or counted twice shows by name.

use crate::support::*;
use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{
    collections::{BTreeMap, HashMap},
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};
use tempfile::TempDir;
use testkit::{Process, wait_until};
use tower_stampede::write_behind::{Batch, Error, WriteBehind};

const WRITERS: u64 = 8;
const PATIENCE: Duration = Duration::from_secs(60);

type Writes = Vec<(u32, Vec<u64>)>;

/// Writes until it is killed or its journal fails. It notes each acknowledgement, and each batch that its sink gets.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "the child process of the other tests here"]
async fn child() {
    let (Ok(folder), Ok(life)) = (env::var("CRASH_FOLDER"), env::var("CRASH_LIFE")) else { return };
    let (folder, life) = (PathBuf::from(folder), life.parse::<u64>().unwrap());
    let (batches, acks) =
        (folder.join("batches"), File::options().append(true).open(folder.join("acks")).unwrap());
    let sink = move |batch: Batch<u32, Vec<u64>>| {
        let (draft, name) = (batches.with_extension("draft"), batches.join(batch.id.to_string()));
        async move {
            if env::var_os("CRASH_SINK_DOWN").is_some() {
                return std::future::pending().await;
            }
            fs::write(&draft, rmp_serde::to_vec(&batch.writes).unwrap())?;
            fs::rename(draft, name)?;
            // Applied, and the journal does not know it yet.
            pass_millis(2).await;
            std::io::Result::Ok(())
        }
    };
    let journal = WriteBehind::builder(folder.join("journal"))
        .merge(|older: Vec<u64>, newer| [older, newer].concat())
        .flush_after(Duration::from_millis(3))
        .max_batch(5);
    let journal = journal.open(sink).await.unwrap();
    let writer = async |writer: u64| {
        for serial in (life << 32 | writer..).step_by(WRITERS as usize) {
            journal.write(&((serial % 1009) as u32 % (life as u32 + 7)), &vec![serial]).await?;
            (&acks).write_all(&serial.to_le_bytes()).unwrap();
        }
        Ok(())
    };
    let mut endings = join_all((0..WRITERS).map(writer)).await;
    endings.push(journal.write(&0, &vec![]).await);
    assert!(endings.iter().all(|ending| matches!(ending, Err(Error::Journal { .. }))), "{endings:?}");
    // The flush waits for the sink, which is down.
    let endings = tokio::join!(journal.flush(), journal.shutdown(Duration::from_millis(100)));
    assert!(matches!(endings, (Err(Error::Unflushed(_)), Err(Error::Unflushed(_)))), "{endings:?}");
}

/// The backend: it applies each id once.
struct Ledger {
    folder: TempDir,
    applied: HashMap<String, Writes>,
    /// How often a child died with a batch applied and still in its journal.
    repeats: usize,
}

impl Ledger {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("batches")).unwrap();
        File::create(folder.path().join("acks")).unwrap();
        Self { folder, applied: HashMap::new(), repeats: 0 }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    fn spawn(&self, life: u64, shell_setup: &str) -> Process {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{shell_setup}\nexec \"$0\" --exact crash::child --ignored")]);
        command.arg(env::current_exe().unwrap()).stdout(Stdio::null());
        command.env("CRASH_FOLDER", self.folder.path()).env("CRASH_LIFE", life.to_string());
        Process::spawn(&mut command).unwrap()
    }

    fn acknowledged(&self) -> Vec<u64> {
        fs::read(self.path("acks")).unwrap().as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
    }

    /// Checks what a restart would deliver, on a copy, so that the next child meets the file as the last one left it.
    async fn audit(&mut self) {
        for file in fs::read_dir(self.path("batches")).unwrap().map(Result::unwrap) {
            let writes = rmp_serde::from_slice(&fs::read(file.path()).unwrap()).unwrap();
            apply(&mut self.applied, file.file_name().into_string().unwrap(), writes);
            fs::remove_file(file.path()).unwrap();
        }
        let (mut applied, rig) = (self.applied.clone(), Rig::new(Sink::Works));
        if self.path("journal").exists() {
            fs::copy(self.path("journal"), rig.path()).unwrap();
        }
        rig.open().await.shutdown(PATIENCE).await.unwrap();
        for batch in rig.batches() {
            self.repeats += usize::from(apply(&mut applied, batch.id.to_string(), batch.writes));
        }

        let mut counts = BTreeMap::<u64, u32>::new();
        for &serial in applied.values().flatten().flat_map(|(_, serials)| serials) {
            *counts.entry(serial).or_default() += 1;
        }
        assert_eq!(counts.iter().find(|&(_, &count)| count > 1), None, "counted twice");
        assert_eq!(self.acknowledged().iter().find(|serial| !counts.contains_key(serial)), None, "lost");
    }
}

/// True for a repeat.
fn apply(applied: &mut HashMap<String, Writes>, id: String, writes: Writes) -> bool {
    let earlier = applied.insert(id, writes.clone());
    earlier.inspect(|earlier| assert_eq!(*earlier, writes, "one id, two contents")).is_some()
}

#[tokio::test]
async fn sigkill_loses_no_acknowledged_write_and_counts_none_twice_in_100_tries() {
    let (mut ledger, mut random) = (Ledger::new(), StdRng::seed_from_u64(1));
    for life in 0..125 {
        let (before, mut child) = (ledger.acknowledged().len(), ledger.spawn(life, ""));
        // The 25 others die while they create or recover the journal.
        if life % 5 != 0 {
            wait_until("an acknowledgement", PATIENCE, || Ok(ledger.acknowledged().len() > before)).unwrap();
        }
        std::thread::sleep(Duration::from_micros(random.random_range(0..30_000)));
        assert_eq!(child.exit_status().unwrap(), None);
        drop(child);
        ledger.audit().await;
    }
    let (writes, batches, repeats) = (ledger.acknowledged().len(), ledger.applied.len(), ledger.repeats);
    println!("{writes} writes acknowledged, {batches} batches, {repeats} repeats");
    assert!(repeats >= 5, "only {repeats} kills fell between the sink and the journal");
}

#[tokio::test]
async fn a_full_disk_fails_every_write_and_loses_no_acknowledged_one() {
    let mut ledger = Ledger::new();
    let mut child = ledger.spawn(1000, "export CRASH_SINK_DOWN=1; trap '' XFSZ; ulimit -f 400");
    wait_until("the disk to fill", PATIENCE, || Ok(child.exit_status()?.is_some())).unwrap();
    assert!(child.exit_status().unwrap().unwrap().success());
    assert!(!ledger.acknowledged().is_empty());
    ledger.audit().await;
}
