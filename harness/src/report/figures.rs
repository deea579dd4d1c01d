//! The figures of one phase, or of one step of the timeline.

use std::collections::BTreeMap;

use loadtests::{Name, Request, Status};
use serde::Serialize;

use crate::gate::Metric;
use crate::recording::Stretch;

#[derive(Debug, Serialize)]
pub(super) struct Figures {
    pub start: f64,
    pub end: f64,
    #[serde(flatten)]
    pub all: RequestFigures,
    pub backend_rate: Option<f64>,
    pub backend_in_flight: Option<f64>,
    /// How late the generator was.
    pub lag_p99: Option<f64>,
    pub lag_max: Option<f64>,
    /// For a phase, the kinds of request that were sent in it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub by_request: BTreeMap<Name, RequestFigures>,
}

#[derive(Debug, Serialize)]
pub(super) struct RequestFigures {
    pub requests: u64,
    pub success: Option<f64>,
    pub shed: Option<f64>,
    pub errors: Option<f64>,
    pub p50: Option<f64>,
    pub p90: Option<f64>,
    pub p99: Option<f64>,
    pub memory_hits: Option<f64>,
    pub statuses: BTreeMap<Status, u64>,
}

impl Figures {
    pub fn of(stretch: &Stretch, requests: &[Request]) -> Self {
        let sent = (0..stretch.by_request.len()).filter(|&kind| stretch.by_request[kind].requests > 0);
        Self {
            start: stretch.span.start.as_secs_f64(),
            end: stretch.span.end.as_secs_f64(),
            all: RequestFigures::of(stretch, None),
            backend_rate: Metric::BackendRate.measure(stretch, None),
            backend_in_flight: Metric::BackendInFlight.measure(stretch, None),
            lag_p99: stretch.all.lag.percentile(0.99),
            lag_max: stretch.all.lag.percentile(1.0),
            by_request: sent
                .map(|kind| (requests[kind].name.clone(), RequestFigures::of(stretch, Some(kind))))
                .collect(),
        }
    }

    /// The requests per second that a share stands for.
    pub fn rate_of(&self, share: Option<f64>) -> f64 {
        share.unwrap_or(0.0) * self.all.requests as f64 / (self.end - self.start)
    }
}

impl RequestFigures {
    fn of(stretch: &Stretch, kind: Option<usize>) -> Self {
        let measure = |metric: Metric| metric.measure(stretch, kind);
        Self {
            requests: stretch.requests(kind).requests,
            success: measure(Metric::Success),
            shed: measure(Metric::Shed),
            errors: measure(Metric::Errors),
            p50: measure(Metric::Latency(0.5)),
            p90: measure(Metric::Latency(0.9)),
            p99: measure(Metric::Latency(0.99)),
            memory_hits: measure(Metric::MemoryHits),
            statuses: stretch.requests(kind).statuses.clone(),
        }
    }
}
