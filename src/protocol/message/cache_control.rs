//! What a response says to a shared cache, in `Cache-Control` or `CDN-Cache-Control` (RFC 9213).

use super::fields::{list, members, number, parameter, unquote};
use http::{HeaderMap, HeaderValue, header};
use std::time::Duration;

/// A malformed directive reads as "not fresh".
#[derive(Debug, Default, PartialEq)]
pub struct CacheControl {
    /// They come from `CDN-Cache-Control`, so `Expires` does not count.
    pub targeted: bool,
    pub private: bool,
    pub no_store: bool,
    pub no_cache: bool,
    pub must_revalidate: bool,
    pub must_understand: bool,
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

impl CacheControl {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut general = Self::default();
        for line in headers.get_all(header::CACHE_CONTROL) {
            let line = line.as_bytes().to_ascii_lowercase();
            members(&line, b',').for_each(|member| general.read(member));
            general.read_prohibitions(&line);
        }
        if !headers.contains_key(header::CACHE_CONTROL) {
            general.no_cache =
                list(headers, header::PRAGMA).any(|word| word.eq_ignore_ascii_case(b"no-cache"));
        }

        if !headers.contains_key(header::CDN_CACHE_CONTROL) {
            return general;
        }
        let lines: Vec<_> =
            headers.get_all(header::CDN_CACHE_CONTROL).iter().map(HeaderValue::as_bytes).collect();
        let field = lines.join(&b',');
        #[cfg(feature = "cdn-cache-control")]
        let general = Self::targeted(&field, &general).unwrap_or(general);
        let mut control = general;
        control.read_prohibitions(&field.to_ascii_lowercase());
        control
    }

    /// `None` if the field is empty or malformed, and so is ignored.
    #[cfg(feature = "cdn-cache-control")]
    fn targeted(field: &[u8], general: &Self) -> Option<Self> {
        members(field, b',').next()?;
        sfv::Parser::new(field).parse_dictionary_with_visitor(sfv::visitor::Ignored).ok()?;
        let mut control = Self { targeted: true, ..Self::default() };
        for member in members(field, b',').filter_map(|member| members(member, b';').next()) {
            control.read(member);
        }
        // Only a lifetime shows that the handler wants us to store what it forbids other caches to store.
        if control.lifetime().is_none() {
            control.private = general.private;
            control.no_store = general.no_store;
            control.no_cache = general.no_cache;
        }
        Some(control)
    }

    /// A stray quote or semicolon must not hide these directives, so they count wherever they stand.
    fn read_prohibitions(&mut self, line: &[u8]) {
        for word in line.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'-') {
            self.private |= word == b"private";
            self.no_store |= word == b"no-store";
            self.no_cache |= word == b"no-cache";
        }
    }

    pub fn lifetime(&self) -> Option<Duration> {
        self.s_maxage.or(self.max_age)
    }

    fn read(&mut self, member: &[u8]) {
        let (name, value) = parameter(member);
        let window = match name {
            b"max-age" => &mut self.max_age,
            b"s-maxage" => &mut self.s_maxage,
            b"stale-while-revalidate" => &mut self.stale_while_revalidate,
            b"stale-if-error" => &mut self.stale_if_error,
            b"must-revalidate" | b"proxy-revalidate" => return self.must_revalidate = true,
            b"must-understand" => return self.must_understand = true,
            // Such as `max-age:60`: whatever it meant, it did not mean the layer's lifetime.
            _ if name.windows(7).any(|word| word == b"max-age" || word == b"-maxage") => {
                return self.max_age = Some(Duration::ZERO);
            }
            _ => return,
        };
        let seconds = Duration::from_secs(number(unquote(value)).unwrap_or(0));
        *window = Some(window.map_or(seconds, |earlier| earlier.min(seconds)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;

    fn control(line: &str) -> CacheControl {
        CacheControl::of(&HeaderMap::from_iter([(
            header::CACHE_CONTROL,
            HeaderValue::try_from(line).unwrap(),
        )]))
    }

    #[test]
    fn a_malformed_lifetime_is_zero() {
        for line in [
            "max-age=-1",
            "max-age='60'",
            "max-age",
            "max-age=6O",
            "max-age:60",
            "public; max-age=60",
            "public; s-maxage=0",
            "s-maxage:60",
            "max-age=60, max-age=0",
        ] {
            assert_eq!(control(line).max_age, Some(Duration::ZERO), "{line}");
        }
    }

    #[test]
    fn a_directive_in_quotes_is_not_one() {
        let line = r#"note="a, \"max-age=9\", b", MAX-AGE="003""#;
        assert_eq!(control(line).max_age, Some(Duration::from_secs(3)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn nothing_around_it_hides_private(before in "[ -~]{0,30}", after in "[ -~]{0,30}", word in "Private|no-store") {
            let line = format!("{before},{word},{after}");
            prop_assert!(word != "Private" || control(&line).private);
            prop_assert!(word != "no-store" || control(&line).no_store);
        }

        #[test]
        fn a_lifetime_survives_other_directives(seconds: u64, other in r#"[a-l]{1,9}(="[ -!#-\[a-l]{0,9}")?"#) {
            let line = format!("{other} , max-age={seconds},{other}");
            prop_assert_eq!(control(&line).max_age, Some(Duration::from_secs(seconds)));
        }
    }
}
