//! `HOST - USER [TIME] "GET /path HTTP/1.1" STATUS ...`, with any fields before, between and after.

use super::pattern;
use crate::replay::entry::{Entry, parse_status, split_request_line};
use crate::replay::reading::Skip;
use crate::replay::time;

pattern! {
    /// AWS load balancers write their status, the backend's and two sizes before the request.
    STATUS_BEFORE = r#" (\d{3}) (?:\d{3}|-) \d+ \d+ "$"#
}

pub(super) fn read(line: &str) -> Result<Entry, Skip> {
    let mut rest = line;
    while let Some((_, opened)) = rest.split_once('"') {
        let (field, after) = opened.split_at(closing_quote(opened).ok_or(Skip::CutOff)?);
        rest = &after[1..];
        let field = field.replace("\\\"", "\"").replace("\\x", "%");
        // A request has a method and a target. A lone URL is a referrer.
        let (Some(method), target) = split_request_line(&field) else { continue };
        let entry = match Entry::new(method, target) {
            Err(Skip::NoRequest) => continue,
            result => result?,
        };
        let before = &line[..line.len() - opened.len()];
        let mut in_brackets = line.split('[').skip(1).filter_map(|rest| rest.split_once(']'));
        let time = in_brackets.find_map(|(text, _)| time::parse(text)).or_else(|| time::find(before));
        let status = parse_status(rest).or_else(|| parse_status(&STATUS_BEFORE.captures(before)?[1]));
        return Ok(Entry { time, status, ..entry });
    }
    Err(Skip::NoRequest)
}

fn closing_quote(text: &str) -> Option<usize> {
    let mut escaped = false;
    text.bytes().position(|byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    })
}
