//! What timing requests costs: nginx's throughput, the daemon's CPU, and nanoseconds per packet.

use std::{
    fs,
    os::unix::fs::FileExt,
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    programs::{
        ProgramFd, SchedClassifier,
        TcAttachType::{self, Egress, Ingress},
    },
};
use lab::{
    daemon::Daemon,
    frame::Frame,
    host::{Host, NIC, Pair, Process, Side, address},
    millis,
    peers::Peer,
    secs,
    timed::Timed,
};
use shedder::{
    datapath::{FLOOR, test_run},
    engine::TICK,
};
use shedder_common::packet::ACK;

use super::{CONFIG, Figures, PORT, interleave, print_header, print_row};

/// The machine's speed drifts by more than is being measured, so a round is many short cycles.
const SLICE: Duration = millis(40);
const CYCLES: usize = 50;

/// Where wrk runs. A veth receives on the sender's core.
const LAYOUTS: [(&str, Side); 2] = [("a core each", Side::Client), ("one core", Side::Server)];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Hooked {
    Nothing,
    /// Programs that return at once, which is the least that any can cost.
    Floor,
    Timing,
}

/// nginx with small answers, kept as busy as wrk can over 64 kept-alive connections.
struct Busy {
    _wrk: Process,
    _nginx: Peer,
    pair: Pair,
}

impl Busy {
    fn new(wrk_side: Side) -> Result<Self> {
        let pair = Pair::new()?;
        let http =
            format!("keepalive_requests 1000000000; server {{ listen {PORT}; return 200 ok; }}");
        let nginx = Peer::nginx(&pair.server, PORT, &http)?;
        let mut wrk = pair.client.command("wrk");
        wrk.args(["-t1", "-c64", "-d10m", &format!("http://{}:{PORT}/", address(false, 1))]);
        let wrk = Process::spawn(wrk_side.pin(wrk.stdout(Stdio::null())))?;
        Ok(Self { _wrk: wrk, _nginx: nginx, pair })
    }

    /// Counts the answers so far, each of which is one packet.
    fn answers(&self) -> Result<impl Fn() -> Result<f64>> {
        let file = self.pair.server.enter(|| fs::File::open("/proc/thread-self/net/dev"))?;
        Ok(move || {
            let mut text = [0; 2048];
            let len = file.read_at(&mut text, 0)?;
            let text = str::from_utf8(&text[..len])?;
            let fields = text.split_once(&format!("{NIC}:")).context("no such interface")?.1;
            Ok(fields.split_whitespace().nth(9).context("no count")?.parse()?)
        })
    }
}

fn load_floor(helpers: &mut Ebpf) -> Result<&mut SchedClassifier> {
    let floor: &mut SchedClassifier =
        helpers.program_mut("floor_tc").context("no such program")?.try_into()?;
    floor.load()?;
    Ok(floor)
}

/// For each round: answers a second with nothing hooked, and the percent that the floor and timing
/// each take off. This thread does the observer's part.
fn throughput(rounds: usize, wrk_side: Side) -> Result<Vec<[f64; 3]>> {
    let busy = Busy::new(wrk_side)?;
    let (host, answers) = (&busy.pair.server, busy.answers()?);
    let (mut timed, mut helpers) = (Timed::new(host, CONFIG)?, Ebpf::load(FLOOR)?);
    let floor = load_floor(&mut helpers)?;
    // The sampling settles as under the daemon, and then stays through the slices without timing.
    let link = timed.attach(host, None)?;
    for _ in 0..75 {
        sleep(TICK);
        timed.tick().1.map(|sampling| timed.set_sampling(sampling)).transpose()?;
    }
    drop(link);
    let mut slice = |hooked| {
        let _link = (hooked == Hooked::Timing).then(|| timed.attach(host, None)).transpose()?;
        let mut floors = Vec::new();
        for side in [Egress, Ingress].into_iter().filter(|_| hooked == Hooked::Floor) {
            let id = host.enter(|| floor.attach(NIC, side))?;
            floors.push(floor.take_link(id)?);
        }
        sleep(millis(10));
        timed.tick();
        let (before, start) = (answers()?, Instant::now());
        while start.elapsed() < SLICE {
            sleep(TICK);
            if hooked == Hooked::Timing {
                // Attaching in the middle of an answer loses a few.
                let untimed = timed.tick().0.untimed_share;
                ensure!(untimed.is_some_and(|share| share < 0.5), "requests are not timed");
            }
        }
        Ok((answers()? - before) / start.elapsed().as_secs_f64())
    };
    let mut cycle = |_| {
        let (mut order, mut rates) = ([Hooked::Nothing, Hooked::Floor, Hooked::Timing], [0.0; 3]);
        fastrand::shuffle(&mut order);
        for hooked in order {
            rates[hooked as usize] = slice(hooked)?;
        }
        let cost = |hooked: Hooked| 100.0 * (1.0 - rates[hooked as usize] / rates[0]);
        Ok([rates[0], cost(Hooked::Floor), cost(Hooked::Timing)])
    };
    let round = |_| {
        let cycles: Vec<_> = (0..CYCLES).map(&mut cycle).collect::<Result<_>>()?;
        Ok([0, 1, 2].map(|column| Figures::of(&cycles, |cycle| cycle[column]).median()))
    };
    (0..rounds).map(round).collect()
}

