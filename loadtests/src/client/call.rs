//! One request, filled in, and whether an answer to it is right.

use std::borrow::Cow;
use std::fmt;

use anyhow::Result;
use http::{HeaderMap, Method, StatusCode};

use super::{Answer, Session};
use crate::replay::Entry;
use crate::request::{Escape, Kind, Template, Values, redact};
use crate::schedule::Subject;
use crate::{Outcome, Status};

/// It displays as its method and path, without the values of variables, which may be secrets.
pub(crate) struct Call<'a> {
    pub kind: &'a Kind,
    pub method: &'a Method,
    key: Cow<'a, str>,
    logged: Option<&'a Entry>,
    session: Option<&'a Session>,
}

impl<'a> Call<'a> {
    /// Without a session, variables stay as they are written.
    pub fn new(kind: &'a Kind, subject: &'a Subject, session: Option<&'a Session>) -> Self {
        let (key, logged) = match subject {
            Subject::Key(index) => (*index, None),
            Subject::Logged(entry) => (0, Some(entry)),
        };
        let method = logged.map_or(&kind.request.method, |entry| &entry.method);
        Self { kind, method, key: kind.keys.text(key), logged, session }
    }

    /// The session whose cookies go with it.
    pub fn cookie_session(&self) -> Option<&'a Session> {
        self.session.filter(|_| !self.kind.request.anonymous)
    }

    pub fn method_label(&self) -> &str {
        if self.kind.grpc.is_some() { "gRPC" } else { self.method.as_str() }
    }

    pub fn path(&self) -> Cow<'a, str> {
        self.path_with(self.values())
    }

    pub fn headers(&self) -> Result<HeaderMap> {
        let headers = self.kind.request.headers.iter();
        let fill = |value: &Template| value.fill(self.values(), Escape::None).try_into();
        headers.map(|(name, value)| Ok((name.clone(), fill(value)?))).collect()
    }

    pub fn body(&self) -> Option<String> {
        let body = self.kind.request.body.as_ref().filter(|_| self.logged.is_none())?;
        Some(body.fill(self.values(), self.kind.body_escape))
    }

    /// The status that the scenario or the log asks for.
    pub fn stated_status(&self) -> Option<Status> {
        self.kind.request.expect.status.or(self.logged.and_then(|entry| entry.status).map(Status::Http))
    }

    pub fn version(&self, answer: &Answer) -> Option<u64> {
        let found = self.kind.request.expect.version.as_ref()?.captures(&answer.body)?;
        found.get(1)?.as_str().parse().ok()
    }

    pub fn judge(&self, answer: &Answer) -> Outcome {
        let (status, stated) = (answer.status, self.kind.request.expect.status);
        let expected = match (stated, self.logged) {
            (Some(stated), _) => status == stated,
            (None, Some(entry)) => fits_the_log(status, entry.status),
            (None, None) => status.is_success(),
        };
        if expected && self.accepts_body(answer) {
            Outcome::Success
        } else if expected || (status.is_success() && stated.is_some()) {
            Outcome::Wrong
        } else if status.is_shed() {
            Outcome::Shed
        } else {
            Outcome::Error
        }
    }

    /// `text` without the values of variables.
    pub fn redact(&self, text: &str) -> String {
        self.session.map_or_else(|| text.to_owned(), |session| redact(text, &session.variables))
    }

    fn accepts_body(&self, answer: &Answer) -> bool {
        let expect = &self.kind.request.expect;
        let values = Values { path: Some(&answer.path), ..self.values() };
        let holds = |text: &Template| answer.body.contains(&text.fill(values, Escape::None));
        if self.method == Method::HEAD {
            true
        } else if self.logged.is_none() {
            let versioned = expect.version.is_none() || self.version(answer).is_some();
            versioned && expect.contains.as_ref().is_none_or(holds)
        } else {
            // Only an expectation written for any path can apply to a path from a log.
            let general = expect.contains.as_ref().filter(|text| text.uses("path") && !text.uses("key"));
            answer.status != Status::Http(StatusCode::OK) || general.is_none_or(holds)
        }
    }

    fn values(&self) -> Values<'_> {
        Values { key: &self.key, path: None, variables: self.session.map(|session| &session.variables) }
    }

    fn path_with(&self, values: Values<'_>) -> Cow<'a, str> {
        match self.logged {
            Some(entry) => entry.path.as_str().into(),
            None => self.kind.request.path.fill(values, Escape::Url).into(),
        }
    }
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method_label(), self.path_with(Values { variables: None, ..self.values() }))
    }
}

fn fits_the_log(status: Status, logged: Option<StatusCode>) -> bool {
    match logged.map(|logged| (logged, logged.as_u16())) {
        // The headers that led to a 304, a 412 or a 416 are not replayed.
        Some((_, 200..300 | 304 | 412 | 416)) => status.is_success(),
        Some((_, 300..400)) => status.is_redirection(),
        // Those three and a 5xx tell of trouble at the time, not of the request.
        Some((logged, code @ 400..500)) if ![408, 429, 499].contains(&code) => status == Status::Http(logged),
        _ => {
            let is_absent = matches!(status, Status::Http(StatusCode::NOT_FOUND | StatusCode::GONE));
            status.is_success() || status.is_redirection() || is_absent
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replayed_request_must_be_answered_as_the_log_says() {
        let code = |number| StatusCode::from_u16(number).unwrap();
        for (logged, right, wrong) in [
            (Some(200), &[200, 204][..], &[302, 401, 404][..]),
            (Some(304), &[200], &[404]),
            (Some(301), &[301, 308], &[200]),
            (Some(401), &[401], &[200, 404]),
            (Some(502), &[200, 404], &[502]),
            (None, &[200, 302, 404], &[400, 401, 403, 429, 500]),
        ] {
            let fits = |status: &u16| fits_the_log(Status::Http(code(*status)), logged.map(code));
            assert!(right.iter().all(fits) && !wrong.iter().any(fits), "{logged:?}");
        }
    }
}
