//! What a response's status and headers say about storing it (RFC 9111, sections 3 and 4.2).

use super::{conditions::date, revalidation::has_validators};
use crate::{
    policy::CacheDirectives,
    protocol::message::{cache_control::CacheControl, fields},
};
use http::{HeaderMap, StatusCode, header};
use std::time::{Duration, SystemTime};

/// Some statuses take the layer's lifetime; the others are stored only if they state their own.
pub fn is_storable(status: StatusCode, headers: &HeaderMap, control: &CacheControl) -> bool {
    let by_default = matches!(status.as_u16(), 200 | 203 | 204 | 300 | 301 | 308 | 404 | 405 | 410 | 414);
    let explicit = control.lifetime().is_some() || has_expires(headers, control);
    let understood = !control.must_understand || status.canonical_reason().is_some();
    (by_default || explicit) && understood && !status.is_informational()
}

/// Whether it states a lifetime that has not ended yet.
pub fn has_own_lifetime(headers: &HeaderMap, control: &CacheControl) -> bool {
    let own = with_windows(CacheDirectives::default(), headers, control, SystemTime::now(), Duration::ZERO);
    own.ttl.is_some_and(|ttl| ttl > own.age)
}

fn has_expires(headers: &HeaderMap, control: &CacheControl) -> bool {
    !control.targeted && headers.contains_key(header::EXPIRES)
}

/// Without a `Date` of its own, each hit would get the time of that hit from the server (RFC 9110, section 6.6.1).
pub fn add_date(headers: &mut HeaderMap, now: SystemTime) {
    headers
        .entry(header::DATE)
        .or_insert_with(|| httpdate::fmt_http_date(now).try_into().expect("a date is text"));
}

/// A tenth of the time for which the response had gone unmodified when it was sent.
pub fn estimate(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let sent = date(headers, header::DATE).unwrap_or(now);
    Some(sent.duration_since(date(headers, header::LAST_MODIFIED)?).ok()? / 10)
}

/// Adds the response's own windows and age to `directives`. It arrived `now`, `took` after it was asked for.
pub fn with_windows(
    directives: CacheDirectives,
    headers: &HeaderMap,
    control: &CacheControl,
    now: SystemTime,
    took: Duration,
) -> CacheDirectives {
    let sent = date(headers, header::DATE).unwrap_or(now);
    let expires = has_expires(headers, control).then(|| {
        date(headers, header::EXPIRES)
            .and_then(|expires| expires.duration_since(sent).ok())
            .unwrap_or_default()
    });
    let ttl = control.lifetime().or(expires);

    // `Date` is in whole seconds, so a part of one is no evidence of age.
    let mut age = Duration::from_secs(now.duration_since(sent).unwrap_or_default().as_secs());
    if let Some(stated) = fields::age(headers) {
        age = age.max(stated.saturating_add(took));
    }

    // `s-maxage` forbids a cache's own stale windows, but not those that the same response grants.
    let stale = |granted: Option<Duration>| match control {
        CacheControl { must_revalidate: true, .. } => Some(Duration::ZERO),
        CacheControl { s_maxage: Some(_), .. } => granted.or(Some(Duration::ZERO)),
        _ => granted,
    };
    CacheDirectives {
        ttl,
        age,
        stale_while_revalidate: stale(control.stale_while_revalidate),
        stale_if_error: stale(control.stale_if_error),
        revalidates: has_validators(headers),
        ..directives
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Expiry;
    use crate::{clock::Moment, policy::Lifetime, seeded};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_headers_give_more_than_a_year(
            control in "(s-maxage|max-age|stale-if-error|x)[=:]?[-\"]?[0-9]{0,25},? ?(max-age=[0-9]{0,25})?",
            age in "-?[0-9]{0,25}[.,x]?",
            expires in "0|-1|(Thu|Fri), [0-3][0-9] Jan [0-9]{4} 00:00:00 GMT|[ -~]{0,30}",
        ) {
            let lines = [(header::CACHE_CONTROL, control), (header::AGE, age), (header::EXPIRES, expires)];
            let headers: HeaderMap = lines.into_iter().map(|(name, line)| (name, line.parse().unwrap())).collect();
            let directives = with_windows(CacheDirectives::default(), &headers, &CacheControl::of(&headers), SystemTime::now(), Duration::ZERO);
            let now = Moment::now();
            let expiry = Expiry::new(now, Duration::ZERO, &Lifetime::new(Duration::MAX), &directives, 0.5);
            prop_assert!(directives.ttl.is_some());
            prop_assert!(expiry.fresh_until.since(now) <= Duration::from_secs(365 * 86_400));
        }
    }
}
