//! Nanoseconds per packet under BPF_PROG_TEST_RUN.

use std::{fmt::Write, net::IpAddr};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    maps::ProgramArray,
    programs::{ProgramFd, Xdp},
};
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    frame::Frame,
    host::{NIC, Pair, Side},
    wire::{XDP_DROP as DROP, XDP_PASS as PASS, open_attached_program},
};
use shedder::datapath::test_run;
use shedder_common::{Tier, packet::ACK};

use super::{Figures, PORT, interleave, print_header, print_row};

const REPEAT: u32 = 1_000_000;
const REQUESTS: &str = "shed = 'requests'";

/// `services` services and `groups` quota groups, with `prefixes` prefixes in all. The client is
/// trusted, and in the last group if there are any.
fn config(services: usize, groups: usize, prefixes: usize, extra: &str) -> Result<String> {
    let own = ["\"192.0.2.0/24\"".to_owned(), "\"2001:db8::/64\"".to_owned()];
    let mut random = fastrand::Rng::with_seed(1);
    // Scattered, so that none merge and the search is as deep as it can be.
    let mut others =
        (0..prefixes.saturating_sub(if groups > 0 { 4 } else { 2 })).map(|index| match index % 2 {
            0 => format!("\"{}\"", IpAddr::from(random.u32(..).to_be_bytes())),
            _ => format!(
                "\"{}/64\"",
                IpAddr::from((0x2001 << 112 | random.u128(..) >> 16).to_be_bytes())
            ),
        });
    let mut quotas = String::new();
    for group in 1..=groups {
        let sources: Vec<_> =
            if group == groups { own.to_vec() } else { others.by_ref().take(16).collect() };
        writeln!(
            quotas,
            "[[quota]]\nname = \"g{group}\"\nsources = [{}]\nP1 = \"5/s\"",
            sources.join(",")
        )?;
    }
    let mut config =
        format!("trust-dscp = [{}]\n", own.into_iter().chain(others).collect::<Vec<_>>().join(","));
    for index in 0..services {
        writeln!(
            config,
            "[[service]]\nname = \"s{index}\"\nports = [{}]\n{NO_SIGNALS}\n{extra}",
            usize::from(PORT) + index
        )?;
    }
    Ok(config + &quotas)
}

struct Subject {
    name: &'static str,
    program: ProgramFd,
    has_frags: bool,
    _keep: Option<(Pair, Option<Daemon>)>,
}

impl Subject {
    fn shedder(name: &'static str, config: &str) -> Result<Self> {
        let pair = Pair::new()?;
        let daemon = Daemon::start(&pair.server, config, &[])?;
        daemon.keep(Tier::P0)?;
        let program = open_attached_program(&pair.server, NIC)?;
        Ok(Self { name, program, has_frags: true, _keep: Some((pair, Some(daemon))) })
    }

    fn xdp_filter() -> Result<Self> {
        let pair = Pair::new()?;
        // Attached directly, without libxdp's dispatcher, is the fastest that it runs.
        pair.server.sh(&format!(
            "LIBXDP_SKIP_DISPATCHER=1 xdp-filter load -f tcp {NIC}; xdp-filter port {PORT}"
        ))?;
        let program = open_attached_program(&pair.server, NIC)?;
        Ok(Self {
            name: "`xdp-filter`, one port rule",
            program,
            has_frags: false,
            _keep: Some((pair, None)),
        })
    }
}

fn load(helpers: &mut Ebpf, name: &str) -> Result<ProgramFd> {
    let program: &mut Xdp = helpers.program_mut(name).context("no such program")?.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
}

pub fn run(rounds: usize) -> Result<()> {
    let mut helpers = Ebpf::load(shedder::datapath::FLOOR)?;
    let vary = [load(&mut helpers, "vary")?, load(&mut helpers, "vary_frags")?];
    let subjects = [
        Subject {
            name: "a program that only passes",
            program: load(&mut helpers, "floor")?,
            has_frags: false,
            _keep: None,
        },
        Subject::xdp_filter()?,
        Subject::shedder("shedder", &config(1, 0, 2, "")?)?,
        Subject::shedder("64 services, 4,096 prefixes", &config(64, 0, 4096, "")?)?,
        Subject::shedder("one quota group", &config(1, 1, 4, "")?)?,
        Subject::shedder("256 groups, 4,096 prefixes", &config(1, 256, 4096, "")?)?,
        Subject::shedder(
            "with `http-503` for another tier",
            &config(1, 0, 2, "action = { P3 = \"http-503\" }")?,
        )?,
        Subject::shedder("with `shed = \"requests\"`", &config(1, 0, 2, REQUESTS)?)?,
        Subject::shedder(
            "with that on another port",
            &(config(1, 0, 2, "")? + &format!("[[service]]\nname = 'b'\nports = [1]\n{REQUESTS}")),
        )?,
    ];
    Side::Server.pin_thread()?;

    let runs = interleave(rounds, &subjects, |subject, _| {
        let next = helpers
            .map_mut(if subject.has_frags { "NEXT_FRAGS" } else { "NEXT" })
            .context("no map")?;
        ProgramArray::try_from(next)?.set(0, &subject.program, 0)?;
        let is_floor = subject._keep.is_none();
        let mut nanos = Vec::new();
        for v6 in [false, true] {
            let syn = Frame::syn(v6, PORT).marked(Tier::P1);
            // xdp-filter drops all that goes to its port, so its established packet goes to another.
            let mut established = syn.then(ACK, 5000, 1, &[0; 100]);
            established.to.set_port(if subject.has_frags { PORT } else { PORT + 1 });
            let refusal = if is_floor { PASS } else { DROP };
            let new = &vary[usize::from(subject.has_frags)];
            for (program, frame, action) in [
                (&subject.program, &established, PASS),
                (&subject.program, &syn, refusal),
                (new, &syn, refusal),
            ] {
                let run = test_run(program, &frame.bytes(), &mut [], REPEAT)?;
                let (got, time) = (run.action, run.mean_time);
                ensure!(got == action, "{} gave action {got} rather than {action}", subject.name);
                nanos.push(time.as_nanos() as f64);
            }
        }
        Ok(nanos)
    })?;

    // What the helper that varies the SYN adds to a program that does nothing.
    let overhead = |column: usize| match column % 3 {
        2 => Figures::of(&runs[0], |run| run[column] - run[column - 1]).median(),
        _ => 0.0,
    };
    let figures =
        |runs: &[Vec<f64>], column: usize| Figures::of(runs, |run| run[column] - overhead(column));
    println!("Nanoseconds per packet: median (worst), and the ratio to xdp-filter.");
    print_header(&[
        "program",
        "IPv4 established",
        "IPv4 SYN, repeated",
        "IPv4 SYN, each new",
        "IPv6 established",
        "IPv6 SYN, repeated",
        "IPv6 SYN, each new",
    ]);
    for (subject, own) in subjects.iter().zip(&runs) {
        let cell = |column| {
            let (own, peer) = (figures(own, column), figures(&runs[1], column));
            format!("{} {:.2}×", own.and_highest(0), own.median() / peer.median())
        };
        print_row(&[vec![subject.name.into()], (0..6).map(cell).collect()].concat());
    }
    Ok(())
}
