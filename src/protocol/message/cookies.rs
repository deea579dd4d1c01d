//! What the cache does with each cookie of a request.

use super::{MessageSettings, Pattern, fields, known, rules::Dialect};
use http::HeaderValue;
use std::{borrow::Cow, collections::HashSet, sync::LazyLock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CookieTreatment {
    Keyed,
    /// A shared load goes without it.
    Removed,
    /// The user says that it changes no answer.
    Ignored,
    /// It is in the key only if `Vary` names `Cookie`.
    Passed,
    Bypass,
}

impl CookieTreatment {
    pub fn may_matter(self) -> bool {
        !matches!(self, Self::Removed | Self::Ignored)
    }
}

/// Cookies that scripts in the browser, load balancers and bot filters keep for themselves.
#[rustfmt::skip]
const TRACKING: &[&str] = &[
    // Google.
    "_ga", "_gid", "_gat", "_gcl_au", "_gcl_aw", "_gcl_dc", "_gcl_gb", "_gcl_gs", "__utma", "__utmb", "__utmc",
    "__utmt", "__utmv", "__utmz", "__gads", "__gpi", "__eoi",
    // Other analytics and advertising.
    "_fbp", "_fbc", "_uetsid", "_uetvid", "_clck", "_clsk", "_hjid", "__hstc", "__hssc", "__hssrc",
    "hubspotutk", "ajs_anonymous_id", "ajs_user_id", "s_cc", "s_sq", "s_fid", "s_vi", "_ttp",
    "_tt_enable_cookie", "_pin_unauth", "_rdt_uuid", "_ym_uid", "_ym_d", "_ym_isad", "__stripe_mid", "__stripe_sid",
    // Hotjar.
    "_hjFirstSeen", "_hjAbsoluteSessionInProgress", "_hjIncludedInSessionSample", "_hjIncludedInPageviewSample",
    "_hjTLDTest", "_hjCookieTest", "_hjHasCachedUserAttributes", "_hjUserAttributesHash",
    // Chat widgets.
    "__zlcmid", "messagesUtk", "drift_aid", "driftt_aid", "drift_campaign_refresh", "TawkConnectionTime",
    // Monitoring.
    "_dd_s", "dtCookie", "dtPC", "dtSa", "dtLatC", "rxVisitor", "rxvt", "ai_user", "ai_session",
    // Load balancers.
    "AWSALB", "AWSALBCORS", "AWSALBTG", "AWSALBTGCORS", "AWSELB", "AWSELBCORS", "GCLB", "GCILB", "ARRAffinity",
    "ARRAffinitySameSite", "ApplicationGatewayAffinity", "ApplicationGatewayAffinityCORS", "ASLBSA",
    "ASLBSACORS", "INGRESSCOOKIE", "heroku-session-affinity", "__cflb",
    // Bot filters.
    "__cf_bm", "_cfuvid", "__cfruid", "cf_clearance", "ak_bmsc", "bm_sv", "bm_sz", "_abck",
];

/// Names that hold the id of a site or a pool, as the text before it and after it.
#[rustfmt::skip]
const TRACKING_WITH_AN_ID: &[(&str, &str)] = &[
    ("_ga_", ""), ("_gat_", ""), ("_gac_", ""), ("_dc_gtm_", ""), ("_hjSession_", ""), ("_hjSessionUser_", ""),
    ("_pk_id.", ""), ("_pk_ses.", ""), ("_pk_ref.", ""), ("mp_", "_mixpanel"), ("ph_", "_posthog"),
    ("AMCV_", "%40AdobeOrg"), ("AMCVS_", "%40AdobeOrg"), ("AWSALBAPP-", ""), ("BIGipServer", ""),
    ("AMP_", ""), ("incap_ses_", ""), ("visid_incap_", ""), ("_hjIncludedInSessionSample_", ""),
    ("intercom-id-", ""), ("intercom-session-", ""), ("intercom-device-id-", ""), ("twk_uuid_", ""),
];

static TRACKING_NAMES: LazyLock<HashSet<&[u8], foldhash::fast::FixedState>> =
    LazyLock::new(|| TRACKING.iter().map(|name| name.as_bytes()).collect());

fn is_tracking(name: &[u8]) -> bool {
    let has_an_id = |(before, after): &(&str, &str)| {
        let id = name.strip_prefix(before.as_bytes()).and_then(|rest| rest.strip_suffix(after.as_bytes()));
        id.is_some_and(|id| !known::looks_like_a_credential(id))
    };
    TRACKING_NAMES.contains(name) || TRACKING_WITH_AN_ID.iter().any(has_an_id)
}

/// The `name=value` pairs of one `Cookie` line. Quotes do not hide a semicolon here.
pub fn pairs(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    line.as_bytes().split(|&byte| byte == b';').map(<[u8]>::trim_ascii).filter(|pair| !pair.is_empty())
}

/// Without one, what looks like its name may be a bare token.
pub fn has_a_value(pair: &[u8]) -> bool {
    fields::parameter(pair).1.iter().any(|&byte| byte != b'=')
}

pub fn name(pair: &[u8]) -> &[u8] {
    fields::parameter(pair).0
}

impl MessageSettings {
    pub(super) fn cookie_treatment(&self, dialect: Dialect, pair: &[u8]) -> CookieTreatment {
        // Cookie jars decode names, so another spelling of a keyed cookie must be keyed too.
        let decoded = || Cow::from(percent_encoding::percent_decode(name(pair)));
        let is_in = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(&decoded()));
        if is_in(&self.key_cookies) {
            CookieTreatment::Keyed
        } else if is_tracking(name(pair)) {
            CookieTreatment::Removed
        } else if is_in(&self.ignored_cookies) {
            CookieTreatment::Ignored
        } else if self.public {
            CookieTreatment::Passed
        } else if dialect == Dialect::GrpcClient {
            CookieTreatment::Keyed
        } else {
            CookieTreatment::Bypass
        }
    }
}
