//! gRPC, as tonic clients and servers speak it.

mod capture;
mod framing;
mod key;
mod map_order;
mod outcome;

use super::{
    caching::{Storage, Target},
    message::{Configured, Message, MessageKey, MessageSettings, stored::Stored},
};
use crate::policy::{Digest, split_tags};
use std::hash::Hash;

/// The protocol of tonic channels and servers.
#[derive(Clone, Debug, Default)]
pub struct Grpc(Configured<GrpcRules>);

#[derive(Clone, Debug, Default)]
pub struct GrpcRules {
    settings: MessageSettings,
    /// The unary methods to cache. A layer cannot tell a unary call from a stream.
    methods: Vec<Method>,
}

#[derive(Clone, Debug)]
struct Method {
    /// Without its leading slash.
    name: String,
    /// Gives all encodings of a request the same bytes, if the user has named its type.
    normalize: Option<Normalize>,
}

type Normalize = fn(&[u8]) -> Option<Vec<u8>>;

impl Grpc {
    pub(crate) fn new(cache: &str, methods: &[&str]) -> Self {
        let methods = methods.iter().map(|&name| Method { name: name.into(), normalize: None }).collect();
        Self(Configured::new(GrpcRules { settings: MessageSettings::new(cache), methods }))
    }

    /// False if the method is not listed.
    pub(crate) fn set_request_type<M: prost::Message + Default>(&mut self, name: &str) -> bool {
        let method = self.0.make_mut().methods.iter_mut().find(|method| method.name == name);
        method
            .map(|method| {
                method.normalize = Some(|bytes| map_order::sorted(M::decode(bytes).ok()?.encode_to_vec()))
            })
            .is_some()
    }

    fn method(&self, name: &[u8]) -> Option<&Method> {
        self.0.methods.iter().find(|method| method.name.as_bytes() == name)
    }

    fn lists(&self, path: &str) -> bool {
        path.strip_prefix('/').is_some_and(|name| self.method(name.as_bytes()).is_some())
    }

    /// The tag that every entry of `method` has. No response can spell it, since tags are split at spaces.
    pub(crate) fn method_tag(method: &[u8]) -> Digest {
        Digest::of(&[b"method ", method.strip_prefix(b"/").unwrap_or(method)].concat())
    }
}

impl Message for Grpc {
    fn settings(&mut self) -> &mut MessageSettings {
        &mut self.0.make_mut().settings
    }
}

impl Storage for Grpc {
    type Key = MessageKey;
    type Value = Stored;
    type Caller = key::GrpcCaller;

    /// Protobuf has many encodings of one message, and a newer client may add fields that the server ignores.
    fn name(&self, key: &MessageKey) -> Option<Digest> {
        let (method, message) = key::call_of(key);
        let normalized = self.method(method).and_then(|method| method.normalize?(message));
        Some(Digest::of(&[method, b" ", normalized.as_deref().unwrap_or(message)].concat()))
    }

    fn resource(key: &MessageKey) -> Option<impl Hash> {
        Some(key::call_of(key))
    }

    fn has_variants(stored: &Stored) -> bool {
        stored.vary.is_some()
    }

    fn covering_tag(&self, key: &MessageKey) -> Option<Digest> {
        let (name, _) = key::call_of(key);
        self.method(name).is_some_and(|method| method.normalize.is_none()).then(|| Self::method_tag(name))
    }

    fn weigh(&self, key: &MessageKey, value: Option<&Stored>) -> usize {
        Stored::weigh(key, value)
    }

    fn tags(&self, list: &str) -> Vec<Digest> {
        split_tags(list.as_bytes()).collect()
    }

    fn mistake_in(&self, target: &MessageKey) -> Option<&'static str> {
        let is_listed = self.method(key::call_of(target).0).is_some();
        (!is_listed).then_some("the method is not one of those given to `Cache::grpc`")
    }
}

/// A method and its request message, whatever the metadata.
impl<M: prost::Message> Target<Grpc> for (&str, &M) {
    fn into_key(self) -> MessageKey {
        key::of_call(self.0, &self.1.encode_to_vec())
    }
}
