//! Turns a workload into the requests to send, in order of time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::replay::Entry;
use crate::{Name, Replay, Request, Script};

/// Everything that decides which requests are sent. The same workload gives the same requests.
#[derive(Clone)]
pub struct Workload {
    /// The kinds of request. In each phase, those that are sent share its rate by weight.
    pub script: Arc<Script>,
    /// The phases, in order.
    pub phases: Vec<Pace>,
    /// How long after it was due a request is given up.
    pub deadline: Duration,
    /// Seeds the choice of keys and nodes.
    pub seed: u64,
    /// Supplies the methods and paths of the first kind of request.
    pub replay: Option<Replay>,
    /// Whether the service is the one that wrote the log, so that it should answer as it did then.
    pub expects_logged_status: bool,
}

/// The load during one phase.
#[derive(Clone, Debug)]
pub struct Pace {
    /// The phase's name.
    pub name: Name,
    /// How long it lasts.
    pub duration: Duration,
    /// Requests per second.
    pub rate: f64,
    /// Whether the rate climbs from zero, reaching `rate` as the phase ends.
    pub ramp: bool,
}

/// One request to send.
#[derive(Debug, PartialEq)]
pub(crate) struct Ticket {
    pub due: Duration,
    pub request: usize,
    pub subject: Subject,
    /// Picks the node and the session.
    pub lot: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Subject {
    /// An index into the keys.
    Key(u64),
    Logged(Entry),
}

pub(crate) type Stream<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

impl Workload {
    /// Every ticket, lazily. An error, which only a log can cause, comes as soon as it is met.
    pub(crate) fn tickets(&self) -> Stream<Ticket> {
        let due = |ticket: &Result<Ticket>| ticket.as_ref().ok().map(|ticket| ticket.due);
        Box::new(self.tickets_by_kind().kmerge_by(move |a, b| due(a) < due(b)))
    }

    pub(crate) fn tickets_by_kind(&self) -> impl Iterator<Item = Stream<Ticket>> {
        let mut seeds = SmallRng::seed_from_u64(self.seed);
        (0..self.script.kinds.len()).map(move |request| -> Stream<Ticket> {
            let subjects = self.subjects(request, SmallRng::from_rng(&mut seeds));
            let mut lots = SmallRng::from_rng(&mut seeds);
            Box::new(subjects.map_ok(move |(due, subject)| Ticket {
                due,
                request,
                subject,
                lot: lots.random(),
            }))
        })
    }

    /// The highest rate to be ready for.
    pub(crate) fn peak_rate(&self) -> f64 {
        let paced = self.phases.iter().map(|pace| pace.rate).fold(0.0, f64::max);
        paced + self.replay.as_ref().map_or(0.0, Replay::own_peak_rate)
    }

    fn subjects(&self, request: usize, mut rng: SmallRng) -> Stream<(Duration, Subject)> {
        let times = self.times(&self.script.kinds[request].request);
        let Some(Replay { log, speed, .. }) = self.replay.as_ref().filter(|_| request == 0) else {
            let script = Arc::clone(&self.script);
            let mut key = move || Subject::Key(script.kinds[request].keys.draw(&mut rng));
            return Box::new(times.map(move |due| Ok((due, key()))));
        };
        let entries: Stream<(Duration, Entry)> = match *speed {
            Some(speed) => {
                let length = self.phases.iter().map(|pace| pace.duration).sum();
                let phases = self.phases_of(&self.script.kinds[request].request);
                let spans: Vec<_> = phases.map(|(start, pace)| start..start + pace.duration).collect();
                let entries = log.at_own_times(speed, length, rng);
                Box::new(entries.filter_ok(move |(due, _)| spans.iter().any(|span| span.contains(due))))
            }
            None => Box::new(times.zip(log.looped()).map(|(due, entry)| Ok((due, entry?)))),
        };
        let expects_logged_status = self.expects_logged_status;
        Box::new(entries.map_ok(move |(due, mut entry)| {
            entry.status = entry.status.filter(|_| expects_logged_status);
            (due, Subject::Logged(entry))
        }))
    }

