//! The tags that a handler gives its answer.

use super::Digest;

/// The tags of a response, for [`Cache::invalidate_tag`](crate::Cache::invalidate_tag). They are never sent to the client.
///
/// An Axum handler returns them beside its body. Any other HTTP or gRPC service puts them in its response's extensions.
///
/// ```
/// # use {axum::response::IntoResponse, tower_stampede::Tags};
/// async fn product() -> impl IntoResponse {
///     (Tags::new(["product:42", "category:7"]), "a product")
/// }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Tags(pub(crate) Vec<Digest>);

impl Tags {
    /// Commas and spaces separate tags, as they do in `invalidate_tag`. An answer with more than 1,024 is not stored.
    pub fn new(tags: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let mut digests = Vec::new();
        tags.into_iter().for_each(|list| digests.extend(split_tags(list.as_ref().as_bytes())));
        Self(digests)
    }
}

/// The tags in a list, which commas and spaces separate.
pub fn split_tags(list: &[u8]) -> impl Iterator<Item = Digest> {
    list.split(|byte| b", \t".contains(byte)).filter(|tag| !tag.is_empty()).map(Digest::of)
}

/// Why an invalidation of `tag` is unlikely to do what its author wants.
pub fn mistake_in_tag(tag: &str) -> Option<&'static str> {
    if tag.ends_with('*') {
        Some("a tag is taken literally, not as a pattern")
    } else if split_tags(tag.as_bytes()).next().is_none() {
        Some("the tag is empty")
    } else {
        None
    }
}
