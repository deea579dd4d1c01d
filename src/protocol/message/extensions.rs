//! The extensions of a request. An outer layer may have put the caller's identity there, so an unknown one bypasses.
//!
//! `Extensions` has no iterator, but its `Debug` lists the names of its types. That also covers the types that axum
//! keeps private. If the list ever changes its form, no name is recognized and requests bypass.

use super::{
    MessageSettings,
    rules::{ExtensionType, Obstacle},
};
use http::Extensions;
use std::{
    fmt::{self, Write},
    net::SocketAddr,
};

#[cfg(feature = "axum")]
use axum::extract::{ConnectInfo, connect_info::MockConnectInfo};
#[cfg(feature = "grpc")]
use tonic::transport::server::{Connected, TcpConnectInfo};

/// tonic exports this type by name only together with a crypto provider.
#[cfg(feature = "grpc")]
type TlsConnectInfo = <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;

/// Axum adds it under `nest`, where the request's own URL has lost its prefix.
const NESTED_PATH: &str = "axum::extract::nested_path::NestedPath";

/// Whether a type of this name holds no identity.
#[inline]
fn is_harmless(name: &str) -> bool {
    matches!(
        name,
        "axum::extract::original_uri::OriginalUri"
            | "axum::extract::matched_path::MatchedPath"
            | "axum::extract::matched_path::MatchedNestedPath"
            | "axum::routing::url_params::UrlParams"
            | "axum_core::extract::default_body_limit::DefaultBodyLimitKind"
            | NESTED_PATH
            | "hyper::upgrade::OnUpgrade"
            | "hyper::ext::HeaderCaseMap"
            | "hyper::ext::OriginalHeaderOrder"
            | "tonic::extensions::GrpcMethod"
            | "tonic::extensions::GrpcMethod<'_>"
            | "tower_http::request_id::RequestId"
            | "opentelemetry::context::Context"
            | "opentelemetry::trace::span_context::SpanContext"
            | "tracing::span::Span"
            // tonic's connect info for a stream in memory.
            | "()"
    )
}

/// A type that holds the caller's address, and how to put another address into it.
struct ConnectInfoType {
    kind: ExtensionType,
    /// Returns whether it changed anything.
    replace: fn(&mut Extensions, SocketAddr) -> Option<bool>,
}

const CONNECT_INFO: &[ConnectInfoType] = &[
    #[cfg(feature = "axum")]
    ConnectInfoType {
        kind: ExtensionType::of::<ConnectInfo<SocketAddr>>(),
        replace: |all, address| Some(replace(&mut all.get_mut::<ConnectInfo<_>>()?.0, address)),
    },
    #[cfg(feature = "axum")]
    ConnectInfoType {
        kind: ExtensionType::of::<MockConnectInfo<SocketAddr>>(),
        replace: |all, address| Some(replace(&mut all.get_mut::<MockConnectInfo<_>>()?.0, address)),
    },
    #[cfg(feature = "grpc")]
    ConnectInfoType {
        kind: ExtensionType::of::<TcpConnectInfo>(),
        replace: |all, address| Some(replace_both_ends(all.get_mut()?, address)),
    },
    #[cfg(feature = "grpc")]
    ConnectInfoType {
        kind: ExtensionType::of::<TlsConnectInfo>(),
        replace: |all, address| Some(replace_both_ends(all.get_mut::<TlsConnectInfo>()?.get_mut(), address)),
    },
];

#[cfg(any(feature = "axum", feature = "grpc"))]
fn replace<T: Copy + PartialEq>(place: &mut T, value: T) -> bool {
    std::mem::replace(place, value) != value
}

/// The server's own address tells a handler whether the caller came to an inside port.
#[cfg(feature = "grpc")]
fn replace_both_ends(info: &mut TcpConnectInfo, address: SocketAddr) -> bool {
    replace(&mut info.remote_addr, Some(address)) | replace(&mut info.local_addr, Some(address))
}

pub(super) fn has_client_certificate(#[allow(unused_variables)] extensions: &Extensions) -> bool {
    #[cfg(feature = "grpc")]
    if let Some(tls) = extensions.get::<TlsConnectInfo>() {
        return tls.peer_certs().is_some();
    }
    false
}

/// The URL as it was before any `nest`.
#[inline]
pub fn original_uri(#[allow(unused_variables)] extensions: &Extensions) -> Option<&http::Uri> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(original)) = extensions.get() {
        return Some(original);
    }
    None
}

enum ExtensionKind {
    /// Harmless, or declared by the user.
    Allowed,
    ConnectInfo,
    Unknown,
}

impl MessageSettings {
    /// Returns whether the extensions hold the caller's address.
    pub(super) fn scan_extensions(&self, extensions: &Extensions) -> Result<bool, Obstacle<'static>> {
        let mut known = 0;
        let mut has_address = false;
        let mut is_nested = false;
        let mut has_certificate = false;
        for_each_name(extensions, |name| {
            is_nested |= name == NESTED_PATH;
            match self.extension_kind(name, extensions) {
                ExtensionKind::Allowed => known += 1,
                ExtensionKind::ConnectInfo => {
                    known += 1;
                    has_address = true;
                    has_certificate |= name.contains("TlsConnectInfo") && has_client_certificate(extensions);
                }
                ExtensionKind::Unknown => {}
            }
        });
        if is_nested && original_uri(extensions).is_none() {
            Err(Obstacle::Nested)
        } else if self.covers_identity {
            Ok(has_address)
        } else if known != extensions.len() {
            Err(Obstacle::Extension)
        } else if has_certificate {
            Err(Obstacle::Certificate)
        } else {
            Ok(has_address)
        }
    }

    pub(super) fn unknown_extensions(&self, extensions: &Extensions) -> Vec<String> {
        let mut unknown = Vec::new();
        for_each_name(extensions, |name| {
            if let ExtensionKind::Unknown = self.extension_kind(name, extensions) {
                unknown.push(name.to_owned());
            }
        });
        unknown
    }

    pub(super) fn has_connect_info(&self, extensions: &Extensions) -> bool {
        CONNECT_INFO.iter().any(|info| (info.kind.is_in)(extensions))
    }

    /// Puts `address` into all connect info that the user has not declared. Returns whether that changed anything.
    pub(super) fn replace_connect_info(&self, extensions: &mut Extensions, address: SocketAddr) -> bool {
        let mut changed = false;
        for info in CONNECT_INFO {
            if !self.is_declared((info.kind.name)(), extensions) {
                changed |= (info.replace)(extensions, address) == Some(true);
            }
        }
        changed
    }

    #[inline]
    fn extension_kind(&self, name: &str, extensions: &Extensions) -> ExtensionKind {
        if is_harmless(name) || self.is_declared(name, extensions) {
            ExtensionKind::Allowed
        } else if CONNECT_INFO.iter().any(|info| info.kind.is(name, extensions)) {
            ExtensionKind::ConnectInfo
        } else {
            ExtensionKind::Unknown
        }
    }

    fn is_declared(&self, name: &str, extensions: &Extensions) -> bool {
        self.ignored_extensions.iter().any(|declared| declared.is(name, extensions))
    }
}

#[inline]
fn for_each_name(extensions: &Extensions, visit: impl FnMut(&str)) {
    struct Names<F>(F);

    impl<F: FnMut(&str)> Write for Names<F> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            if !matches!(text, "{" | ", " | "}") {
                self.0(text);
            }
            Ok(())
        }
    }

    let _ = write!(Names(visit), "{extensions:?}");
}
