//! The values of `{key}`: a range of numbers, or the lines of a file.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytes;
use rand::Rng;
use rand_distr::{Distribution, Zipf};
use serde::Deserialize;

/// `keys = { ... }`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct KeysTable {
    pub count: Option<NonZeroU64>,
    pub first: Option<u64>,
    pub file: Option<PathBuf>,
    #[serde(default)]
    pub zipf: f64,
}

impl KeysTable {
    pub fn check(&self) -> Result<(), &'static str> {
        match (self.count, self.first, &self.file) {
            _ if !(0.0..=10.0).contains(&self.zipf) => Err("zipf must be between 0 (uniform) and 10"),
            (Some(_), _, None) | (None, None, Some(_)) => Ok(()),
            _ => Err("keys are either numbers, with `count` and perhaps `first`, or the lines of a `file`"),
        }
    }
}

/// Keys in order of popularity: the nth has weight `1 / n^zipf`.
#[derive(Debug)]
pub(crate) struct Keys {
    values: KeyValues,
    count: u64,
    rank: Zipf<f64>,
}

#[derive(Debug)]
enum KeyValues {
    NumbersFrom(u64),
    Lines(Vec<String>),
}

impl Keys {
    pub fn open(table: &KeysTable, folder: &Path) -> Result<Self> {
        let (count, values) = match &table.file {
            Some(file) => {
                let lines = read_lines(&folder.join(file));
                let lines = lines.with_context(|| format!("cannot read keys from {}", file.display()))?;
                (lines.len() as u64, KeyValues::Lines(lines))
            }
            None => {
                (table.count.map_or(1, NonZeroU64::get), KeyValues::NumbersFrom(table.first.unwrap_or(1)))
            }
        };
        Ok(Self { values, count, rank: Zipf::new(count as f64, table.zipf)? })
    }

    /// An index for [`text`](Self::text).
    pub fn draw(&self, rng: &mut impl Rng) -> u64 {
        self.rank.sample(rng) as u64 - 1
    }

    /// An index past the last key starts again at the first.
    pub fn text(&self, index: u64) -> Cow<'_, str> {
        let index = index % self.count;
        match &self.values {
            KeyValues::NumbersFrom(first) => first.saturating_add(index).to_string().into(),
            KeyValues::Lines(lines) => lines[index as usize].as_str().into(),
        }
    }
}

fn read_lines(path: &Path) -> Result<Vec<String>> {
    let mut text = String::new();
    DecodeReaderBytes::new(File::open(path)?).read_to_string(&mut text)?;
    let mut keys = Vec::new();
    for line in text.split(['\n', '\r']) {
        // Joining files leaves byte-order marks in the middle.
        let key = line.trim_start_matches('\u{feff}').trim();
        if !key.is_empty() && !key.starts_with('#') {
            ensure!(!key.contains(char::is_control), "{key:?} is not one key; put one on each line");
            keys.push(key.to_owned());
        }
    }
    ensure!(!keys.is_empty(), "it holds none; put one on each line");
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(bytes: &[u8]) -> Result<Vec<String>> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("keys"), bytes)?;
        let keys = Keys::open(&toml::from_str("file = 'keys'")?, folder.path())?;
        Ok((0..3).map(|index| keys.text(index).into_owned()).collect())
    }

    #[test]
    fn however_it_was_saved_a_file_gives_the_same_keys() {
        let windows = "\u{feff}# slugs\r\ncafé \r\n\r\ngreen-tea";
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["café\ngreen-tea\n".as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(open(bytes).unwrap(), ["café", "green-tea", "café"]);
        }
    }

    #[test]
    fn a_file_that_is_no_list_is_refused() {
        for (bytes, cause) in [(&b"\n"[..], "holds none"), (b"1\ttea", "not one key"), (b"caf\xe9", "UTF-8")]
        {
            let error = format!("{:#}", open(bytes).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
