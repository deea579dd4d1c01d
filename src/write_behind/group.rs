//! What one commit adds to the backlog. Readers do not see it until the commit ends.

use super::{
    Error,
    backlog::{Backlog, Seal},
    record::{Data, JournalRecord},
    records::Records,
    shared::JournalState,
};
use std::hash::Hash;

pub struct Group {
    /// A new batch, of records that are in the backlog already.
    pub seal: Option<Seal>,
    pub records: Records,
    open_start: u64,
    /// The number of the next new record.
    end: u64,
}

impl Group {
    pub fn new(backlog: &Backlog, seal: Option<Seal>) -> Self {
        let open_start = seal.map_or_else(|| backlog.open_start(), |seal| seal.end);
        Self { seal, records: Records::default(), open_start, end: backlog.end() }
    }

    /// Coalesces `newer` with its key's open record, if there is one.
    pub fn add<K: Data + Hash + Eq, V: Data>(
        &mut self,
        shared: &JournalState<V>,
        newer: JournalRecord,
    ) -> Result<(), Error> {
        let key = newer.key::<K>().map_err(Error::invalid)?;
        let last_in = |records: &Records| {
            records.of_key(&key, self.open_start).next_back().map(|(number, older)| (number, older.clone()))
        };
        if let Some((number, older)) =
            last_in(&self.records).or_else(|| last_in(shared.backlog.lock().records()))
            // A merge decodes both, and its result is decoded whole for the sink.
            && (shared.merge.is_none() || (older.decoded_size + newer.decoded_size) as u64 <= shared.limits.decoded_size)
        {
            let record = match &shared.merge {
                Some(merge) => older.merged::<K, V>(&newer, merge)?,
                None => newer.clone(),
            };
            // Merging must not build a value that is too large for the sink out of ones that are not.
            let max_size = shared.limits.bytes.max(older.bytes.len().max(newer.bytes.len()) as u64);
            if record.bytes.len() as u64 <= max_size {
                shared.capacity.resize(older.cost() + newer.cost(), record.cost());
                self.records.put(number, JournalRecord { since: older.since, ..record });
                return Ok(());
            }
        }
        self.records.put(self.end, newer);
        self.end += 1;
        Ok(())
    }

    pub fn apply_to(self, backlog: &mut Backlog) {
        self.seal.into_iter().for_each(|seal| backlog.seal(seal));
        self.records.range(..).for_each(|(number, record)| backlog.put(number, record.clone()));
    }

    /// Gives back the room that the writes took.
    pub fn discard<V>(self, shared: &JournalState<V>) {
        let backlog = shared.backlog.lock();
        let kept = self.records.range(..).filter_map(|(number, _)| backlog.records().get(number));
        shared.capacity.resize(self.records.cost(), kept.map(JournalRecord::cost).sum());
    }
}
