//! The right to load a key for the fleet, and the only way to write its entry.

use super::{
    answer::{EntryKey, Release},
    connect::{TRANSFER_TIMEOUT, within},
    envelope,
    partition::Partition,
    problems::Problem,
    scripts::RELEASE,
};
use crate::{
    clock::Moment,
    policy::{Anchor, Name},
    store::{entry::CopyId, log::Position, record::Record, table::Validity},
};
use redis::ScriptInvocation;
use std::{convert::Infallible, sync::Arc, time::Duration};
use tokio::{sync::oneshot, time::sleep};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub const LEASE_LIFETIME: Duration = Duration::from_secs(1);
const RENEW_EVERY: Duration = Duration::from_millis(250);

/// The tasks that keep a cache's leases, and the signal for them to let go.
#[derive(Default)]
pub struct Leases {
    pub tasks: TaskTracker,
    pub leaving: CancellationToken,
}

/// The state of the log and of Redis's clock when a lease was granted. The entry is stamped with these, not with
/// those of its write, which a frozen server may run much later.
#[derive(Clone, Copy)]
pub struct Grant {
    pub head: Position,
    pub breaks: u64,
    pub anchor: Anchor,
    pub asked_at: Moment,
}

/// A task of its own renews it until it is released. Dropping it ends it and leaves the entry as it was.
pub struct Lease {
    token: u64,
    anchor: Anchor,
    release: oneshot::Sender<Release>,
}

impl Lease {
    pub fn copy(&self) -> CopyId {
        CopyId::of(self.token)
    }

    /// Converts this node's deadlines to Redis's clock, erring towards an earlier expiry.
    pub fn anchor(&self) -> Anchor {
        self.anchor
    }

    /// Nobody waits for the write.
    pub fn release(self, release: Release) {
        let _ = self.release.send(release);
    }
}

/// A lease that this node has asked for.
pub struct Claim {
    pub partition: Arc<Partition>,
    pub key: EntryKey,
    pub token: u64,
}

impl Leases {
    pub fn keep(&self, claim: Claim, grant: Grant) -> Lease {
        let ((release, released), token, leaving) = (oneshot::channel(), claim.token, self.leaving.clone());
        self.tasks.spawn(async move {
            let end = async {
                let release = tokio::select! {
                    biased;
                    release = released => release.ok(),
                    () = leaving.cancelled() => None,
                };
                let call = match release {
                    Some(Release::Fill { record, generation }) => claim.fill(grant, &record, generation),
                    Some(Release::Remove) => claim.call("remove"),
                    Some(Release::Private) => claim.call("private"),
                    None => claim.call("release"),
                };
                claim.run(call, false).await;
            };
            tokio::select! {
                biased;
                () = end => {}
                _ = claim.renew(grant.asked_at) => {}
            }
        });
        Lease { token, anchor: grant.anchor, release }
    }

    /// Ends a lease that Redis may have granted, though its reply has not come.
    pub fn give_back(&self, claim: Claim) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.tasks.spawn_on(async move { claim.run(claim.call("release"), false).await }, &runtime);
        }
    }
}

impl Claim {
    async fn renew(&self, mut asked_at: Moment) -> Infallible {
        loop {
            sleep(RENEW_EVERY.saturating_sub(asked_at.elapsed())).await;
            asked_at = Moment::now();
            self.run(self.call("renew"), true).await;
        }
    }

    fn call(&self, action: &str) -> ScriptInvocation<'static> {
        let keys = &self.partition.keys;
        let mut call = RELEASE.key(keys.entry(self.key.entry));
        call.key(keys.lease(self.key.entry)).key(&keys.log);
        call.arg(&self.token.to_be_bytes()).arg(action).arg(LEASE_LIFETIME.as_millis() as u64);
        call.arg(&keys.channel).arg(&self.key.entry.0.to_be_bytes());
        call
    }

    /// The node says which names it has seen invalidated since `generation`, and the script reads the log from the
    /// node's cursor on for the rest.
    fn fill(&self, grant: Grant, record: &Record, generation: u64) -> ScriptInvocation<'static> {
        let (cursor, breaks) = {
            let log = &self.partition.state.borrow().log;
            (log.read.cursor().unwrap_or(grant.head), log.breaks)
        };
        let (mut call, mut names) = (self.call("fill"), Vec::new());
        for name in envelope::names(Name::of_key(self.key.name), &record.tags) {
            let validity = self.partition.shared.table.validity_by(generation, [name]);
            names.push(if breaks == grant.breaks { validity } else { Validity::Invalid } as u8);
            names.extend(name.0.to_be_bytes());
            call.key(self.partition.keys.version(name));
        }
        // A version must outlive the entry.
        let ttl = grant.anchor.to_local(record.expiry.kept_until).since(Moment::now()).as_millis() as u64 + 1;
        call.arg(envelope::seal(self.token, grant.head, record))
            .arg(record.expiry.kept_until / 1000)
            .arg(ttl);
        call.arg(cursor.to_string()).arg(names);
        call
    }

    /// A renewal must not wait behind large values. The other calls follow the one that acquired the lease.
    async fn run(&self, call: ScriptInvocation<'_>, is_urgent: bool) {
        let Some(server) = self.partition.state.borrow().server().cloned() else { return };
        let mut connection = if is_urgent { &server.control } else { &server.data }.clone();
        match within(TRANSFER_TIMEOUT, call.invoke_async::<()>(&mut connection)).await {
            Err(error) if !error.is_io_error() => {
                self.partition.shared.problems.report(Problem::Error, error)
            }
            // The session reports a connection that has failed, and the lease expires by itself.
            _ => {}
        }
    }
}
