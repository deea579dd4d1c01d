//! Without the `redis` feature these types have no values, so that their callers need no `cfg`.

use super::answer::{EntryKey, RedisAnswer, RedisEntry, Release};
use crate::{
    clock::Moment,
    policy::{Anchor, Change},
    store::{
        codec::CodecError,
        entry::{CopyId, Stamp},
        log::Bookmark,
    },
    telemetry::RedisStats,
};
use std::{collections::HashSet, future::Ready, time::Duration};

pub enum RedisStore {}

impl RedisStore {
    pub fn send(&self, _: Change, _: Option<u64>) -> Ready<bool> {
        match *self {}
    }

    pub fn lookup(&self, _: EntryKey, _: &Stamp, _: Option<CopyId>) -> Option<RedisLookup<'_>> {
        match *self {}
    }

    pub fn report_unusable(&self, _: CodecError) {
        match *self {}
    }

    pub async fn ready(&self) -> bool {
        match *self {}
    }

    pub async fn leave(&self) -> bool {
        match *self {}
    }

    pub fn bookmarks(&self) -> (Vec<Bookmark>, Moment) {
        match *self {}
    }

    pub fn unsent(&self) -> HashSet<Change> {
        match *self {}
    }

    pub fn stats(&self) -> RedisStats {
        match *self {}
    }
}

pub struct RedisLookup<'a>(&'a RedisStore);

impl RedisLookup<'_> {
    pub fn lease_wait(&self) -> Option<Duration> {
        match *self.0 {}
    }

    pub async fn ask(&mut self, _: bool) -> RedisAnswer<Lease> {
        match *self.0 {}
    }

    pub async fn find(&mut self) -> Option<RedisEntry> {
        match *self.0 {}
    }

    pub fn min_version(&self) -> Option<u64> {
        match *self.0 {}
    }

    pub async fn pause(&mut self) {
        match *self.0 {}
    }
}

pub struct Lease(RedisStore);

impl Lease {
    pub fn copy(&self) -> CopyId {
        match self.0 {}
    }

    pub fn anchor(&self) -> Anchor {
        match self.0 {}
    }

    pub fn release(self, _: Release) {
        match self.0 {}
    }
}
