//! Nanoseconds per packet under BPF_PROG_TEST_RUN.

use std::{fmt::Write, net::IpAddr};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    maps::ProgramArray,
    programs::{Program, ProgramFd},
};
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    frame::Frame,
    host::{NIC, Pair, Side},
    wire::{XDP_DROP as DROP, XDP_PASS as PASS, as_xdp_action, open_attached_program},
};
use shedder::datapath::test_run;
use shedder_common::{Tier, packet::ACK};

use super::{Figures, PORT, interleave, print_header, print_row};

const REPEAT: u32 = 500_000;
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

/// A helper can call only a program of its own kind.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Xdp,
    XdpFrags,
    Tc,
}

/// For each kind, the helper that varies a SYN and its map.
const HELPERS: [(&str, &str); 3] =
    [("vary", "NEXT"), ("vary_frags", "NEXT_FRAGS"), ("vary_tc", "NEXT_TC")];

#[derive(Clone, Copy)]
enum Packet {
    Established,
    RepeatedSyn,
    NewSyn,
}

impl Packet {
    const ALL: [Self; 3] = [Self::Established, Self::RepeatedSyn, Self::NewSyn];
}

struct Subject {
    name: &'static str,
    program: ProgramFd,
    kind: Kind,
    _keep: Option<(Pair, Option<Daemon>)>,
}

impl Subject {
    fn shedder(name: &'static str, config: &str) -> Result<Self> {
        Self::shedder_as(Kind::XdpFrags, name, config)
    }

    fn shedder_as(kind: Kind, name: &'static str, config: &str) -> Result<Self> {
        let (pair, mode) = (Pair::new()?, if kind == Kind::Tc { "tc" } else { "native" });
        let daemon = Daemon::start(&pair.server, config, &["--mode", mode])?;
        daemon.keep(Tier::P0)?;
        let program = open_attached_program(&pair.server, NIC)?;
        Ok(Self { name, program, kind, _keep: Some((pair, Some(daemon))) })
    }

    /// `vary` calls this subject.
    fn nanos(&self, vary: &ProgramFd, v6: bool, packet: Packet) -> Result<f64> {
        let syn = Frame::syn(v6, PORT).marked(Tier::P1);
        // xdp-filter drops all that goes to its port, so its established packet goes to another.
        let mut established = syn.then(ACK, 5000, 1, &[0; 100]);
        established.to.set_port(PORT + u16::from(self.kind == Kind::Xdp));
        let refusal = if self._keep.is_none() { PASS } else { DROP };
        let (program, frame, action) = match packet {
            Packet::Established => (&self.program, established, PASS),
            Packet::RepeatedSyn => (&self.program, syn, refusal),
            Packet::NewSyn => (vary, syn, refusal),
        };
        let run = test_run(program, &frame.bytes(), &mut [], REPEAT)?;
        let got = if self.kind == Kind::Tc { as_xdp_action(run.action) } else { run.action };
        ensure!(got == action, "{} gave action {got} rather than {action}", self.name);
        Ok(run.mean_time.as_nanos() as f64)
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
            kind: Kind::Xdp,
            _keep: Some((pair, None)),
        })
    }
}

fn load(helpers: &mut Ebpf, name: &str) -> Result<ProgramFd> {
    let program = helpers.program_mut(name).context("no such program")?;
    match program {
        Program::Xdp(program) => program.load()?,
        Program::SchedClassifier(program) => program.load()?,
        _ => unreachable!("the helpers are of those kinds"),
    }
    Ok(program.fd()?.try_clone()?)
}

pub fn run(rounds: usize) -> Result<()> {
    let mut helpers = Ebpf::load(shedder::datapath::FLOOR)?;
    let vary =
        HELPERS.iter().map(|(name, _)| load(&mut helpers, name)).collect::<Result<Vec<_>>>()?;
    let beside = |keys: &str| {
        Ok::<_, anyhow::Error>(
            config(1, 0, 2, "")? + &format!("[[service]]\nname = 'b'\nports = [1]\n{keys}"),
        )
    };
    let subjects = [
        Subject {
            name: "a program that only passes",
            program: load(&mut helpers, "floor")?,
            kind: Kind::Xdp,
            _keep: None,
        },
        Subject::xdp_filter()?,
        Subject::shedder("shedder", &config(1, 0, 2, "")?)?,
        Subject::shedder("64 services, 4,096 prefixes", &config(64, 0, 4096, "")?)?,
        Subject::shedder("one quota group", &config(1, 1, 4, "")?)?,
        Subject::shedder("256 groups, 4,096 prefixes", &config(1, 256, 4096, "")?)?,
        Subject::shedder("another service has `http-503`", &beside("action = 'http-503'")?)?,
        Subject::shedder("with `shed = \"requests\"`", &config(1, 0, 2, REQUESTS)?)?,
        Subject::shedder("another service has that", &beside(REQUESTS)?)?,
        Subject {
            name: "tc: a program that only hands on",
            program: load(&mut helpers, "floor_tc")?,
            kind: Kind::Tc,
            _keep: None,
        },
        Subject::shedder_as(Kind::Tc, "tc: shedder", &config(1, 0, 2, "")?)?,
    ];
    Side::Server.pin_thread()?;

    // Column by column, so that a subject and its peer run within a moment of each other.
    let mut columns = Vec::new();
    for (v6, kind) in [false, true].into_iter().flat_map(|v6| Packet::ALL.map(|kind| (v6, kind))) {
        columns.push(interleave(rounds, &subjects, |subject, _| {
            let next = helpers.map_mut(HELPERS[subject.kind as usize].1).context("no map")?;
            ProgramArray::try_from(next)?.set(0, &subject.program, 0)?;
            subject.nanos(&vary[subject.kind as usize], v6, kind)
        })?);
    }
    for [_, repeated, new] in columns.as_chunks_mut().0 {
        // What the helper that varies the SYN adds to a program that does nothing.
        let overhead =
            Figures::of(&new[0], |it| *it).median() - Figures::of(&repeated[0], |it| *it).median();
        new.iter_mut().flatten().for_each(|nanos| *nanos -= overhead);
    }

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
    for (index, subject) in subjects.iter().enumerate() {
        let cell = |column: &Vec<Vec<f64>>| {
            let pairs: Vec<_> = column[index].iter().zip(&column[1]).collect();
            let (own, ratio) =
                (Figures::of(&pairs, |it| *it.0), Figures::of(&pairs, |it| it.0 / it.1));
            format!("{} {:.2}×", own.and_highest(0), ratio.median())
        };
        print_row(&[vec![subject.name.into()], columns.iter().map(cell).collect()].concat());
    }
    Ok(())
}
