//! The table of field names, and the flags that override it.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use anyhow::{Result, bail};
use itertools::Itertools;

/// The fields to read, where the known names are wrong or not enough. Dots reach into nested JSON.
#[derive(Clone, Debug, Default)]
pub struct FieldNames {
    /// `--path-field`: a path, a URL or a request line.
    pub path: Option<String>,
    /// `--query-field`: a query that is logged apart from the path.
    pub query: Option<String>,
    /// `--method-field`.
    pub method: Option<String>,
    /// `--time-field`.
    pub time: Option<String>,
    /// `--status-field`.
    pub status: Option<String>,
}

/// What a field holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Path,
    Query,
    Method,
    Time,
    /// The day, where the time has only the clock.
    Date,
    Status,
    /// Free text, which may be a whole line of another log.
    Message,
}

/// The names in lower case without punctuation, the preferred one first.
const KNOWN: [(Role, &str); 7] = [
    (
        Role::Path,
        "request requestline requesturi requesturl originalurl urloriginal urlfull fullurl fullpath \
         clientrequesturi csuri uri url httpurl httpuri httptarget target path requestpath urlpath uripath \
         httppath rawpath pathname clientrequestpath csuristem",
    ),
    (
        Role::Query,
        "query querystring args csuriquery urlquery uriquery httpquery requestquery rawquery rawquerystring qs",
    ),
    (Role::Method, "method requestmethod httpmethod reqmethod clientrequestmethod csmethod verb httpverb"),
    (
        Role::Time,
        "starteddatetime starttime startutc edgestarttimestamp timeiso8601 timelocal timestamp datetime \
         time ts requesttime requesttimeepoch msec date t",
    ),
    (Role::Date, "date"),
    (
        Role::Status,
        "status statuscode httpstatus httpstatuscode responsestatus responsecode edgeresponsestatus \
         downstreamstatus scstatus elbstatuscode",
    ),
    (Role::Message, "log message msg textpayload line"),
];

static ROLES: LazyLock<HashMap<&str, Roles>> = LazyLock::new(|| {
    let ranked =
        KNOWN.iter().flat_map(|(role, names)| names.split(' ').zip((0..).map(|place| (*role, place))));
    ranked.into_group_map()
});

/// The objects in which known names count. In others, such as `upstream` or `headers`, they
/// describe something else.
const CONTAINERS: &str = "request req response res http httprequest fields span spans attributes properties jsonpayload source \
     message log data context extra meta";

/// A log can use ids as names, so not all of them can be remembered.
const MAX_REMEMBERED: usize = 10_000;
const MAX_LISTED: usize = 60;

/// A field's roles, each with its place in the order of preference.
pub(super) type Roles = Vec<(Role, usize)>;

/// Gives the fields of one log their roles, and remembers which it has seen.
pub(super) struct Fields {
    flags: Vec<Flag>,
    seen: BTreeMap<String, Roles>,
}

struct Flag {
    role: Role,
    spelling: &'static str,
    name: String,
    found: bool,
}

impl Flag {
    fn matches(&self, name: &str) -> bool {
        [name, in_span(name).unwrap_or(name)].iter().any(|name| name.eq_ignore_ascii_case(&self.name))
    }
}

impl Fields {
    pub fn new(FieldNames { path, query, method, time, status }: &FieldNames) -> Self {
        let flags = [
            (Role::Path, "--path-field", path),
            (Role::Query, "--query-field", query),
            (Role::Method, "--method-field", method),
            (Role::Time, "--time-field", time),
            (Role::Status, "--status-field", status),
        ];
        let given = flags.into_iter().filter_map(|(role, spelling, name)| {
            Some(Flag { role, spelling, name: name.clone()?, found: false })
        });
        Self { flags: given.collect(), seen: BTreeMap::new() }
    }

    pub fn is_named(&self, role: Role) -> bool {
        self.flags.iter().any(|flag| flag.role == role)
    }

    pub fn has_role(&self, name: &str, role: Role) -> bool {
        self.roles(name).iter().any(|(other, _)| *other == role)
    }

    fn roles(&self, name: &str) -> Roles {
        let named = self.flags.iter().filter(|flag| flag.matches(name)).map(|flag| (flag.role, 0));
        let is_container = |part: &&str| CONTAINERS.split(' ').contains(&simplify(part).as_str());
        let (parents, leaf) = name.rsplit_once('.').unwrap_or(("", name));
        let name = simplify(&parents.split('.').skip_while(is_container).chain([leaf]).join(""));
        let known = ROLES.get(name.as_str()).into_iter().flatten().copied();
        let known = known.filter(|(role, _)| !self.is_named(*role));
        named.chain(known).collect()
    }

    /// The roles of a field that a record has.
    pub fn see(&mut self, name: &str) -> Roles {
        if let Some(roles) = self.seen.get(name) {
            return roles.clone();
        }
        for flag in &mut self.flags {
            flag.found |= flag.matches(name);
        }
        let roles = self.roles(name);
        if self.seen.len() < MAX_REMEMBERED {
            self.seen.insert(name.to_owned(), roles.clone());
        }
        roles
    }

    /// The names that were seen, for a message.
    pub fn seen(&self) -> Option<String> {
        let names = self.seen.keys().take(MAX_LISTED).map(|name| name.escape_debug()).join(", ");
        let more = if self.seen.len() > MAX_LISTED { ", ..." } else { "" };
        (!names.is_empty()).then(|| names + more)
    }

    /// Fails if a flag names a field that no record has.
    pub fn check_names(&self) -> Result<()> {
        let Some(Flag { spelling, name, .. }) = self.flags.iter().find(|flag| !flag.found) else {
            return Ok(());
        };
        match self.seen() {
            Some(seen) => bail!("{spelling} names `{name}`, but no record has it. The fields are: {seen}"),
            None => bail!("{spelling} names `{name}`, but this log has no named fields"),
        }
    }
}

/// The rest of the name, if the field belongs to a `tracing` span.
pub(super) fn in_span(name: &str) -> Option<&str> {
    name.strip_prefix("span.").or_else(|| name.strip_prefix("spans."))
}

fn simplify(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}
