//! Trading invalidations with a partition's log: by calling `sync.lua`, and by listening to its messages.

use super::{
    clock::RedisClock,
    connect::{SILENCE, Server, within},
    log_state::LogUpdate,
    outbox::Page,
    partition::Partition,
    scripts::SYNC,
};
use crate::{
    clock::Moment,
    policy::{Digest, Name},
    store::{
        invalidations::MIN_VERSION_LIFETIME,
        log::{Event, LogRecord, Position},
    },
};
use redis::{ErrorKind, RedisResult, Value};
use std::time::Duration;
use tokio::sync::mpsc::Receiver;

const LOG_LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// How long Redis remembers a node's cursor after its last sync.
pub const SEEN_LIFETIME: Duration = Duration::from_secs(2 * 24 * 60 * 60);

/// A call reads this many times as many records as it may send, so that a node can keep up with several others.
const PAGES_READ: usize = 4;
const MAX_ATTEMPTS: usize = 4;

/// Sends all that is now in the outbox, reads the log to its end, and repairs it if need be.
pub async fn round(partition: &Partition, server: &Server) -> RedisResult<()> {
    let (ticket, mut failures) = (partition.ticket(), 0);
    loop {
        let (page, reset) =
            partition.with_log(|log| (log.outbox.first_page(log.page()), log.reset_unless_since));
        let asked_at = Moment::now();
        let was_read_back = send_and_read_back(partition, server, &page, reset).await;
        partition.with_log(|log| {
            log.own_calls.clear();
            // The next server may have another clock.
            log.old_before.take_if(|_| was_read_back.is_err());
        });
        if !was_read_back? {
            failures += 1;
            if failures == MAX_ATTEMPTS {
                return Err((ErrorKind::Io, "the server loses the log as fast as it is written").into());
            }
            continue;
        }

        let mut is_done = false;
        partition.state.send_modify(|state| {
            let log = &mut state.log;
            log.outbox.confirm(&page);
            log.reset_unless_since.take_if(|since| Some(*since) == reset);
            log.note_synced(asked_at);
            partition.shared.trust.synced(partition.index, asked_at);
            is_done = log.outbox.has_sent(ticket) && !log.is_repairing();
        });
        if is_done {
            return Ok(());
        }
    }
}

/// False if the log that has been read does not have what was sent.
async fn send_and_read_back(
    partition: &Partition,
    server: &Server,
    page: &Page,
    reset_unless_since: Option<i64>,
) -> RedisResult<bool> {
    let Some(end) = call(partition, server, page, reset_unless_since).await? else { return Ok(false) };
    let mut head = end;
    loop {
        let (has_end, has_head) = partition.with_log(|log| (log.read.contains(end), log.read.contains(head)));
        if has_end || has_head {
            return Ok(has_end);
        }
        let Some(later) = call(partition, server, &Page::default(), None).await? else { return Ok(false) };
        head = later;
    }
}

