//! The random operations, all through the public API.

use crate::{
    judge::{Answer, Event, Mark, Name, Strength, Via},
    node::{FOR_EVER, Process, Request},
    pages,
    source::{Plan, Row},
    terms::{COLD, HOT, KEPT, Key, PAGES, READER, SOFT_TIMEOUT, STEADY, TAGS, Time, WARM, Windows, between},
    world::Write,
};
use futures_util::future::OptionFuture;
use rand::{RngExt, rngs::StdRng};
use std::convert::Infallible;
use tokio::time::{sleep, timeout};
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_stampede::{
    Cache, Error, Invalidation, NegativeCacheLayer, PendingInvalidation, SingleFlightLayer, Storage,
    SwrLayer, Target,
};

pub struct Operation {
    pub process: Process,
    pub rng: StdRng,
}

impl Operation {
    pub async fn run(mut self) {
        let (key, draw) = (self.key(), self.rng.random_range(0..10_000_u32));
        let (exists, tag) = (self.rng.random_ratio(15, 16), Name::Tag(self.rng.random_range(0..TAGS)));
        match draw {
            0..500 if !PAGES.contains(&key) => self.read_a_batch(key).await,
            0..500 => self.read(key).await,
            500..900 => {
                let key = self.rng.random_range(STEADY);
                self.read(key).await;
            }
            900..1200 => self.follow_the_last_write(key, false).await,
            1700..2500 => {
                let key = self.rng.random_range(KEPT);
                self.read(key).await;
            }
            2500.. => self.read(key).await,
            _ if self.process.node == READER => self.read(key).await,
            1200..1300 => self.follow_the_last_write(key, true).await,
            1300..1500 => self.write(key, exists, Name::Key(key), Strength::Invalidate).await,
            1500..1560 => self.write(key, exists, Name::Key(key), Strength::Expire).await,
            1560..1590 => self.write_a_version(key).await,
            1590..1620 if !PAGES.contains(&key) => self.write_through(key).await,
            1590..1620 => self.read(key).await,
            1620..1680 => self.create_or_delete().await,
            1680..1690 => self.write(key, true, tag, Strength::Invalidate).await,
            1690..1698 => self.write(key, true, tag, Strength::Expire).await,
            1698 => self.write(key, true, Name::All, Strength::Invalidate).await,
            1699 => self.write(key, true, Name::All, Strength::Expire).await,
        }
    }

    fn key(&mut self) -> Key {
        if self.rng.random_ratio(1, 4) { self.rng.random_range(PAGES) } else { self.row_key() }
    }

    fn row_key(&mut self) -> Key {
        let keys = [HOT, HOT, WARM, WARM, WARM, WARM, COLD];
        let among = keys[self.rng.random_range(0..keys.len())].clone();
        self.rng.random_range(among)
    }

    fn plan(&mut self) -> Plan {
        Plan::draw(self.process.node, &mut self.rng)
    }

    async fn read(&mut self, key: Key) {
        if PAGES.contains(&key) {
            let (plan, Process { pages, world, .. }) = (self.plan(), self.process.clone());
            let reply = async { vec![pages::read(&pages, world.source.clone(), key, plan).await] };
            return self.judge_reads(Via::Http, &[key], reply).await;
        }
        let via = [Via::Loader, Via::Loader, Via::Layers, Via::LayersReversed][self.rng.random_range(0..4)];
        let (plan, source, cache) =
            (self.plan(), self.process.world.source.clone(), self.process.cache(key).clone());
        let windows = Windows::of(key);
        let lifetime = windows.lifetime().refresh_ahead(if key % 8 == 1 { 16 } else { 0 });
        let swr = SwrLayer::new(&cache, lifetime);
        let (negative, single) =
            (NegativeCacheLayer::new(&cache, windows.absent), SingleFlightLayer::new(&cache));
        let backend = service_fn(move |(key, plan): Request| source.clone().load(key, plan));
        let (stack, request) = (ServiceBuilder::new(), (key, plan));
        let reply = async {
            vec![match via {
                Via::Layers => {
                    stack.layer(swr).layer(negative).layer(single).service(backend).oneshot(request).await
                }
                Via::LayersReversed => {
                    stack.layer(single).layer(negative).layer(swr).service(backend).oneshot(request).await
                }
                _ => {
                    cache
                        .get_or_load(key, lifetime.soft_timeout(SOFT_TIMEOUT), move || {
                            backend.oneshot(request)
                        })
                        .await
                }
            }]
        };
        self.judge_reads(via, &[key], reply).await;
    }

    /// The keys have one lifetime, and may repeat.
    async fn read_a_batch(&mut self, first: Key) {
        let others = self.rng.random_range(1..6);
        let keys: Vec<_> =
            [first].into_iter().chain((0..others).map(|_| self.row_key() / 4 * 4 + first % 4)).collect();
        let (plan, source, cache) =
            (self.plan(), self.process.world.source.clone(), self.process.rows.clone());
        let load = move |keys| source.clone().load_many(keys, plan);
        let replies = cache.get_many_or_load(keys.clone(), Windows::of(first).lifetime(), load);
        self.judge_reads(Via::Batch, &keys, replies).await;
    }

