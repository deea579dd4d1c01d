//! Finds the request in a record of named fields, whichever format it came from.

use http::StatusCode;
use itertools::Itertools;
use percent_encoding::percent_decode_str;

use super::entry::{Entry, is_method, parse_status, path_of, safe_method, split_request_line};
use super::fields::{Fields, Role, Roles, in_span};
use super::reading::{Evidence, Half, Outcome, Reading, Skip};
use super::time;

#[derive(Default)]
pub(super) struct Record(Vec<Field>);

struct Field {
    name: String,
    value: String,
    roles: Roles,
}

/// What a field with the role of a path holds.
struct Target<'a> {
    field: &'a str,
    /// Present if the field is a whole request line.
    method: Option<&'a str>,
    path: String,
}

impl Record {
    pub fn push(&mut self, name: String, value: String, fields: &mut Fields) {
        self.0.push(Field { roles: fields.see(&name), name, value });
    }

    /// Adds the text that stands outside any field.
    pub fn push_text(&mut self, value: String) {
        let roles = vec![(Role::Message, usize::MAX)];
        self.0.push(Field { name: "the text".to_owned(), value, roles });
    }

    pub fn has_path(&self) -> bool {
        self.targets().next().is_some()
    }

    pub fn has_method(&self) -> bool {
        self.methods().next().is_some()
    }

    pub fn messages(&self) -> impl Iterator<Item = &str> {
        self.values(Role::Message)
    }

    pub fn time(&self) -> Option<f64> {
        let with_date = |clock| time::parse(&format!("{} {clock}", self.values(Role::Date).next()?));
        self.values(Role::Time).find_map(|text| time::parse(text).or_else(|| with_date(text)))
    }

    pub fn read(&self, fields: &Fields) -> Reading {
        let targets = self.targets().collect_vec();
        if targets.is_empty() {
            return Skip::NoRequest.into();
        }
        let says = |words| self.messages().any(|message| message.contains(words));
        let evidence = if says("started processing request") {
            Evidence::Traced(Half::Started)
        } else if says("finished processing request") {
            Evidence::Traced(Half::Finished)
        } else if targets.iter().any(|target| in_span(target.field).is_some()) {
            if self.status().is_none() {
                return Skip::OtherEvent.into();
            }
            Evidence::StatusInSpan
        } else if self.has_method() || self.unnamed_method(fields).is_some() {
            Evidence::Request
        } else {
            Evidence::PathOnly
        };
        Reading { evidence, outcome: self.outcome(&targets, fields).unwrap_or_else(Outcome::Ambiguous) }
    }

    fn outcome(&self, targets: &[Target], fields: &Fields) -> Result<Outcome, String> {
        // One field that says POST is enough, whatever the others say.
        if self.methods().any(|method| safe_method(method).is_none()) {
            return Ok(Outcome::Skip(Skip::Method));
        }
        let method = match self.methods().next() {
            Some(method) => method,
            None => match self.unnamed_method(fields) {
                Some(Field { name, value, .. }) => {
                    return Err(format!(
                        "no known field holds the method, but `{name}` is {value:?}; name the method's \
                         field with --method-field"
                    ));
                }
                // A method that was left blank may have been anything.
                None if fields.is_named(Role::Method) || self.has_field(Role::Method) => {
                    return Ok(Outcome::Skip(Skip::NoMethod));
                }
                None => "GET",
            },
        };
        let time = self.time();
        if let (None, true, Some(text)) = (time, fields.is_named(Role::Time), self.values(Role::Time).next())
        {
            return Err(format!(
                "--time-field gives {text:?}, which is not an ISO 8601, common log or Unix time"
            ));
        }
        let entry = Entry::new(method, &self.with_query(fullest_path(targets)?, fields)?);
        Ok(entry.map_or_else(Outcome::Skip, |entry| {
            Outcome::Entry(Entry { time, status: self.status(), ..entry })
        }))
    }