    fn times(&self, request: &Request) -> impl Iterator<Item = Duration> + Send + use<> {
        let phases = self.phases_of(request).map(|(start, pace)| {
            let all = self.script.kinds.iter().map(|kind| &kind.request);
            let sent = all.filter(|other| other.is_sent_in(&pace.name));
            let share = request.weight / sent.map(|other| other.weight).sum::<f64>();
            pace.times(share).map(move |offset| start + offset)
        });
        phases.collect_vec().into_iter().flatten()
    }

    /// The phases in which `request` is sent, each with its start.
    fn phases_of(&self, request: &Request) -> impl Iterator<Item = (Duration, &Pace)> {
        let phases = self
            .phases
            .iter()
            .scan(Duration::ZERO, |end, pace| Some((std::mem::replace(end, *end + pace.duration), pace)));
        phases.filter(|(_, pace)| request.is_sent_in(&pace.name))
    }
}

impl Pace {
    /// When `share` of this phase's requests are due, from its start.
    fn times(&self, share: f64) -> impl Iterator<Item = Duration> + Send + use<> {
        let Self { duration, ramp, .. } = *self;
        let at_full_rate = self.rate * share * duration.as_secs_f64();
        let count = if ramp { at_full_rate / 2.0 } else { at_full_rate }.round();
        (0..count as u64).map(move |nth| {
            let done = (nth as f64 + 0.5) / count;
            // Under a rate that grows evenly, the count grows as the square of the time.
            duration.mul_f64(if ramp { done.sqrt() } else { done })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workload(seed: u64) -> Workload {
        let requests = [
            "name = 'read'\npath = '/{key}'\nweight = 3\nkeys = { count = 100, first = 11, zipf = 1 }",
            "name = 'scan'\npath = '/scan'\nphases = ['level']",
        ];
        let pace = |name: &str, ramp| Pace {
            name: name.to_owned().try_into().unwrap(),
            duration: Duration::from_secs(2),
            rate: 1000.0,
            ramp,
        };
        Workload {
            script: Script::open(&requests.map(|text| toml::from_str(text).unwrap()), None, ".".as_ref())
                .unwrap()
                .into(),
            phases: vec![pace("climb", true), pace("level", false)],
            deadline: Duration::from_secs(1),
            seed,
            replay: None,
            expects_logged_status: true,
        }
    }

    fn tickets(seed: u64) -> Vec<Ticket> {
        workload(seed).tickets().map(Result::unwrap).collect()
    }

    #[test]
    fn each_second_holds_its_share_of_each_request() {
        let tickets = tickets(1);
        assert!(tickets.is_sorted_by_key(|ticket| ticket.due));
        let counts = tickets.iter().counts_by(|t| (t.due.as_secs(), t.request));
        let expected =
            [((0, 0), 250), ((1, 0), 750), ((2, 0), 750), ((2, 1), 250), ((3, 0), 750), ((3, 1), 250)];
        assert_eq!(counts, expected.into());
    }

    #[test]
    fn keys_follow_zipf_within_their_range() {
        let script = workload(1).script;
        let keys = tickets(1).into_iter().filter_map(|ticket| match ticket {
            Ticket { request: 0, subject: Subject::Key(key), .. } => {
                script.kinds[0].keys.text(key).parse::<u64>().ok()
            }
            _ => None,
        });
        let counts = keys.counts();
        assert!(counts.keys().all(|key| (11..=110).contains(key)));
        // 2,500 draws, of which the first key's share is 1 / H(100) = 19%.
        assert!((400..560).contains(&counts[&11]), "{}", counts[&11]);
    }

    #[test]
    fn the_seed_decides_the_requests() {
        assert_eq!(tickets(1), tickets(1));
        assert_ne!(tickets(1), tickets(2));
    }
}
