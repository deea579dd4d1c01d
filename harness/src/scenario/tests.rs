use super::*;

const FIXTURE: &str = include_str!("../../tests/fixtures/version-1.toml");

pub fn parse(text: impl AsRef<[u8]>) -> Result<Scenario> {
    file::parse(Path::new("shop.toml"), text.as_ref())
}

#[test]
fn format_1_keeps_its_meaning() {
    let scenario = parse(FIXTURE).unwrap();
    assert_eq!(
        scenario.to_string(),
        "2 x \"cd shop\\nexec ./serve\"\n\
         steady: 4s of read rising to 200/s\n\
         fault: 1m of read, write at 400/s; main-db is killed\n  \
         read.p99.9 <= 300% of steady\n  \
         backend_in_flight <= 5 per node\n  \
         backend_rate <= 50/s\n"
    );
    assert_eq!(scenario.helpers[0].variable_prefix(), "MAIN_DB");
    assert_eq!((scenario.load.deadline, scenario.load.seed), (Period::millis(1500), 7));
    assert!(scenario.has_control());
}

#[test]
fn however_it_was_saved_a_scenario_reads_the_same() {
    let clean = parse(FIXTURE).unwrap().to_string();
    let windows = format!("\u{feff}{}", FIXTURE.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let ansi = encoding_rs::WINDOWS_1252.encode(FIXTURE).0.into_owned();
    for bytes in [windows.into_bytes(), utf16, ansi] {
        assert_eq!(parse(bytes).unwrap().to_string(), clean);
    }

    let in_a_value = FIXTURE.replace("./serve", "./café");
    let error = parse(encoding_rs::WINDOWS_1252.encode(&in_a_value).0).unwrap_err();
    assert!(error.to_string().contains("save the file as UTF-8"), "{error}");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (right, wrong, expected) in [
        ("seed = 7", "sead = 7", "line 31: unknown field `sead`"),
        ("rate = 400", "rate = 0", "line 29: 0 is not a whole number from 1"),
        ("\"4s\"", "\"4 parsecs\"", "line 50: \"4 parsecs\" is not a duration"),
        ("\"4s\"", "4", "line 50: a duration needs a unit"),
        ("50/s", "50ms", "line 58: \"50ms\" is not a rate"),
        ("read.p99.9", "read.speed", "line 58: unknown metric `speed`"),
        ("read.p99.9", "reed.p99.9", "line 58: there is no [[request]] named `reed`"),
        ("of steady", "of calm", "line 58: there is no [[phase]] named `calm`"),
        ("backend_calls = ", "# ", "line 58: this gate needs `backend_calls`"),
        ("helper-down", "helper-gone", "line 57: unknown variant `helper-gone`"),
        ("down = \"main-db\"", "down = \"db\"", "line 54: there is no [[helper]] named `db`"),
        ("{ helper-down = \"main-db\" }", "\"backend-down\"", "line 54: this fault needs [demo]"),
        ("{ helper-down = \"main-db\" }", "['redis-down', 'redis-full']", "line 54: two of its faults"),
        ("/items/1", "/items/{login.id}", "line 41: `write` uses {login.id}, but no [login]"),
        ("name = \"write\"", "name = \"read\"", "line 41: the name `read` is used twice"),
        ("/items/1", "/items/{key}", "line 41: `write` uses {key} but has no keys"),
        ("/items/1", "/items/{id}", "line 44: the placeholders are {key}"),
        ("zipf = 0.9", "zipf = -1", "line 38: zipf must be between"),
        ("\"/health\"", "\"health\"", "line 9: give only the path"),
        ("version = 1", "version = 2\nnovelty = 1", "start with `version = 1`"),
        ("gates = ", "# ", "no run could fail"),
    ] {
        let error = parse(FIXTURE.replace(right, wrong)).unwrap_err().to_string();
        assert!(error.starts_with("shop.toml") && error.contains(expected), "{error}");
    }
}

#[test]
fn every_shipped_scenario_is_valid() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../loadtests/scenarios"));
    assert_eq!(Scenario::all().unwrap().len(), files.unwrap().count());

    assert!(!parse(crate::STARTER).unwrap().has_control());
    let is_setting = |line: &str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
    let lines = crate::STARTER.lines();
    let uncommented = lines.map(|line| line.strip_prefix("# ").filter(|l| is_setting(l)).unwrap_or(line));
    assert!(parse(uncommented.collect::<Vec<_>>().join("\n")).unwrap().has_control());
}

#[test]
fn a_new_duration_stretches_every_phase_alike() {
    let mut scenario = parse(FIXTURE).unwrap();
    scenario.stretch_to(Period::millis(16_000)).unwrap();
    let ends: Vec<_> = scenario.timetable().map(|(_, span)| span.end.as_secs()).collect();
    assert_eq!(ends, [1, 16]);
    assert!(scenario.stretch_to(Period::millis(1000)).is_err());
}

#[test]
fn only_loopback_counts_as_loopback() {
    let is_loopback = |host: &str| Host::try_from(host.to_owned()).map(|host| host.is_loopback());
    for host in ["127.0.0.1", "::1", "localhost"] {
        assert_eq!(is_loopback(host), Ok(true), "{host}");
    }
    for host in ["192.0.2.1", "localhost.invalid", "127.0.0.1.invalid"] {
        assert_eq!(is_loopback(host), Ok(false), "{host}");
    }
    assert!(is_loopback("localhost@shop.invalid").is_err());
}
