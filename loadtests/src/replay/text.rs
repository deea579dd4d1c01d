//! Turns a log file into text, in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use flate2::bufread::MultiGzDecoder;
use percent_encoding::percent_encode_byte;

use super::reading::Skip;

const MAX_LINE: usize = 64 * 1024;

pub(super) type Text = BufReader<DecodeReaderBytes<Box<dyn Read>, Vec<u8>>>;

pub(super) fn open(path: &Path) -> io::Result<Text> {
    let mut file = BufReader::new(File::open(path)?);
    let bytes: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        // The second is a skippable frame, which `pzstd` writes first.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(file)?)
        }
        _ => Box::new(file),
    };
    Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)))
}

/// The start of the text, to tell its format.
pub(super) fn head(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    match open(path)?.take(MAX_LINE as u64).read_to_end(&mut bytes) {
        Err(error) if !is_cut_off(&error) => Err(error),
        _ => Ok(escape_non_utf8(&bytes)),
    }
}

/// Whether this is the end of an archive that was copied while it was being written.
pub(super) fn is_cut_off(error: &io::Error) -> bool {
    error.kind() == ErrorKind::UnexpectedEof
}

/// Each line, or why it cannot be read.
pub(super) fn lines(mut text: Text) -> impl Iterator<Item = io::Result<Result<String, Skip>>> {
    let mut ended = false;
    std::iter::from_fn(move || match (!ended).then(|| read_line(&mut text))? {
        Err(error) if is_cut_off(&error) => {
            ended = true;
            Some(Ok(Err(Skip::CutOff)))
        }
        result => result.transpose(),
    })
}

fn read_line(text: &mut Text) -> io::Result<Option<Result<String, Skip>>> {
    let mut bytes = Vec::new();
    if text.take(MAX_LINE as u64).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    if bytes.len() == MAX_LINE && !bytes.ends_with(b"\n") {
        text.skip_until(b'\n')?;
        return Ok(Some(Err(Skip::TooLong)));
    }
    Ok(Some(Ok(escape_non_utf8(&bytes))))
}

/// A server logs a path's bytes as it got them. Percent-encoding sends the same bytes again.
pub(super) fn escape_non_utf8(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(percent_encode_byte));
    }
    text
}
