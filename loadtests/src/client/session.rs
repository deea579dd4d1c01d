//! What one visitor keeps between requests: cookies, and the values of variables.

use anyhow::{Context, Result};
use http::HeaderMap;
use http::header::{COOKIE, HOST, SET_COOKIE};
use itertools::Itertools;
use reqwest::Url;
use reqwest::cookie::{CookieStore, Jar};

use super::Answer;
use crate::Login;
use crate::request::Variables;

pub(crate) struct Session {
    pub variables: Variables,
    /// `None` without a login, as all users then share this session.
    jar: Option<Jar>,
}

/// A session's cookies for one URL.
pub(super) struct Cookies<'a> {
    jar: &'a Jar,
    url: Url,
}

impl Session {
    pub fn new(variables: Variables, keeps_cookies: bool) -> Self {
        Self { variables, jar: keeps_cookies.then(Jar::default) }
    }

    pub(super) fn cookies(&self, path: &str, headers: &HeaderMap, origin: &str) -> Option<Cookies<'_>> {
        let jar = self.jar.as_ref()?;
        let host = headers.get(HOST).and_then(|host| host.to_str().ok());
        let host = host.unwrap_or(origin.trim_start_matches("http://"));
        // As seen from outside a load balancer that ends TLS, so that `Secure` cookies are sent.
        Some(Cookies { jar, url: format!("https://{host}{path}").parse().ok()? })
    }

    /// Searches the body, and then the headers as lines of `name: value`.
    pub(super) fn capture(&mut self, login: &Login, answer: &Answer) -> Result<()> {
        let line = |(name, value): (_, &http::HeaderValue)| {
            format!("{name}: {}", String::from_utf8_lossy(value.as_bytes()))
        };
        let headers = answer.headers.iter().map(line).join("\n");
        for (name, pattern) in &login.capture {
            let found = [&answer.body, &headers].into_iter().find_map(|text| pattern.captures(text)?.get(1));
            // The answer is not quoted, as the token is somewhere in it.
            let found = found.with_context(|| format!("the pattern for `{name}` is not in its answer"))?;
            self.variables.insert(format!("login.{name}"), found.as_str().to_owned());
        }
        Ok(())
    }
}

impl Cookies<'_> {
    pub fn add_to(&self, headers: &mut HeaderMap) -> Result<()> {
        if let Some(kept) = self.jar.cookies(&self.url) {
            let all = headers.get(COOKIE).into_iter().chain([&kept]).map(|value| value.as_bytes());
            headers.insert(COOKIE, all.collect_vec().join(&b"; "[..]).try_into()?);
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.jar.cookies(&self.url).is_none()
    }

    pub fn keep(&self, headers: &HeaderMap) {
        if headers.contains_key(SET_COOKIE) {
            self.jar.set_cookies(&mut headers.get_all(SET_COOKIE).iter(), &self.url);
        }
    }
}
