//! The commands that need no privileges.

use std::{fs, path::Path, process::Command};

const CONFIG: &str = "trust-dscp = [\"10.0.0.0/8\"]\nexempt = [\"10.9.9.9\"]
[[service]]\nname = \"web\"\nports = [\"80=P1\", \"20-30\"]\naction = { P1 = \"http-503\", P3 = \"reset\" }
[[service.rule]]\nsources = [\"10.7.0.0/16\"]\ntier = \"P3\"";

/// Runs shedder in a directory with `shedder.toml` and `input`. Returns its exit status and all its output.
fn shedder(arguments: &str, input: &[u8]) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("shedder.toml"), CONFIG).unwrap();
    fs::write(directory.path().join("input"), input).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_shedder"))
        .args(arguments.split(' '))
        .current_dir(&directory)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
fn expect(arguments: &str, input: &[u8], status: i32, parts: &[&str]) {
    let (got, text) = shedder(arguments, input);
    assert!(
        got == status && parts.iter().all(|part| text.contains(part)),
        "{arguments} → {got}, wanted {parts:?}:\n{text}"
    );
}

#[test]
fn check_prints_the_rules_and_where_signals_trip() {
    expect(
        "check shedder.toml",
        b"",
        0,
        &["port 20-30/tcp is P2, except 22", "rule 1: 10.7.0.0/16 is P3", "at 20ms"],
    );
}

#[test]
fn every_shipped_configuration_is_valid() {
    let dist = Path::new(env!("CARGO_MANIFEST_DIR")).join("dist");
    let expectations = [
        ("shedder.toml", "dry-run"),
        ("examples/web.toml", "exempt: 10.0.9.0/28"),
        ("examples/postgres.toml", "rule 1: 10.0.7.0/24, 10.0.8.0/24 is P3"),
        ("examples/containers.toml", "each container's own"),
        (
            "examples/cpu-ladder.toml",
            "keep 2 at 70% (off at 65%), keep 1 at 80% (off at 75%), keep 0 at 90% (off at 85%)",
        ),
        ("examples/cpu-hysteresis.toml", "keep 2 at 80% (off at 60%)\n"),
    ];
    assert_eq!(fs::read_dir(dist.join("examples")).unwrap().count() + 1, expectations.len());
    for (file, expected) in expectations {
        expect("check input", &fs::read(dist.join(file)).unwrap(), 0, &[expected]);
    }
}

#[test]
fn bad_input_exits_with_2_and_a_missing_daemon_with_1() {
    expect("check input", &vec![b'#'; (1 << 20) + 1], 2, &["input", "limit of 1 MiB"]);
    expect("check /dev/zero", b"", 2, &["limit of 1 MiB"]);
    expect("check input", b"\xff\xfei\0n\0", 2, &["save the file as UTF-8"]);
    expect("check input", b"\"\\u001b[2J\" = 1", 2, &["line 1", "\\u{1b}[2J"]);
    expect("check absent.toml", b"", 2, &["absent.toml"]);
    expect("run --iface eth0 --port 80=P9", b"", 2, &["not a tier"]);
    expect("override --keep-tier 1", b"", 2, &["--for"]);
    expect("status --socket absent.sock", b"", 1, &["absent.sock", "shedder run"]);
}

#[test]
fn explain_names_the_deciding_rule() {
    let cases: [(&str, &[&str]); 6] = [
        (
            "10.1.1.1 --port 80",
            &["the port makes it P1", "keep-tier 1: admitted", "keep-tier 0: refused (http-503)"],
        ),
        ("10.7.1.1 --port 80", &["rule 1 makes it P3", "keep-tier 2: refused (reset)"]),
        ("10.7.1.1 --port 80 --dscp ef", &["DSCP EF makes it P0", "keep-tier 0: admitted"]),
        ("192.0.2.1 --port 25 --dscp 46", &["default-tier makes it P2", "is ignored", "tier: P2"]),
        ("10.9.9.9 --port 80", &["exempt", "keep-tier 0: admitted"]),
        ("10.1.1.1 --port 22", &["no service protects TCP port 22", "always passes"]),
    ];
    for (question, answer) in cases {
        expect(&format!("explain --config shedder.toml --from {question}"), b"", 0, answer);
    }
}

/// A pcap file with one SYN to port 80 after `link_header`, cut to `snap_len`.
fn capture(link_type: u32, link_header: &[u8], snap_len: usize) -> Vec<u8> {
    let ip = [0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0, 10, 1, 1, 1, 10, 2, 2, 2];
    let tcp = [0x9c, 0x40, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 1, 0, 0, 0, 0, 0];
    let frame = [link_header, &ip, &tcp].concat();
    let kept = frame.len().min(snap_len);
    let headers = [
        0xa1b2_c3d4,
        0x0004_0002,
        0,
        0,
        65535,
        link_type,
        1_700_000_000,
        0,
        kept as u32,
        frame.len() as u32,
    ];
    [headers.map(u32::to_le_bytes).as_flattened(), &frame[..kept]].concat()
}

#[test]
fn replay_reads_every_link_type_and_damaged_captures() {
    const REPLAY: &str = "replay input --config shedder.toml --keep-tier 0 --json";
    const REFUSED: &str = r#"{"frame": 1, "verdict": "http-503", "reason": "below-keep-tier", "tier": "P1", "service": "web"}"#;
    let ending_in_ipv4 = |len: usize| [vec![0; len - 2], vec![8, 0]].concat();
    let (ethernet, cooked_v2) = (ending_in_ipv4(14), [vec![8], vec![0; 19]].concat());
    for (link_type, header) in [
        (1, &ethernet),
        (113, &ending_in_ipv4(16)),
        (276, &cooked_v2),
        (101, &vec![]),
        (228, &vec![]),
        (0, &vec![2, 0, 0, 0]),
    ] {
        expect(REPLAY, &capture(link_type, header, 999), 0, &[REFUSED]);
    }
    expect(REPLAY, &capture(1, &ethernet, 48), 0, &[REFUSED]);
    expect(REPLAY, &capture(1, &ethernet, 47), 0, &["\"snap-length\"", "too short to judge"]);
    let whole = capture(1, &ethernet, 999);
    expect(REPLAY, &[&whole[..], &whole[24..50]].concat(), 0, &[REFUSED, "cut off"]);
    expect(REPLAY, &capture(105, &[], 999), 1, &["link type 105"]);
    expect(REPLAY, b"\x1f\x8b compressed, and long enough", 1, &["not a pcap or pcapng file"]);
}
