//! The W3C extended format of IIS and CloudFront: a `#Fields:` line names the columns after it.

use super::pattern;
use crate::replay::fields::Fields;
use crate::replay::reading::Reading;

pattern!(CELL = r#""(?:[^"]|"")*"|\S+"#);

pub(super) struct Columns(Vec<String>);

impl Columns {
    pub fn declared_by(line: &str) -> Option<Self> {
        Some(Self(line.strip_prefix("#Fields:")?.split_whitespace().map(str::to_owned).collect()))
    }

    pub fn read(&self, line: &str, fields: &mut Fields) -> Reading {
        let cells: Vec<_> = match line.contains('\t') {
            true => line.split('\t').collect(),
            false => CELL.find_iter(line).map(|cell| cell.as_str()).collect(),
        };
        let cells = cells.into_iter().map(|cell| cell.trim_matches('"').to_owned());
        super::table::read_row(&self.0, cells.collect(), fields)
    }
}
