//! The figures that a gate can bound, and how each is computed.

use std::str::FromStr;
use std::time::Duration;

use super::Unit;
use crate::recording::Stretch;
use crate::scenario::units::{duration, number, share};

/// A figure of one [`Stretch`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Success,
    Shed,
    /// Errors, timeouts and wrong answers.
    Errors,
    /// Successes and sheds that took no longer than this.
    Answered(Duration),
    /// The latency that this fraction of the requests kept to, however they ended.
    Latency(f64),
    Hits,
    MemoryHits,
    Staleness,
    NodeStaleness,
    /// How long it takes until this share of the requests succeeds, and goes on succeeding.
    Recovery(f64),
    BackendCalls,
    BackendRate,
    /// The same, without this much of the phase's start.
    BackendRateAfter(Duration),
    BackendInFlight,
    /// Calls whose caller was still there for the answer, as a share of the backend's capacity.
    BackendGoodput,
}

const NAMED: [(&str, Metric); 11] = [
    ("success", Metric::Success),
    ("shed", Metric::Shed),
    ("errors", Metric::Errors),
    ("hits", Metric::Hits),
    ("memory_hits", Metric::MemoryHits),
    ("staleness", Metric::Staleness),
    ("node_staleness", Metric::NodeStaleness),
    ("backend_calls", Metric::BackendCalls),
    ("backend_rate", Metric::BackendRate),
    ("backend_in_flight", Metric::BackendInFlight),
    ("backend_goodput", Metric::BackendGoodput),
];

impl FromStr for Metric {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let call = text.strip_suffix(')').and_then(|text| text.split_once('('));
        let percentile = text.strip_prefix('p').and_then(|text| number(text).ok());
        match (call, percentile) {
            (Some(("answered", limit)), _) => duration(limit).map(Self::Answered),
            (Some(("backend_rate_after", offset)), _) => duration(offset).map(Self::BackendRateAfter),
            (Some(("recovery", level)), _) => share(level).map(Self::Recovery),
            (_, Some(percent)) if percent <= 100.0 => Ok(Self::Latency(percent / 100.0)),
            _ => match NAMED.iter().find(|(name, _)| *name == text) {
                Some(&(_, metric)) => Ok(metric),
                None => Err(format!(
                    "unknown metric `{text}`; expected p50, p99, p99.9 or the like, answered(1s), \
                     recovery(99%), backend_rate_after(1s), {}",
                    NAMED.map(|(name, _)| name).join(", ")
                )),
            },
        }
    }
}

impl Metric {
    pub fn unit(self) -> Unit {
        match self {
            Self::Success | Self::Shed | Self::Errors | Self::Answered(_) => Unit::Share,
            Self::Hits | Self::MemoryHits | Self::BackendGoodput => Unit::Share,
            Self::Latency(_) | Self::Recovery(_) => Unit::Seconds,
            Self::Staleness | Self::NodeStaleness => Unit::Seconds,
            Self::BackendCalls | Self::BackendInFlight => Unit::Count,
            Self::BackendRate | Self::BackendRateAfter(_) => Unit::PerSecond,
        }
    }

    /// Whether it is measured at the backend, where requests cannot be told apart.
    pub fn is_of_backend(self) -> bool {
        matches!(
            self,
            Self::BackendCalls
                | Self::BackendRate
                | Self::BackendRateAfter(_)
                | Self::BackendInFlight
                | Self::BackendGoodput
        )
    }

    /// For one kind of request, or for all. `None` if nothing was observed from which to tell.
    pub fn measure(self, stretch: &Stretch, request: Option<usize>) -> Option<f64> {
        let (tally, backend) = (stretch.requests(request), &stretch.backend);
        match self {
            Self::Success => tally.share(tally.successes),
            Self::Shed => tally.share(tally.sheds),
            Self::Errors => tally.share(tally.requests - tally.successes - tally.sheds),
            Self::Answered(limit) => tally.share(tally.answered.count_within(limit)),
            Self::Latency(fraction) => tally.latency.percentile(fraction),
            Self::Hits => tally.share(tally.hits?.any_tier),
            Self::MemoryHits => tally.share(tally.hits?.memory),
            Self::Staleness => Some(tally.staleness?.as_secs_f64()),
            Self::NodeStaleness => Some(tally.node_staleness?.as_secs_f64()),
            Self::Recovery(level) => {
                (tally.requests > 0).then(|| tally.slices.recovery(level, stretch.seconds()))
            }
            Self::BackendCalls => backend.calls,
            Self::BackendRate => Some(backend.calls? / stretch.seconds()),
            Self::BackendRateAfter(offset) => backend
                .calls
                .and(stretch.all.slices.compute_backend_rate(offset.as_secs_f64(), stretch.seconds())),
            Self::BackendInFlight => stretch.all.slices.most_in_flight(),
            Self::BackendGoodput => Some(backend.useful_seconds? / stretch.seconds()),
        }
    }

    /// Why [`measure`](Self::measure) has nothing to say.
    pub fn why_missing(self) -> &'static str {
        match self {
            Self::Hits | Self::MemoryHits => "no answer had a Cache-Status header",
            Self::Staleness | Self::NodeStaleness => {
                "no read with an `expect.version` followed a write to its path"
            }
            _ if self.is_of_backend() => "no node's page of metrics was read with that metric on it",
            _ => "no such request was sent",
        }
    }
}