    /// One caller in ten gives up early. `replies` has not been polled, so the request has not started.
    async fn judge_reads(
        &mut self,
        via: Via,
        keys: &[Key],
        replies: impl Future<Output = Vec<Result<Row, Error>>>,
    ) {
        let (world, node) = (&self.process.world, self.process.node);
        let patience = if self.rng.random_ratio(1, 10) { between(&mut self.rng, 0..4) } else { FOR_EVER };
        let reads: Vec<_> = keys.iter().map(|&key| world.judge.begin_read(node, key, via)).collect();
        let replies = timeout(patience, replies).await;
        world.judge.count_operation(node, via.label());
        for (index, read) in reads.into_iter().enumerate() {
            let answer = match replies.as_ref().map(|replies| &replies[index]) {
                Ok(Ok(row)) => Answer::Row(*row),
                Ok(Err(Error::Absent(None))) => {
                    Answer::Screened { exists_since: world.source.exists_since(read.key) }
                }
                Ok(Err(Error::Backend(_) | Error::Panicked)) => Answer::Error,
                Ok(Err(error)) => Answer::Unexpected(error.to_string()),
                Err(_) if patience == FOR_EVER => Answer::Unexpected("no answer".into()),
                Err(_) => Answer::Cancelled,
            };
            self.process.record(Event::Read { read, answer });
        }
    }

    /// A key that has just been written is where a stale answer is most likely.
    async fn follow_the_last_write(&mut self, otherwise: Key, observe: bool) {
        let (node, last_write) = (self.process.node, *self.process.world.last_write.lock());
        if let Some(Write { mark, issued, tokens, .. }) = last_write.filter(|_| observe) {
            let [rows, pages] = tokens.map(|token| token.map(|token| token.to_string().parse().unwrap()));
            rows.into_iter().for_each(|token| self.process.rows.observe(token));
            pages.into_iter().for_each(|token| self.process.pages.observe(token));
            self.process.record(Event::Observed { node, mark, issued });
        }
        self.read(last_write.map_or(otherwise, |write| write.key)).await;
    }

    async fn create_or_delete(&mut self) {
        let (key, exists) = (self.rng.random_range(COLD), self.rng.random_ratio(1, 3));
        self.write(key, exists, Name::Key(key), Strength::Invalidate).await;
    }

    async fn write(&mut self, key: Key, exists: bool, name: Name, strength: Strength) {
        self.process.world.source.commit(key, exists);
        let (Process { rows, pages, .. }, mark, issued) =
            (&self.process, Mark { name, strength }, Time::now());
        let is_for = |is_page| !matches!(name, Name::Key(_)) || PAGES.contains(&key) == is_page;
        let of_rows = is_for(false).then(|| invalidate(rows, &key, mark));
        let of_pages = is_for(true).then(|| invalidate(pages, &*pages::path(key), mark));
        self.judge_write(mark.label(), key, mark, issued, both(of_rows, of_pages)).await;
    }

    async fn write_a_version(&mut self, key: Key) {
        let (version, issued) = (self.process.world.source.commit(key, true), Time::now());
        let pending = if PAGES.contains(&key) {
            both(None, Some(self.process.pages.invalidate_at(&*pages::path(key), version)))
        } else {
            both(Some(self.process.rows.invalidate_at(&key, version)), None)
        };
        self.process.record(Event::Floored { node: self.process.node, key, version });
        self.judge_write("invalidate_at", key, Mark::invalidating(key), issued, pending).await;
    }

    async fn write_through(&mut self, key: Key) {
        let (plan, source) = (self.plan(), self.process.world.source.clone());
        let commit = async {
            self.process.world.source.commit(key, true);
            Ok::<_, Infallible>(Time::now())
        };
        let load = move || source.load(key, plan);
        let Ok((issued, invalidation)) =
            self.process.rows.write_through(key, Windows::of(key).lifetime(), commit, load).await;
        self.judge_write("write_through", key, Mark::invalidating(key), issued, async {
            [Some(invalidation), None]
        })
        .await;
    }

    /// The invalidation holds on this node already. Its writer then reads what it wrote.
    async fn judge_write(
        &mut self,
        label: &'static str,
        key: Key,
        mark: Mark,
        issued: Time,
        pending: impl Future<Output = [Option<Invalidation>; 2]>,
    ) {
        let (world, node) = (self.process.world.clone(), self.process.node);
        world.judge.record(Event::Marked { node, mark, issued });
        world.judge.count_operation(node, label);
        let (invalidations, has_synced) = tokio::join!(pending, self.process.sync(key));
        if has_synced {
            world.judge.record(Event::Synced { node, since: issued });
        }
        *world.last_write.lock() = Some(Write {
            key,
            mark,
            issued,
            tokens: invalidations.map(|made| made.map(|made| made.token())),
        });
        if self.rng.random() {
            sleep(between(&mut self.rng, 0..20)).await;
            self.read(key).await;
        }
    }
}

fn invalidate<P: Storage>(
    cache: &Cache<P>,
    key: impl Target<P>,
    Mark { name, strength }: Mark,
) -> PendingInvalidation {
    match (name, strength) {
        (Name::Key(_), Strength::Invalidate) => cache.invalidate(key),
        (Name::Key(_), Strength::Expire) => cache.expire(key),
        (Name::Tag(tag), Strength::Invalidate) => cache.invalidate_tag(tag.to_string()),
        (Name::Tag(tag), Strength::Expire) => cache.expire_tag(tag.to_string()),
        (Name::All, Strength::Invalidate) => cache.invalidate_all(),
        (Name::All, Strength::Expire) => cache.expire_all(),
    }
}

async fn both(
    rows: Option<PendingInvalidation>,
    pages: Option<PendingInvalidation>,
) -> [Option<Invalidation>; 2] {
    tokio::join!(OptionFuture::from(rows), OptionFuture::from(pages)).into()
}
