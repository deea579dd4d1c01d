//! Results as Markdown, a row at a time.

use std::fmt::Display;

/// A table whose last column is each row's target.
pub struct Table {
    all_met: bool,
}

/// What a row must show, and whether it does. A row without one only informs.
pub type Target = Option<(String, bool)>;

pub fn target(what: impl Display, is_met: bool) -> Target {
    Some((what.to_string(), is_met))
}

impl Table {
    pub fn new(columns: &[&str]) -> Self {
        println!("| {} | Target |\n{}|", columns.join(" | "), "|---".repeat(columns.len() + 1));
        Self { all_met: true }
    }

    pub fn row(&mut self, cells: &[String], target: Target) {
        let verdict = target.map_or_else(String::new, |(what, is_met)| {
            self.all_met &= is_met;
            format!("{what}: {}", if is_met { "met" } else { "**missed**" })
        });
        println!("| {} | {verdict} |", cells.join(" | "));
    }

    /// Ends the table, and says whether every target was met.
    pub fn finish(self) -> bool {
        println!();
        self.all_met
    }
}

/// The cells of a row, each written as for `format!`.
#[macro_export]
macro_rules! cells {
    ($($cell:literal),* $(,)?) => { &[$(format!($cell)),*] };
}
