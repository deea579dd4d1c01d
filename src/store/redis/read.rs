//! Reading entries. A read runs no script, and the reads that wait at one time go out as one `MGET`.
//!
//! Each command is followed by a check that the log still has this node's cursor. So the server that answered has
//! had every invalidation that the node has heard of.

use super::{
    answer::EntryKey,
    connect::{Server, TRANSFER_TIMEOUT, within},
    envelope::{Envelope, ID_BYTES},
    keys::{PartitionKeys, RedisKey},
    partition::{Partition, View},
    problems::Problem,
    window::{BatchSize, Window},
};
use crate::{
    clock::Moment,
    policy::{Anchor, Name},
    store::{codec::CodecError, log::Position, table::Validity},
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use redis::{RedisResult, Value};
use smallvec::SmallVec;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};

const MAX_BATCH: usize = 64;

/// While a batch is on its way, later reads gather for the next one, but only for this long.
const MAX_GATHERING: Duration = Duration::from_millis(1);

/// Batches on a connection that has died keep the [`Window`] full, and must not hold up those for the next one.
const MAX_WINDOW_WAIT: Duration = Duration::from_millis(100);

/// What Redis had for a key.
pub struct ReadResult {
    /// The first bytes of whatever was there.
    pub entry_id: SmallVec<u8, ID_BYTES>,
    pub entry: Option<(Envelope, Validity)>,
    /// These four are those of the [`View`] that it was read with.
    pub cursor: Position,
    pub generation: u64,
    pub anchor: Anchor,
    pub asked_at: Moment,
}

type ResultSender = oneshot::Sender<ReadResult>;

/// The reads of one partition that have not been sent yet.
#[derive(Default)]
pub struct ReadQueue {
    waiting: Mutex<Vec<(EntryKey, ResultSender)>>,
    has_work: Notify,
}

impl ReadQueue {
    /// The reply is an error if the read failed or the log was not whole. Then it is worth another try after a sync.
    pub fn read(&self, key: EntryKey) -> oneshot::Receiver<ReadResult> {
        let (sender, result) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        waiting.push((key, sender));
        if waiting.len() == 1 {
            drop(waiting);
            self.has_work.notify_one();
        }
        result
    }

    pub async fn serve(self: Arc<Self>, partition: Arc<Partition>) {
        // A task on a runtime that has stopped would otherwise take the next notification, or has taken the last.
        self.has_work.notify_waiters();
        self.has_work.notify_one();
        let (mut batches, mut window) = (FuturesUnordered::new(), Window::new());
        loop {
            tokio::select! {
                biased;
                Some(ended) = batches.next() => {
                    window.end(ended);
                    continue;
                }
                () = self.has_work.notified() => {}
            }
            if !batches.is_empty() {
                let _ = timeout(MAX_GATHERING, async {
                    while let Some(ended) = batches.next().await {
                        window.end(ended);
                    }
                })
                .await;
            }
            let mut waiting = std::mem::take(&mut *self.waiting.lock());
            waiting.retain(|(_, sender)| !sender.is_closed());
            while !waiting.is_empty() {
                if window.is_full()
                    && let Ok(Some(ended)) = timeout(MAX_WINDOW_WAIT, batches.next()).await
                {
                    window.end(ended);
                    waiting.retain(|(_, sender)| !sender.is_closed());
                    continue;
                }
                let batch = waiting.split_off(waiting.len() - window.begin(waiting.len().min(MAX_BATCH)));
                batches.push(read_batch(&partition, batch));
            }
        }
    }
}

async fn read_batch(partition: &Partition, batch: Vec<(EntryKey, ResultSender)>) -> BatchSize {
    let keys = batch.len();
    let Some(view) = partition.view() else { return BatchSize { keys, bytes: None } };
    let read = within(TRANSFER_TIMEOUT, read_entries(partition, &view, batch)).await;
    partition.shared.latency.record_read(view.taken_at.elapsed());
    if let Err(error) = &read {
        if error.is_timeout() {
            view.server.retire();
        }
        // The session reports a connection that has failed.
        if !error.is_io_error() {
            partition.shared.problems.report(Problem::Error, error);
            partition.read_failed.notify_waiters();
        }
    }
    BatchSize { keys, bytes: read.ok().flatten() }
}

