//! What must hold of shedder's own parsers on any input. The tests mutate the seeds briefly, and
//! `xtask fuzz` gives them to libFuzzer.

mod packet;
mod requests;
mod routes;

use fastrand::Rng;
pub use packet::packet_seeds;
use shedder::{
    capture,
    config::{PortSpec, Source, annotations},
    procfs::parse,
    rules::{Ids, compile},
    serve::ctl::Request,
};

use crate::{packets, transcript::PROTOCOLS};

pub struct Target {
    pub name: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if the parser is wrong. Returns whether it accepted the input.
    pub check: fn(&[u8]) -> bool,
}

pub const TARGETS: [Target; 15] = [
    Target { name: "packet", seeds: packet_seeds, check: packet::check },
    Target {
        name: "port-spec",
        seeds: || texts(&["8080", "9000-9099/tcp=P3", "443/quic = critical", "1-65535/udp"]),
        check: port_spec,
    },
    Target {
        name: "config",
        seeds: || {
            texts(&[
                packets::CONFIG,
                include_str!("../../fixtures/everything.toml"),
                routes::CONFIG,
            ])
        },
        check: config,
    },
    Target { name: "quic", seeds: requests::quic_seeds, check: requests::quic },
    reader::<0>(),
    reader::<1>(),
    reader::<2>(),
    reader::<3>(),
    reader::<4>(),
    reader::<5>(),
    Target { name: "routes", seeds: routes::seeds, check: routes::check },
    Target {
        name: "annotations",
        seeds: || {
            texts(&[
                "8080, 8443=P1|shed = 'requests'\naction = { P3 = 'reset' }\n[[rule]]\nsources = ['10.0.0.0/8']\ntier = 3|P3",
                "80|observe-ports = [81]\nsignals.app.db = { limit = 4 }|bulk",
                "9000-9003/udp||1",
            ])
        },
        check: pod,
    },
    Target { name: "capture", seeds: capture_seeds, check: capture },
    Target { name: "control", seeds: control_seeds, check: control },
    Target { name: "kernel-text", seeds: kernel_text_seeds, check: kernel_text },
];

const fn reader<const PROTOCOL: usize>() -> Target {
    Target {
        name: PROTOCOLS[PROTOCOL].0,
        seeds: requests::seeds::<PROTOCOL>,
        check: requests::check,
    }
}

impl Target {
    /// Checks `count` inputs, and returns how many the parser accepted.
    pub fn run(&self, seed: u64, count: u64) -> u64 {
        let (mut random, seeds) = (Rng::with_seed(seed), (self.seeds)());
        let check = |_: &u64| {
            let input = mutate(&mut random, &seeds);
            std::panic::catch_unwind(|| (self.check)(&input)).unwrap_or_else(|_| {
                panic!("{} with seed {seed} fails on b\"{}\"", self.name, input.escape_ascii())
            })
        };
        (0..count).filter(check).count() as u64
    }
}

/// One of `seeds` with a few bytes changed, cut, repeated or borrowed from another.
pub fn mutate(random: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    const TELLING: &[u8] =
        b"\x00\x01\x06\x11\x2b\x2c\x33\x3c\x45\x4f\x60\x80\x81\x86\xdd\xff09 -/=.%\"\n";
    let mut input = seeds[random.usize(..seeds.len())].clone();
    for _ in 0..random.usize(1..4) {
        // Headers are at the front.
        let reach = if random.bool() { input.len().min(90) } else { input.len() };
        let at = random.usize(..=reach);
        let end = (at + random.usize(1..12)).min(input.len());
        match (random.u8(..12), input.get_mut(at)) {
            (0..3, Some(byte)) => *byte ^= 1 << random.u8(..8),
            (3..6, Some(byte)) => *byte = TELLING[random.usize(..TELLING.len())],
            (6, Some(byte)) => *byte = random.u8(..),
            (7, _) => input.truncate(at),
            (8, _) => _ = input.drain(at..end),
            (9, _) => _ = input.splice(at..at, *b"99999999999999999999"),
            _ => {
                let other = &seeds[random.usize(..seeds.len())];
                let piece = other.iter().skip(random.usize(..other.len())).take(end - at + 1);
                input.splice(at..at, piece.copied());
            }
        }
    }
    input
}

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

