//! The name of a header, cookie or parameter in a setting.

/// A whole name or, if it was written with `*` at its end, the start of one.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: Box<str>,
    is_prefix: bool,
}

impl Pattern {
    /// `None` if the name is empty, or has a `*` anywhere but at its end.
    pub fn new(name: &str) -> Option<Self> {
        let text = name.strip_suffix('*').unwrap_or(name);
        let is_valid = !name.is_empty() && !text.contains('*');
        is_valid.then(|| Self { text: text.into(), is_prefix: text != name })
    }

    #[inline]
    pub fn matches(&self, name: &[u8]) -> bool {
        if self.is_prefix { name.starts_with(self.text.as_bytes()) } else { name == self.text.as_bytes() }
    }

    /// The text before the `*`, if there is one.
    pub fn prefix(&self) -> Option<&str> {
        self.is_prefix.then_some(&self.text)
    }
}
