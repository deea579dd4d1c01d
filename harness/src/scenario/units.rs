//! Numbers that are checked as they are read, from a file or from a flag.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// A duration with its unit, such as `250ms`. Zero is allowed.
pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| format!("{text:?} is not a duration; write it like 250ms, 10s or 2m"))
}

/// A percentage such as `99.9%`, as a fraction.
pub fn share(text: &str) -> Result<f64, String> {
    let percent = text.strip_suffix('%').and_then(|text| number(text).ok());
    let percent = percent.ok_or_else(|| format!("{text:?} is not a percentage, like 99.9%"))?;
    Ok(percent / 100.0)
}

/// A finite number that is not negative.
pub fn number(text: &str) -> Result<f64, String> {
    (text.trim().parse::<f64>().ok())
        .filter(|number| number.is_finite() && *number >= 0.0)
        .ok_or_else(|| format!("{text:?} is not a plain number of 0 or more"))
}

/// A finite number above zero.
pub fn positive(text: &str) -> Result<f64, String> {
    (number(text).ok().filter(|number| *number > 0.0))
        .ok_or_else(|| format!("{text:?} is not a number above 0"))
}

/// A duration between a millisecond and a day.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq)]
#[serde(try_from = "toml::Value", into = "String")]
pub struct Period(pub Duration);

impl Period {
    pub const fn millis(millis: u64) -> Self {
        Self(Duration::from_millis(millis))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Some(Self(duration(text)?))
            .filter(|period| (Duration::from_millis(1)..=LONGEST).contains(&period.0))
            .ok_or_else(|| format!("{text:?} is not between 1ms and 24h"))
    }
}

impl TryFrom<toml::Value> for Period {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = value.as_str();
        text.ok_or(r#"a duration needs a unit and quotes, like "10s""#)?.parse()
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.to_string()
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A percentage, as a fraction.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Share(pub f64);

impl TryFrom<String> for Share {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        share(&text).map(Self)
    }
}

pub const MAX_RATE: usize = 1_000_000;

/// Requests per second.
pub type Rate = Count<MAX_RATE>;
/// A number of nodes.
pub type Nodes = Count<64>;

/// A whole number from 1 to `MAX`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "i64")]
pub struct Count<const MAX: usize>(pub usize);

impl<const MAX: usize> TryFrom<i64> for Count<MAX> {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        number.to_string().parse()
    }
}

impl<const MAX: usize> FromStr for Count<MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (text.parse().ok().filter(|count| (1..=MAX).contains(count)))
            .map(Self)
            .ok_or_else(|| format!("{text} is not a whole number from 1 to {MAX}"))
    }
}