fn port_spec(input: &[u8]) -> bool {
    let parsed = String::from_utf8_lossy(input).parse::<PortSpec>();
    parsed.inspect(|spec| assert_eq!(spec.to_string().parse(), Ok(*spec))).is_ok()
}

fn config(input: &[u8]) -> bool {
    let parsed = Source::default().parse(&String::from_utf8_lossy(input));
    parsed
        .inspect(|config| assert!(compile(config, &Ids::default().carried_to(config)).is_ok()))
        .is_ok()
}

fn pod(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let mut parts = text.splitn(3, '|');
    let [ports, config, tier] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let _ = annotations::tier(tier);
    let stays_in_its_pod = |it: &shedder::config::Service| {
        assert!(it.cgroup.is_none() && it.decide.is_none() && !it.inherit && it.name == "a/b");
        assert!(it.scrapes.is_empty() && it.observe_sockets.is_empty() && it.addresses.is_empty());
    };
    annotations::service("a/b".into(), ports, config, &Source::default())
        .inspect(stays_in_its_pod)
        .is_ok()
}

fn capture_seeds() -> Vec<Vec<u8>> {
    let pcap = [0xa1b2_c3d4_u32, 0x4_0002, 0, 0, 96, 113, 1, 2, 8, 60, 0, 0, 1, 3, 4, 4, 0];
    let section = [0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, !0, !0, 28];
    let blocks = [1, 32, 1, 0, 0x1_0009, 9, 0, 32, 6, 36, 0, 0, 7, 4, 4, 0, 36, 3, 20, 4, 0, 20];
    [&pcap[..], &[&section[..], &blocks].concat()]
        .map(|words| words.iter().flat_map(|it| it.to_le_bytes()).collect())
        .into()
}

fn capture(input: &[u8]) -> bool {
    let check = |record: &capture::Record| {
        assert!(record.frame(&mut Vec::new()).kept <= input.len() + 14);
        Ok(())
    };
    capture::read(input, check).is_ok()
}

fn control_seeds() -> Vec<Vec<u8>> {
    texts(&[
        r#"{"command":"status"}"#,
        r#"{"command":"override","keep_tier":"P1","lasting":{"secs":60,"nanos":0},"service":"shop"}"#,
        r#"{"command":"pause","lasting":{"secs":18446744073709551,"nanos":999999999}}"#,
        r#"{"command":"report","name":"db","value":1.5e3,"lasting":{"secs":1,"nanos":0},"service":null}"#,
        r#"{"command":"explain","from":"::1","to":null,"port":80,"tcp":true,"dscp":46}"#,
    ])
}

fn control(input: &[u8]) -> bool {
    let encodes_again = |request: &Request| {
        let again = Request::parse(&serde_json::to_vec(request).expect("encodes"));
        assert_eq!(again.as_ref().map(std::mem::discriminant), Ok(std::mem::discriminant(request)));
    };
    Request::parse(input).inspect(encodes_again).is_ok()
}

fn kernel_text_seeds() -> Vec<Vec<u8>> {
    texts(&[
        "cpu  8 0 4 90 1 0 2 3 0 0\ncpu0 18446744073709551615 0 2 45 1 0 1 2 0 0\ncpu1 4 0 2 45 0 0 1 1 0 0\nintr 5\n",
        "some avg10=0.00 avg60=0.19 avg300=3.25 total=30564077\nfull avg10=0.00 total=0\n",
        "usage_usec 5200\nuser_usec 4000\n",
        "50000 100000\n",
        "0.10 0.20 0.30 2/345 6789\n",
        "42 (a) b) R 1 42 42 0 -1 4194304 100 0 0 0 5 6 0 0 20 0 7 0 100\n",
        "2:cpu,cpuacct:/a:b\n0::/system.slice/shop.service\n",
    ])
}

fn kernel_text(input: &[u8]) -> bool {
    let text = &String::from_utf8_lossy(input);
    let quota = parse::cpu_quota(text).inspect(|cpus| assert!(cpus.is_finite() && *cpus > 0.0));
    [
        parse::cpu_times(text).count() > 0,
        parse::stalled(text).is_some(),
        parse::cpu_usage(text).is_some(),
        quota.is_some(),
        parse::runnable(text).is_some(),
        parse::thread_stat(text).is_some(),
        parse::membership(text, "cpu").is_some(),
    ]
    .contains(&true)
}
