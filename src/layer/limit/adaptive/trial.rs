//! The first cut is an experiment, and unless calls are brief, no caller is shed until it has reduced latency.
//!
//! A backend that slows down gradually under growing traffic looks congested too. Only lowering the concurrency
//! tells the two apart.

use super::{Adaptive, BackendState, LimiterSample, congestion::Congestion};
use crate::clock::Moment;

/// The latency before the cut is the median of this many of the last calls that started before it.
const PEAK_GROUP_SIZE: usize = 9;

/// The latency after it is the median of about one call for each permit, within these bounds.
const MIN_GROUP_SIZE: usize = 3;
const MAX_GROUP_SIZE: usize = 15;

/// The cut is undone unless latency falls below this share. Below the second, no further evidence is needed.
const REDUCED: f64 = 0.8;
const CLEARLY_REDUCED: f64 = 0.5;

/// Latency that has risen beyond this ratio is not flat either, as when other nodes still congest the backend.
const INCREASED: f64 = 1.25;

/// A backend that had become slower has recovered once its latency is below this multiple of the earlier baseline.
const RECOVERED: f64 = 1.5;

#[derive(Clone, Copy)]
pub(super) struct Trial {
    /// A lower bound of the latency ratio before the cut, or the ratio of the previous group after it.
    ratio_before: f64,
    /// Where the last calls before the cut begin. `None` once a group after the cut has been compared with them.
    peak_from: Option<Moment>,
    /// The latency ratio beyond which a call is slow.
    slow_ratio: f64,
    /// The factor by which the baselines were scaled at the cut, if the backend itself had become slower.
    slowdown: Option<f64>,
    in_flight_before: usize,
    /// Where the next group begins. `None` until the calls in flight have fallen to the limit.
    group_from: Option<Moment>,
}

impl Adaptive {
    /// Call it just after the first cut.
    pub(super) fn begin_trial(
        &mut self,
        ratio_before: f64,
        slow_ratio: f64,
        slowdown: Option<f64>,
        sample: LimiterSample,
    ) {
        let (peak_from, in_flight_before) =
            (self.calls.find_start_of_latest(PEAK_GROUP_SIZE, Moment::MAX), sample.in_flight);
        if let BackendState::Congested(congestion) = &mut self.state {
            congestion.trial = Some(Trial {
                ratio_before,
                peak_from,
                slow_ratio,
                slowdown,
                in_flight_before,
                group_from: None,
            });
        }
    }

    pub(super) fn review_trial(
        &mut self,
        mut congestion: Congestion,
        mut trial: Trial,
        sample: LimiterSample,
    ) {
        let now = sample.arrivals.at;
        if trial.group_from.is_none() && sample.in_flight <= self.limit {
            trial.group_from = Some(now);
            if congestion.is_measuring {
                self.baselines.sample_anew(true);
            }
        }
        let median =
            |from: Option<Moment>, count| self.calls.compute_median_ratio(from?, count, &self.baselines, now);
        let group_size = self.limit.clamp(MIN_GROUP_SIZE, MAX_GROUP_SIZE) | 1;
        // The group may span the end of a slow period, so the latest calls that have ended are checked too.
        let has_recovered = |after_ratio: f64, slowdown: f64| {
            let from = self.calls.find_start_of_latest(self.limit + MIN_GROUP_SIZE, Moment::MAX);
            let latest = median(from, MIN_GROUP_SIZE).filter(|latest| latest.is_final);
            latest.map_or(after_ratio, |latest| latest.ratio.min(after_ratio)) * slowdown < RECOVERED
        };
        congestion.trial = match median(trial.group_from, group_size).filter(|after| after.is_final) {
            None => Some(trial),
            // Callers give up before their calls end, so a higher limit would serve nobody.
            Some(after) if after.ratio.is_infinite() => None,
            // The first slow calls had as few calls beside them as these, so the cut is not what has ended the slowdown.
            Some(after)
                if let Some(slowdown) = trial.slowdown
                    && has_recovered(after.ratio, slowdown) =>
            {
                self.release_queue(trial.in_flight_before, sample);
                return self.begin_probation(congestion.slow_after, now);
            }
            Some(after) => {
                let peak = median(trial.peak_from, PEAK_GROUP_SIZE).map_or(0.0, |peak| peak.ratio);
                let change = after.ratio / trial.ratio_before.max(peak);
                if (REDUCED..INCREASED).contains(&change) {
                    self.baselines.scale(after.ratio.max(1.0), now);
                    self.release_queue(trial.in_flight_before, sample);
                    return self.begin_probation(congestion.slow_after, now);
                }
                // Calls that are quicker but still slow may be so by chance, or other nodes' calls are still draining.
                let is_inconclusive = change >= CLEARLY_REDUCED && after.ratio >= trial.slow_ratio;
                is_inconclusive.then_some(Trial {
                    ratio_before: after.ratio,
                    peak_from: None,
                    group_from: Some(now),
                    ..trial
                })
            }
        };
        self.state = BackendState::Congested(congestion);
    }
}