/// Returns how many bytes the entries had, unless the log lacks the cursor.
async fn read_entries(
    partition: &Partition,
    view: &View,
    batch: Vec<(EntryKey, ResultSender)>,
) -> RedisResult<Option<usize>> {
    let keys = &partition.keys;
    let wanted =
        batch.iter().flat_map(|(key, _)| [keys.entry(key.entry), keys.version(Name::of_key(key.name))]);
    let wanted = [keys.version(Name::ALL)].into_iter().chain(wanted);
    let Some(mut values) = get_all(keys, &view.server, view.cursor, wanted, 1 + 2 * batch.len()).await?
    else {
        return Ok(None);
    };
    let bytes = values.as_slice().iter().map(Vec::len).sum();

    let (version_of_all, mut with_tags) = (values.next().unwrap_or_default(), Vec::new());
    for (_, sender) in batch {
        let (sealed, version) = (values.next().unwrap_or_default(), values.next().unwrap_or_default());
        let entry_id = SmallVec::from(&sealed[..sealed.len().min(ID_BYTES)]);
        let entry = Envelope::open(sealed.into()).map(|entry| {
            let validity = entry.validity_by(0, &version_of_all).max(entry.validity_by(1, &version));
            (entry, validity)
        });
        if entry.is_none() && !entry_id.is_empty() {
            partition.shared.problems.report(Problem::UnusableValue, CodecError::Damaged);
        }
        let View { cursor, generation, clock, taken_at, .. } = *view;
        let result =
            ReadResult { entry_id, entry, cursor, generation, anchor: clock.at_most(), asked_at: taken_at };
        if result.unchecked_tags().is_empty() {
            let _ = sender.send(result);
        } else {
            with_tags.push((result, sender));
        }
    }
    if !with_tags.is_empty() {
        check_tags(keys, view, with_tags).await?;
    }
    Ok(Some(bytes))
}

/// An entry's tags are known only once it has been read, so their versions take a second command.
async fn check_tags(
    keys: &PartitionKeys,
    view: &View,
    results: Vec<(ReadResult, ResultSender)>,
) -> RedisResult<()> {
    let tags: Vec<_> = results.iter().flat_map(|(result, _)| result.unchecked_tags()).copied().collect();
    let wanted = tags.iter().map(|&tag| keys.version(tag));
    let Some(mut versions) = get_all(keys, &view.server, view.cursor, wanted, tags.len()).await? else {
        return Ok(());
    };
    for (mut result, sender) in results {
        if let Some((entry, validity)) = &mut result.entry {
            for index in 2..2 + entry.record.tags.len() {
                *validity = entry.validity_by(index, &versions.next().unwrap_or_default()).max(*validity);
            }
        }
        let _ = sender.send(result);
    }
    Ok(())
}

impl ReadResult {
    fn unchecked_tags(&self) -> &[Name] {
        match &self.entry {
            Some((entry, validity)) if *validity != Validity::Invalid => &entry.record.tags,
            _ => &[],
        }
    }
}

/// Makes sure that the server takes the commands of a read.
pub async fn test(keys: &PartitionKeys, server: &Server) -> RedisResult<()> {
    get_all(keys, server, Position { number: 0, id: 1 }, [keys.version(Name::ALL)].into_iter(), 1)
        .await
        .map(drop)
}

/// The values of the `count` keys in `wanted`, with an empty one for a missing key. `None` if the log lacks `cursor`.
async fn get_all(
    keys: &PartitionKeys,
    server: &Server,
    cursor: Position,
    wanted: impl Iterator<Item = RedisKey<'_>>,
    count: usize,
) -> RedisResult<Option<std::vec::IntoIter<Vec<u8>>>> {
    let mut get = redis::Cmd::with_capacity(1 + count, 4 + count * (keys.log.len() + 36));
    get.arg("MGET");
    wanted.for_each(|key| _ = get.arg(key));
    let (mut pipeline, cursor) = (redis::Pipeline::with_capacity(2), cursor.to_string());
    pipeline.add_command(get).cmd("XRANGE").arg(&keys.log).arg(&cursor).arg(&cursor).ignore_errors();

    let (values, records): (RedisResult<Vec<Value>>, RedisResult<Vec<Value>>) =
        pipeline.query_async(&mut server.data.clone()).await?;
    let has_cursor = match records {
        // Something else is in the log's place, which the next sync mends.
        Err(error) if error.code() == Some("WRONGTYPE") => false,
        records => !records?.is_empty(),
    };
    let bytes = |value| if let Value::BulkString(bytes) = value { bytes } else { Vec::new() };
    let values: Vec<_> = values?.into_iter().map(bytes).collect();
    Ok(has_cursor.then(|| values.into_iter()))
}