/// The whole daemon's share of a core under the same load, in percent, for each round.
fn daemon_cpu(rounds: usize, wrk_side: Side) -> Result<Vec<f64>> {
    let busy = Busy::new(wrk_side)?;
    let daemon = Daemon::start(&busy.pair.server, CONFIG, &["--dry-run"])?;
    sleep(secs(2));
    let round = |_| {
        let (before, start) = (daemon.process.cpu_time()?, Instant::now());
        sleep(secs(1));
        Ok(100.0 * (daemon.process.cpu_time()? - before).div_duration_f64(start.elapsed()))
    };
    (0..rounds).map(round).collect()
}

fn attached(host: &Host, side: TcAttachType) -> Result<ProgramFd> {
    let (_, programs) = host.enter(|| SchedClassifier::query_tcx(NIC, side))?;
    Ok(programs.first().context("no tcx program")?.fd()?)
}

fn per_packet(rounds: usize) -> Result<()> {
    let pair = Pair::new()?;
    let timed = Timed::new(&pair.server, CONFIG)?;
    let _link = timed.attach(&pair.server, None)?;
    let mut helpers = Ebpf::load(FLOOR)?;
    let floor = load_floor(&mut helpers)?;
    let subjects = [
        ("a tc program that only hands on", floor.fd()?.try_clone()?),
        ("timing, ingress", attached(&pair.server, Ingress)?),
        ("timing, egress", attached(&pair.server, Egress)?),
    ];
    let frames = [false, true].map(|v6| {
        let segment = Frame::syn(v6, PORT + 1).then(ACK, 5000, 1, &[0; 100]);
        [segment.bytes(), Frame::datagram(v6, PORT + 1, &[0; 100]).bytes()]
    });
    let runs = interleave(rounds, &subjects, |(_, program), _| {
        let time =
            |frame: &Vec<u8>| test_run(program, frame, &mut [], 1_000_000).map(|it| it.mean_time);
        Ok(frames.iter().flatten().map(time).collect::<Result<Vec<_>, _>>()?)
    })?;
    println!("\nNanoseconds per packet of another port: median (worst).");
    print_header(&["program", "IPv4 TCP", "IPv4 UDP", "IPv6 TCP", "IPv6 UDP"]);
    for ((name, _), runs) in subjects.iter().zip(&runs) {
        let cell = |at: usize| Figures::of(runs, |run| run[at].as_nanos() as f64).and_highest(0);
        print_row(&[vec![(*name).into()], (0..4).map(cell).collect()].concat());
    }
    Ok(())
}

pub fn run(rounds: usize, only: &str) -> Result<()> {
    let on_server = |work: &(dyn Fn() -> Result<()> + Sync)| {
        let pinned = || Side::Server.pin_thread().and_then(|()| work());
        std::thread::scope(|scope| scope.spawn(pinned).join().expect("no panic"))
    };
    println!("nginx on kept-alive connections: median (worst).");
    print_header(&[
        "nginx and wrk on",
        "answers/s",
        "cost % of empty programs",
        "cost % of timing",
        "daemon, % of a core",
    ]);
    for (name, wrk_side) in LAYOUTS.into_iter().filter(|(name, _)| name.contains(only)) {
        let cpu = daemon_cpu(rounds, wrk_side)?;
        on_server(&|| {
            let runs = throughput(rounds, wrk_side)?;
            print_row(&[
                name.into(),
                Figures::of(&runs, |run| run[0]).and_lowest(0),
                Figures::of(&runs, |run| run[1]).and_highest(1),
                Figures::of(&runs, |run| run[2]).and_highest(1),
                Figures::of(&cpu, |share| *share).and_highest(2),
            ]);
            Ok(())
        })?;
    }
    on_server(&|| per_packet(rounds))
}
