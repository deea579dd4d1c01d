//! Text with placeholders, and how a value is escaped for the place that it goes to.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::LazyLock;

use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use regex::Regex;
use serde::Deserialize;

/// Any other braces are text, as in a JSON body.
static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{(key|path|(?:env|login)\.[\w-]+)\}").expect("the pattern is valid"));

/// A slash stays, so that a key can be a slug of several segments.
const ESCAPED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

/// A shorter value would be found in any text.
const SHORTEST_SECRET: usize = 4;

/// Values by their placeholder's name, such as `env.API_KEY` or `login.token`.
pub(crate) type Variables = HashMap<String, String>;

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub(crate) struct Template(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Placeholder(String),
}

/// What the placeholders stand for. One that has no value stays as it is written.
#[derive(Clone, Copy, Default)]
pub(crate) struct Values<'a> {
    pub key: &'a str,
    pub path: Option<&'a str>,
    pub variables: Option<&'a Variables>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Escape {
    None,
    Url,
    /// For the inside of a JSON string.
    Json,
}

impl From<String> for Template {
    fn from(text: String) -> Self {
        let mut parts = Vec::new();
        let mut done = 0;
        for found in PLACEHOLDER.find_iter(&text) {
            parts.push(Part::Text(text[done..found.start()].to_owned()));
            parts.push(Part::Placeholder(found.as_str().trim_matches(['{', '}']).to_owned()));
            done = found.end();
        }
        parts.push(Part::Text(text[done..].to_owned()));
        Self(parts)
    }
}

impl Template {
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            Part::Placeholder(name) => Some(&**name),
            Part::Text(_) => None,
        })
    }

    pub fn uses(&self, name: &str) -> bool {
        self.placeholders().any(|used| used == name)
    }

    /// What stands between the placeholders.
    pub fn plain_text(&self) -> String {
        let texts = self.0.iter().map(|part| match part {
            Part::Text(text) => &**text,
            Part::Placeholder(_) => "",
        });
        texts.collect()
    }

    pub fn fill(&self, values: Values<'_>, escape: Escape) -> String {
        let mut filled = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => filled.push_str(text),
                Part::Placeholder(name) => match values.get(name) {
                    Some(value) => filled.push_str(&escape.apply(value)),
                    None => filled.extend(["{", name, "}"]),
                },
            }
        }
        filled
    }
}

/// Puts each variable's name in the place of its value, which may be a secret that a service has echoed.
pub(crate) fn redact(text: &str, variables: &Variables) -> String {
    let secrets = variables.iter().filter(|(_, value)| value.len() >= SHORTEST_SECRET);
    let forms = secrets.flat_map(|(name, value)| {
        [Escape::None, Escape::Url, Escape::Json].map(|escape| (name, escape.apply(value)))
    });
    // The longest first, as one value may be a part of another.
    let forms = forms.sorted_by_key(|(_, form)| Reverse(form.len()));
    forms.fold(text.to_owned(), |text, (name, form)| text.replace(&*form, &format!("{{{name}}}")))
}

impl<'a> Values<'a> {
    fn get(self, name: &str) -> Option<&'a str> {
        match name {
            "key" => Some(self.key),
            "path" => self.path,
            _ => self.variables?.get(name).map(String::as_str),
        }
    }
}

impl Escape {
    fn apply(self, value: &str) -> Cow<'_, str> {
        match self {
            Self::None => value.into(),
            Self::Url => utf8_percent_encode(value, ESCAPED_IN_URLS).into(),
            Self::Json => {
                let quoted = serde_json::Value::from(value).to_string();
                quoted[1..quoted.len() - 1].to_owned().into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_text_wherever_it_goes() {
        let variables = [("env.NAME".to_owned(), "{key}".to_owned())].into();
        let values = Values { key: r#"a/b "c"&d"#, path: None, variables: Some(&variables) };
        let fill = |text: &str, escape| Template::from(text.to_owned()).fill(values, escape);

        assert_eq!(fill("/{key}?x=1", Escape::Url), "/a/b%20%22c%22%26d?x=1");
        assert_eq!(fill(r#"{"k":"{key}"}"#, Escape::Json), r#"{"k":"a/b \"c\"&d"}"#);
        assert_eq!(fill("{env.NAME} {id} {path}", Escape::None), "{key} {id} {path}");
    }
}
