//! The journal's format: its tables in a redb database.

use super::{
    BatchId,
    backlog::{Backlog, Seal},
    plan::{BatchLimits, Plan},
    record::{Data, JournalRecord},
};
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use std::{hash::Hash, ops::Range, sync::Arc};
use tower::BoxError;

const VERSION: u64 = 2;

const FORMAT: TableDefinition<(), u64> = TableDefinition::new("write-behind-format");
const RECORDS: TableDefinition<u64, &[u8]> = TableDefinition::new("records");
/// Each batch's run and sequence, by its end.
const BATCHES: TableDefinition<u64, (u64, u64)> = TableDefinition::new("batches");
/// The plan's run, and its limits on writes, bytes and decoded size.
const PLAN: TableDefinition<(), (u64, u64, u64, u64)> = TableDefinition::new("plan");
/// Format 1 has no plan, and at most one batch: its run, sequence and end.
const FORMAT_1_BATCH: TableDefinition<(), (u64, u64, u64)> = TableDefinition::new("batch");

/// One transaction.
pub struct JournalChange {
    /// Records with other numbers are deleted, before `records` are written.
    pub kept: Range<u64>,
    pub records: Vec<(u64, Arc<[u8]>)>,
    /// Seals that end after this are replaced by `seals`.
    pub saved_seals: u64,
    pub seals: Vec<Seal>,
    pub plan: Plan,
}

pub fn create(writing: &WriteTransaction) -> Result<(), BoxError> {
    writing.open_table(FORMAT)?.insert((), VERSION)?;
    writing.open_table(RECORDS)?;
    writing.open_table(BATCHES)?;
    writing.open_table(PLAN)?;
    Ok(())
}

fn read_format(reading: &ReadTransaction) -> Result<u64, BoxError> {
    let table =
        reading.open_table(FORMAT).map_err(|error| format!("it is not a write-behind journal: {error}"))?;
    match table.get(())?.map_or(0, |format| format.value()) {
        format @ 1..=VERSION => Ok(format),
        other => Err(format!("it has format {other}, and this build reads formats 1 to {VERSION}").into()),
    }
}

pub fn read_seals(reading: &ReadTransaction) -> Result<Vec<Seal>, BoxError> {
    let seal = |(run, sequence, end)| Seal { id: BatchId { run, sequence }, end };
    if read_format(reading)? == 1 {
        return Ok(reading
            .open_table(FORMAT_1_BATCH)?
            .get(())?
            .map(|row| seal(row.value()))
            .into_iter()
            .collect());
    }
    let mut seals = Vec::new();
    for row in reading.open_table(BATCHES)?.iter()? {
        let (end, id) = row?;
        let (run, sequence) = id.value();
        seals.push(seal((run, sequence, end.value())));
    }
    Ok(seals)
}

pub fn read_records<K: Data + Hash, V: Data>(reading: &ReadTransaction) -> Result<Backlog, BoxError> {
    let mut backlog = Backlog::default();
    for row in reading.open_table(RECORDS)?.iter()? {
        let (number, bytes) = row?;
        let (record, _) = JournalRecord::read::<K, V>(bytes.value()).map_err(|error| {
            let (number, types) = (number.value(), std::any::type_name::<(K, V)>());
            format!("record {number} is not a {types} ({error}); flush it with the build that wrote it")
        })?;
        backlog.put(number.value(), record);
    }
    Ok(backlog)
}

pub fn read_plan(reading: &ReadTransaction) -> Result<Option<Plan>, BoxError> {
    if read_format(reading)? == 1 {
        return Ok(None);
    }
    let row = reading.open_table(PLAN)?.get(())?.map(|row| row.value());
    Ok(row.map(|(run, writes, bytes, decoded_size)| Plan {
        run,
        limits: BatchLimits { writes, bytes, decoded_size },
    }))
}

pub fn write(writing: &WriteTransaction, change: &JournalChange) -> Result<(), BoxError> {
    if writing.delete_table(FORMAT_1_BATCH)? {
        writing.open_table(FORMAT)?.insert((), VERSION)?;
    }
    let mut records = writing.open_table(RECORDS)?;
    records.retain_in(..change.kept.start, |_, _| false)?;
    records.retain_in(change.kept.end.., |_, _| false)?;
    for (number, bytes) in &change.records {
        records.insert(number, &bytes[..])?;
    }
    let mut batches = writing.open_table(BATCHES)?;
    batches.retain_in(..=change.kept.start, |_, _| false)?;
    batches.retain_in(change.saved_seals + 1.., |_, _| false)?;
    for Seal { id, end } in &change.seals {
        batches.insert(end, (id.run, id.sequence))?;
    }
    let Plan { run, limits } = change.plan;
    writing.open_table(PLAN)?.insert((), (run, limits.writes, limits.bytes, limits.decoded_size))?;
    Ok(())
}
