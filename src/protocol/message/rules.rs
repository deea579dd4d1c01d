//! The words in which the treatment of a request's parts is stated.

use crate::policy::BypassReason;
use http::{Extensions, HeaderName};
use std::any::type_name;

/// Which kind of traffic a request belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "grpc"), allow(dead_code))]
pub enum Dialect {
    /// A server, or a client that cannot be told from one.
    Http,
    /// The reqwest middleware. The request is this program's own, and its extensions never reach the backend.
    #[cfg_attr(not(feature = "reqwest"), allow(dead_code))]
    HttpClient,
    GrpcServer,
    /// The credentials are this program's own, and no check beneath the cache can revoke them.
    GrpcClient,
}

impl Dialect {
    #[inline(always)]
    pub fn is_http(self) -> bool {
        matches!(self, Self::Http | Self::HttpClient)
    }
}

/// What the user has said about a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderRule {
    Ignore,
    Key,
}

/// A type of extension that we can name.
#[derive(Clone, Copy)]
pub struct ExtensionType {
    pub(super) name: fn() -> &'static str,
    pub(super) is_in: fn(&Extensions) -> bool,
}

impl ExtensionType {
    pub const fn of<T: Send + Sync + 'static>() -> Self {
        Self { name: type_name::<T>, is_in: |extensions| extensions.get::<T>().is_some() }
    }

    /// The name is not enough: another version of a crate has other types with the same names.
    pub(super) fn is(&self, name: &str, extensions: &Extensions) -> bool {
        (self.name)() == name && (self.is_in)(extensions)
    }
}

/// The part of a request that makes it bypass.
pub enum Obstacle<'a> {
    Header(&'a HeaderName, BypassReason),
    /// Its name and value.
    Cookie(&'a [u8]),
    Extension,
    Certificate,
    /// The settings ignore its credential, and `user_by` finds no user who could stand for it in the key.
    CredentialWithoutUser,
    /// A router has stripped the start of its path, and we cannot read the original.
    Nested,
}

impl Obstacle<'_> {
    pub fn reason(&self) -> BypassReason {
        match self {
            Self::Header(_, reason) => *reason,
            Self::Cookie(_) => BypassReason::Cookie,
            Self::Extension => BypassReason::Extension,
            Self::Certificate | Self::CredentialWithoutUser => BypassReason::Credential,
            Self::Nested => BypassReason::Nested,
        }
    }
}
