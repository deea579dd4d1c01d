//! Gates: one-line conditions on a phase, such as `report.success >= 99%`.

mod baseline;
mod judge;
mod metric;
mod unit;

use std::fmt;

use loadtests::Name;
use serde::Deserialize;

pub use self::baseline::Baseline;
pub use self::judge::{Judgement, Ruling};
pub use self::metric::Metric;
pub use self::unit::Unit;

/// `[REQUEST.]METRIC (<= | >=) (VALUE [per node] | PERCENT of (PHASE | baseline))`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Gate {
    /// Narrows the gate to one kind of request.
    pub request: Option<Name>,
    pub metric: Metric,
    direction: Direction,
    bound: Bound,
    /// What stands on the left.
    subject: String,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    AtMost,
    AtLeast,
}

#[derive(Clone, Debug)]
enum Bound {
    Absolute(f64),
    PerNode(f64),
    /// A share of the same metric in another phase, or in an earlier run.
    Relative(f64, Name),
}

impl Gate {
    /// The phase, or the baseline, that the bound is relative to.
    pub fn relative_to(&self) -> Option<&Name> {
        match &self.bound {
            Bound::Relative(_, phase) => Some(phase),
            _ => None,
        }
    }
}

impl TryFrom<String> for Gate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let (direction, (subject, bound)) = match (text.split_once("<="), text.split_once(">=")) {
            (Some(sides), None) => (Direction::AtMost, sides),
            (None, Some(sides)) => (Direction::AtLeast, sides),
            _ => return Err("a gate compares with <= or >=, like `p99 <= 250ms`".to_owned()),
        };
        // The dot in `p99.9` or `answered(0.5s)` is followed by a digit; a request's is not.
        let (request, metric) = match subject.trim().split_once('.') {
            Some((request, metric)) if metric.starts_with(char::is_alphabetic) => {
                (Some(request.to_owned().try_into()?), metric.parse::<Metric>()?)
            }
            _ => (None, subject.trim().parse()?),
        };
        if request.is_some() && metric.is_of_backend() {
            return Err("the backend's figures are not kept per request".to_owned());
        }
        let bound = Bound::parse(bound.trim(), metric.unit())?;
        Ok(Self { request, metric, direction, bound, subject: subject.trim().to_owned(), text })
    }
}

impl Bound {
    fn parse(text: &str, unit: Unit) -> Result<Self, String> {
        if let Some((share, phase)) = text.split_once(" of ") {
            let share = Unit::Share.parse(share)?;
            return Ok(Self::Relative(share, phase.to_owned().try_into()?));
        }
        match (text.strip_suffix(" per node"), unit) {
            (None, _) => unit.parse(text).map(Self::Absolute),
            (Some(each), Unit::Count | Unit::PerSecond) => unit.parse(each).map(Self::PerNode),
            (Some(_), _) => Err("only counts and rates can be per node".to_owned()),
        }
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[cfg(test)]
pub mod tests;
