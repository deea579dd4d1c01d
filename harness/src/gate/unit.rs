//! How figures are written, in gates and in reports.

use crate::scenario::units::{duration, number, share};

/// What a figure counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Share,
    Seconds,
    Count,
    PerSecond,
}

impl Unit {
    pub fn parse(self, text: &str) -> Result<f64, String> {
        match self {
            Self::Share => share(text),
            Self::Seconds => duration(text).map(|time| time.as_secs_f64()),
            Self::Count => number(text),
            Self::PerSecond => (text.strip_suffix("/s").map(number))
                .unwrap_or_else(|| Err(format!("{text:?} is not a rate, like 50/s"))),
        }
    }

    pub fn show(self, value: f64) -> String {
        match self {
            _ if value.is_infinite() => "never".to_owned(),
            Self::Share if value == 0.0 || value == 1.0 => format!("{}%", value * 100.0),
            // Kept from rounding to all or to nothing, which it is not.
            Self::Share if value < 1.0 => format!("{:.2}%", (value * 100.0).clamp(0.01, 99.99)),
            Self::Share => format!("{:.2}%", value * 100.0),
            Self::Seconds if value >= 1.0 => format!("{value:.2} s"),
            Self::Seconds if value >= 0.01 || value == 0.0 => format!("{:.0} ms", value * 1e3),
            Self::Seconds => format!("{:.1} ms", value * 1e3),
            Self::Count => format!("{value:.0}"),
            Self::PerSecond => format!("{value:.0}/s"),
        }
    }
}
