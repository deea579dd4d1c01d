//! What we know of a request header from its name.

use super::words::Words;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Known {
    /// Trace context or a request id.
    Trace,
    /// It describes this call's client software or its way here.
    PerCall,
    /// Another standard header. An HTTP answer that depends on it says so in `Vary`.
    Standard,
    /// Handlers often read it and send no `Vary`.
    Negotiation,
    Accept,
    Address(AddressForm),
    Authorization,
    Baggage,
    Condition,
    Connection,
    ContentLength,
    Cookie,
    Forwarded,
    /// The host or scheme that the client used.
    ForwardedUrl,
    Host,
    /// A condition that only the backend can judge.
    Precondition,
    Referer,
    TransferEncoding,
    Upgrade,
    UserAgent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AddressForm {
    Ip,
    Ipv6,
    IpAndPort,
    Port,
}

/// A `match` picks by length and then compares whole words, which is quicker than hashing the name.
#[rustfmt::skip]
#[inline]
pub fn kind(name: &str) -> Option<Known> {
    use {AddressForm::*, Known::*};
    Some(match name {
        // Tracers.
        "traceparent" | "tracestate" | "traceresponse" | "b3" | "x-b3-traceid" | "x-b3-spanid"
        | "x-b3-parentspanid" | "x-b3-sampled" | "x-b3-flags" | "uber-trace-id" | "sentry-trace"
        | "newrelic" | "x-newrelic-id" | "x-newrelic-transaction" | "x-datadog-trace-id"
        | "x-datadog-parent-id" | "x-datadog-sampling-priority" | "x-datadog-origin" | "x-datadog-tags"
        | "x-ot-span-context" | "ot-tracer-traceid" | "ot-tracer-spanid" | "ot-tracer-sampled"
        | "grpc-trace-bin" | "grpc-tags-bin" | "x-dynatrace" | "x-dtpc" | "x-instana-t" | "x-instana-s"
        | "x-instana-l" | "elastic-apm-traceparent" | "sw8" | "sw8-x" | "singularityheader"
        | "x-honeycomb-trace" | "l5d-ctx-trace"
        // Request ids of frameworks, gateways and API tools.
        | "x-request-id" | "request-id" | "x-correlation-id" | "correlation-id" | "x-client-trace-id"
        | "x-kong-request-id" | "kong-request-id" | "postman-token"
        // Request ids of hosts and CDNs.
        | "x-amzn-trace-id" | "x-amzn-requestid" | "x-amz-cf-id" | "amz-sdk-invocation-id"
        | "x-cloud-trace-context" | "x-appengine-request-log-id" | "function-execution-id" | "x-arr-log-id"
        | "x-appgw-trace-id" | "x-azure-ref" | "x-ms-request-id" | "x-ms-client-request-id"
        | "x-ms-request-root-id" | "fly-request-id" | "fly-traceparent" | "fly-tracestate" | "x-vercel-id"
        | "x-nf-request-id" | "rndr-id" | "x-railway-request-id" | "x-vcap-request-id" | "cf-ray"
        | "cf-request-id" | "akamai-grn" | "x-varnish"
            => Trace,

        // Clients.
        "te" | "grpc-timeout" | "grpc-previous-rpc-attempts" | "amz-sdk-request"
        | "sec-fetch-dest" | "sec-fetch-mode" | "sec-fetch-site" | "sec-fetch-user"
        | "sec-fetch-storage-access" | "sec-gpc" | "sec-purpose" | "sec-speculation-tags" | "sec-ch-ua"
        | "sec-ch-ua-mobile" | "sec-ch-ua-platform" | "sec-ch-ua-platform-version" | "sec-ch-ua-arch"
        | "sec-ch-ua-bitness" | "sec-ch-ua-model" | "sec-ch-ua-full-version" | "sec-ch-ua-full-version-list"
        | "sec-ch-ua-form-factors" | "sec-ch-ua-wow64"
        // Proxies and CDNs.
        | "via" | "x-forwarded-server" | "x-request-start" | "x-queue-start" | "connect-time"
        | "total-route-time" | "x-envoy-attempt-count" | "x-envoy-expected-rq-timeout-ms"
        | "x-envoy-decorator-operation" | "x-envoy-peer-metadata" | "x-envoy-peer-metadata-id" | "cdn-loop"
        | "fastly-ff" | "x-timer" | "surrogate-capability" | "akamai-origin-hop"
            => PerCall,

        "accept-charset" | "accept-encoding" | "cache-control" | "content-type" | "date" | "dnt"
        | "http2-settings" | "keep-alive" | "max-forwards" | "pragma" | "priority" | "proxy-connection"
        | "purpose" | "save-data" | "upgrade-insecure-requests"
            => Standard,

        "x-forwarded-for" | "x-original-forwarded-for" | "x-real-ip" | "client-ip" | "x-client-ip"
        | "x-cluster-client-ip" | "x-envoy-external-address" | "true-client-ip" | "cf-connecting-ip"
        | "cf-pseudo-ipv4" | "fastly-client-ip" | "x-azure-clientip" | "x-azure-socketip" | "fly-client-ip"
        | "x-vercel-forwarded-for" | "x-vercel-proxied-for" | "x-appengine-user-ip" | "do-connecting-ip"
        | "x-nf-client-connection-ip"
            => Address(Ip),

        "accept-language" | "origin" | "x-envoy-internal" => Negotiation,
        "accept" => Accept,
        "cf-connecting-ipv6" => Address(Ipv6),
        "cloudfront-viewer-address" => Address(IpAndPort),
        "x-client-port" | "x-real-port" => Address(Port),
        "authorization" | "proxy-authorization" => Authorization,
        "baggage" => Baggage,
        "if-none-match" | "if-modified-since" | "range" | "if-range" => Condition,
        "connection" => Connection,
        "content-length" => ContentLength,
        "cookie" => Cookie,
        "forwarded" => Forwarded,
        "x-forwarded-host" | "x-forwarded-proto" => ForwardedUrl,
        "host" => Host,
        "if-match" | "if-unmodified-since" => Precondition,
        "referer" => Referer,
        "transfer-encoding" => TransferEncoding,
        "upgrade" => Upgrade,
        "user-agent" => UserAgent,
        _ => return None,
    })
}

#[rustfmt::skip]
static CREDENTIAL_WORDS: Words = Words::new(&[
    "key", "token", "auth", "session", "secret", "password", "credential", "signature", "jwt", "cookie",
]);

#[rustfmt::skip]
const ID_ENDINGS: &[&str] = &[
    "-request-id", "-requestid", "-trace-id", "-traceid", "-span-id", "-spanid", "-correlation-id",
    "traceparent", "tracestate",
];

pub fn looks_like_a_credential(name: impl AsRef<[u8]>) -> bool {
    CREDENTIAL_WORDS.are_in(name)
}

/// Whether a header with this name makes a request bypass by default.
pub fn is_credential(name: &str) -> bool {
    kind(name).map_or_else(|| looks_like_a_credential(name), |kind| kind == Known::Authorization)
}

pub fn ends_like_an_id(name: &str) -> bool {
    ID_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Whether a member of `baggage` with this name is trace context.
pub fn is_tracing_member(name: &[u8]) -> bool {
    let is_sentrys = name.strip_prefix(b"sentry-").is_some_and(|rest| !rest.starts_with(b"user"));
    is_sentrys || str::from_utf8(name).ok().and_then(kind) == Some(Known::Trace)
}