/// One call of the script. Returns the log's last record, or `None` if the call must be made again.
async fn call(
    partition: &Partition,
    server: &Server,
    page: &Page,
    reset_unless_since: Option<i64>,
) -> RedisResult<Option<Position>> {
    let (keys, id) = (&partition.keys, rand::random::<u64>());
    let (cursor, capacity, page_size) = partition.with_log(|log| {
        log.own_calls.insert(id);
        let first = if log.may_have_values { "start" } else { "end" };
        (log.read.cursor().map_or(first.into(), |cursor| cursor.to_string()), log.capacity, log.page())
    });

    let mut call = SYNC.key(&keys.log);
    call.key(keys.seen(partition.node)).key(keys.reset()).key(keys.scratch()).key(keys.version(Name::ALL));
    let events: Vec<u8> = page.changes.iter().flat_map(|&(change, _)| Event::bytes_of(change)).collect();
    call.arg(&cursor)
        .arg(id)
        .arg(events)
        .arg(reset_unless_since.map(|since| since.to_string()).unwrap_or_default());
    call.arg(capacity).arg(page_size * PAGES_READ).arg(&keys.channel);
    call.arg(
        &[LOG_LIFETIME, SEEN_LIFETIME, MIN_VERSION_LIFETIME].map(|lifetime| lifetime.as_millis() as u64)[..],
    );
    for (change, _) in &page.changes {
        call.key(keys.version(change.name));
    }
    for (name, version) in page.changes.iter().filter_map(|&(change, version)| Some((change.name, version?)))
    {
        call.key(keys.min_version(name)).arg(format!("{version:020}"));
    }

    let (asked_at, budget) = (Moment::now(), partition.shared.budget);
    let reply = within(SILENCE.max(budget), call.invoke_async(&mut server.control.clone())).await?;
    let update =
        parse(reply, asked_at).ok_or((ErrorKind::Parse, "the log is not as this library writes it"))?;
    partition.shared.latency.record_sync(update.clock.answered_at.since(asked_at));
    partition.pace.lock().note_answer(asked_at, update.clock.answered_at, budget);

    let mut head = None;
    partition.state.send_modify(|state| {
        // A load has gone without Redis during this first call, so the node must read the log from its start.
        if !(cursor == "end" && state.log.may_have_values) {
            state.log.update(&update);
            head = (!update.is_lost).then_some(update.head);
        }
    });
    Ok(head)
}

/// Its id, and the names and values of its two fields.
type StreamEntry = (String, (Value, Vec<u8>, Value, i64));

fn parse(
    (is_lost, millis, head, seen, entries): (bool, i64, String, Vec<u8>, Vec<StreamEntry>),
    asked_at: Moment,
) -> Option<LogUpdate> {
    let clock = RedisClock { millis, asked_at, answered_at: Moment::now() };
    let record = |(position, (_, event, _, second)): StreamEntry| {
        Some(LogRecord { position: position.parse().ok()?, event: Event::parse(&event), second })
    };
    let records: Vec<_> = entries.into_iter().map(record).collect::<Option<_>>()?;
    let is_whole = records.is_sorted_by(|one, next| one.position.number + 1 == next.position.number);
    let seen = str::from_utf8(&seen).ok().and_then(|seen| seen.parse().ok());
    (is_whole && !records.is_empty()).then_some(LogUpdate {
        clock,
        is_lost,
        seen,
        head: head.parse().ok()?,
        records,
    })
}

/// Takes in the messages of the partition's channel. Otherwise each invalidation would cost Redis a call from
/// every node.
pub async fn listen(partition: &Partition, mut messages: Receiver<Vec<u8>>) {
    let mut unsynced = 0;
    while let Some(message) = messages.recv().await {
        if let [b'l', key @ ..] = &message[..]
            && let Ok(key) = key.try_into()
        {
            partition.wake_up(Digest(u128::from_be_bytes(key)));
        } else if let Some((previous, records)) = parse_news(&message) {
            partition.state.send_modify(|state| {
                let log = &mut state.log;
                log.follow(previous, &records);
                let has_all = records.last().is_some_and(|last| log.read.contains(last.position));
                // A sync after each page keeps Redis's copy of the cursor near enough for an exact repair.
                unsynced += records.len();
                if !has_all || unsynced > log.page() {
                    unsynced = 0;
                    partition.sync_soon.notify_one();
                }
            });
        }
    }
}

/// The records that a call has added, and the one before them.
fn parse_news(message: &[u8]) -> Option<(Position, Vec<LogRecord>)> {
    let mut parts = message.strip_prefix(b"m")?.splitn(3, |&byte| byte == b' ');
    let previous: Position = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
    let id = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
    let record = |(event, number)| LogRecord {
        position: Position { number, id },
        event: Event::parse(event),
        second: i64::MAX,
    };
    Some((previous, parts.next()?.chunks(Event::BYTES).zip(previous.number + 1..).map(record).collect()))
}