    fn with_query(&self, path: &str, fields: &Fields) -> Result<String, String> {
        if path.contains('?') {
            return Ok(path.to_owned());
        }
        // `query` is also a usual name for SQL or GraphQL, which have spaces.
        let is_named = fields.is_named(Role::Query);
        let mut queries = self.values(Role::Query).map(|query| query.trim_start_matches('?'));
        if let Some(query) = queries.find(|query| is_named || !query.contains(' ')) {
            return Ok(if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") });
        }
        match self.0.iter().find(|field| !is_named && field.looks_like_query()) {
            Some(Field { name, value, .. }) => Err(format!(
                "`{name}` is {value:?}, which looks like a query; name the query's field with --query-field"
            )),
            None => Ok(path.to_owned()),
        }
    }

    fn status(&self) -> Option<StatusCode> {
        self.values(Role::Status).find_map(parse_status)
    }

    fn methods(&self) -> impl Iterator<Item = &str> {
        let in_fields = self.values(Role::Method).filter_map(|value| value.split_whitespace().next());
        in_fields.chain(self.targets().filter_map(|target| target.method))
    }

    fn unnamed_method(&self, fields: &Fields) -> Option<&Field> {
        self.0.iter().find(|field| !fields.is_named(Role::Method) && field.mentions_method())
    }

    /// Leaves out values that are not paths, such as the module in `tracing`'s `target`.
    fn targets(&self) -> impl Iterator<Item = Target<'_>> {
        self.fields(Role::Path).filter_map(|field| {
            let (method, target) = split_request_line(&field.value);
            Some(Target { field: &field.name, method, path: path_of(target)? })
        })
    }

    fn has_field(&self, role: Role) -> bool {
        self.0.iter().any(|field| field.roles.iter().any(|(other, _)| *other == role))
    }

    fn values(&self, role: Role) -> impl Iterator<Item = &str> {
        self.fields(role).map(|field| field.value.as_str())
    }

    /// The fields with this role that are not blank, the preferred one first.
    fn fields(&self, role: Role) -> impl Iterator<Item = &Field> {
        let filled = self.0.iter().filter(|field| !matches!(field.value.as_str(), "" | "-"));
        let ranked = filled.filter_map(|field| Some((field.roles.iter().find(|r| r.0 == role)?.1, field)));
        ranked.sorted_by_key(|(place, _)| *place).map(|(_, field)| field)
    }
}

impl Field {
    fn mentions_method(&self) -> bool {
        // `TRACE` is far more often a level, and `post` within a sentence is only a word.
        let counts = |word: &str| is_method(word) && !word.eq_ignore_ascii_case("trace");
        let mut words = self.value.split(|c: char| !c.is_alphanumeric());
        counts(&self.value)
            || path_of(&self.value).is_none() && words.any(|word| counts(word) && word == word.to_uppercase())
    }

    fn looks_like_query(&self) -> bool {
        if !self.value.contains('=') || self.value.contains(' ') || path_of(&self.value).is_some() {
            return false;
        }
        let name = self.name.to_lowercase();
        let name_fits = ["query", "param", "args", "search", "qs"].iter().any(|part| name.contains(part));
        (name_fits || self.value.starts_with('?')) && !name.contains("refer")
    }
}

/// The path of the one request that all the targets describe. Some may lack its query or be decoded.
fn fullest_path<'a>(targets: &'a [Target]) -> Result<&'a str, String> {
    let fullest = targets.iter().find(|target| target.path.contains('?')).unwrap_or(&targets[0]);
    let agrees = |other: &&Target| {
        let mut parts = fullest.path.splitn(2, '?').zip(other.path.splitn(2, '?'));
        parts.all(|(a, b)| percent_decode_str(a).eq(percent_decode_str(b)))
    };
    match targets.iter().find(|other| !agrees(other)) {
        Some(other) => Err(format!(
            "`{}` gives {:?} but `{}` gives {:?}; name the one to send with --path-field",
            fullest.field, fullest.path, other.field, other.path
        )),
        None => Ok(&fullest.path),
    }
}
