use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tempfile::NamedTempFile;

use super::*;

mod formats;
mod refusals;
mod times;
mod tower_http;

const NOON: f64 = 1_704_110_400.0;

const LOG: &str = r#"192.0.2.1 - - [01/Jan/2024:12:00:09 +0000] "GET /late HTTP/1.1" 200 5
2001:db8::1 - - [01/Jan/2024:12:00:00 +0000] "HEAD /café HTTP/1.1" 200 5 "-" "curl"
192.0.2.1 - - [01/Jan/2024:12:00:01 +0000] "POST /orders HTTP/1.1" 201 5

192.0.2.1 - - [01/Jan/2024:12:00:04 +0000] "GET /middle HTTP/1.1" 404 5
192.0.2.1 - - [01/Jan/2024:12:00:05 +0000] "GET /cu"#;

fn open(bytes: &[u8]) -> (Result<Log>, NamedTempFile) {
    open_with(bytes, &FieldNames::default())
}

fn open_with(bytes: &[u8], names: &FieldNames) -> (Result<Log>, NamedTempFile) {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    (Log::open(file.path(), names), file)
}

/// Each request as `GET /path 200`.
fn requests_with(text: &str, names: &FieldNames) -> Vec<String> {
    let log = open_with(text.as_bytes(), names).0.expect(text);
    let entries = log.entries.iter().map(Result::unwrap);
    let status = |entry: &Entry| entry.status.map_or("-".to_owned(), |status| status.as_u16().to_string());
    entries.map(|entry| format!("{} {} {}", entry.method, entry.path, status(&entry))).collect()
}

fn requests(text: &str) -> Vec<String> {
    requests_with(text, &FieldNames::default())
}

fn first_entry(text: &str) -> Entry {
    open(text.as_bytes()).0.expect(text).looped().next().unwrap().unwrap()
}

fn refusal_with(text: &str, names: &FieldNames) -> String {
    format!("{:#}", open_with(text.as_bytes(), names).0.expect_err(text))
}

fn refusal(text: &str) -> String {
    refusal_with(text, &FieldNames::default())
}

fn paths(log: &Log, count: usize) -> Vec<String> {
    let entries = log.looped().take(count);
    entries.map(|entry| entry.unwrap().path).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn however_it_was_saved_a_log_reads_the_same() {
    let windows = format!("\u{feff}{}", LOG.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let two_archives = [gzip(&LOG[..40]), gzip(&LOG[40..])].concat();
    let mut cut_archive = gzip(LOG);
    cut_archive.truncate(cut_archive.len() - 12);
    let zstd = zstd::encode_all(LOG.as_bytes(), 0).unwrap();

    for bytes in [LOG.into(), zstd, gzip(&windows), windows.into(), utf16, two_archives, cut_archive] {
        let (log, file) = open(&bytes);
        let log = log.unwrap();
        assert_eq!(paths(&log, 4), ["/late", "/café", "/middle", "/late"]);
        assert_eq!(
            log.to_string(),
            format!(
                "{}: 3 requests over 10 s\n  \
                 skipped 1 line: neither GET nor HEAD (first at line 3)\n  \
                 skipped 1 line: cut off (first at line 6)",
                file.path().display()
            )
        );
    }
}

#[test]
fn a_speed_follows_the_times_in_order_and_loops() {
    let (log, _file) = open(LOG.as_bytes());
    let rng = SmallRng::seed_from_u64(1);
    let sent = log.unwrap().at_own_times(10.0, Duration::from_millis(1500), rng);
    let sent = sent.map(Result::unwrap);
    let tenths: Vec<_> =
        sent.map(|(due, entry)| format!("{} {}", due.as_millis() / 100, entry.path)).collect();
    assert_eq!(tenths, ["0 /café", "4 /middle", "9 /late", "10 /café", "14 /middle"]);
}

#[test]
fn raw_bytes_are_kept_and_an_endless_line_is_not() {
    let bytes = [b"/caf\xe9\n/".as_slice(), &[b'x'; 200_000], b"\n/next\n"].concat();
    let (log, _file) = open(&bytes);
    let log = log.unwrap();
    assert_eq!(paths(&log, 2), ["/caf%E9", "/next"]);
    assert!(log.to_string().contains("longer than 64 KiB (first at line 2)"));
}

#[test]
fn what_cannot_be_replayed_is_an_error_that_says_why() {
    let error = open(b"POST /orders\n").0.unwrap_err().to_string();
    assert!(error.contains("neither GET nor HEAD"), "{error}");

    let error = Replay::new(open(b"/a\n").0.unwrap(), Some(2.0)).unwrap_err();
    assert!(error.to_string().contains("has no times"), "{error}");
}

#[test]
fn a_log_that_is_rotated_during_the_run_still_replays() {
    let (log, file) = open(b"/a\n/b\n");
    file.as_file().set_len(0).unwrap();
    assert_eq!(paths(&log.unwrap(), 3), ["/a", "/b", "/a"]);
}
