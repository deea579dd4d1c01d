//! Looking for any of several words in a header's name, in one pass.

use aho_corasick::AhoCorasick;
use std::sync::OnceLock;

pub struct Words {
    list: &'static [&'static str],
    searcher: OnceLock<AhoCorasick>,
}

impl Words {
    pub const fn new(list: &'static [&'static str]) -> Self {
        Self { list, searcher: OnceLock::new() }
    }

    /// Whether any of them is in `name`.
    pub fn are_in(&self, name: impl AsRef<[u8]>) -> bool {
        let searcher = self.searcher.get_or_init(|| AhoCorasick::new(self.list).expect("a few short words"));
        searcher.is_match(name.as_ref())
    }
}
