//! XDP and tc end to end over veth, beside nftables and xdp-filter: a flood, and a bulk transfer.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener},
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    frame::Frame,
    host::{NIC, Pair, Side, UPLINK, address, cpu_time},
    millis, server, wire,
};
use shedder_common::Tier;

use super::{Figures, PORT, interleave, print_header, print_row, refuse::receive_in_thread};

const FLOODED: u16 = PORT + 1;
/// Few enough that a veth's ring of 256 frames does not overflow.
const BATCH: u32 = 200;
const BATCHES: u32 = 2000;

#[derive(Clone, Copy, PartialEq)]
enum Guard {
    Nothing,
    Shedder(&'static str),
    Nftables,
    XdpFilter,
}

const GUARDS: [(Guard, &str); 6] = [
    (Guard::Nothing, "nothing"),
    (Guard::Shedder("native"), "shedder, native XDP"),
    (Guard::Shedder("tc"), "shedder, tc"),
    (Guard::Shedder("auto"), "shedder, `auto`"),
    (Guard::Nftables, "an nftables ingress rule"),
    (Guard::XdpFilter, "`xdp-filter`"),
];

/// Refuses connections to [`FLOODED`], and no others.
fn protect(Pair { server, .. }: &Pair, guard: Guard) -> Result<Option<Daemon>> {
    let script = match guard {
        Guard::Nothing => return Ok(None),
        Guard::Shedder(mode) => {
            let config = format!("[[service]]\nname = 'web'\nports = ['{PORT}=P0', '{FLOODED}=P3']\n{NO_SIGNALS}");
            let daemon = Daemon::start(server, &config, &["--mode", mode])?;
            return daemon.keep(Tier::P0).map(|()| Some(daemon));
        }
        Guard::Nftables => format!(
            "nft 'add table netdev lab; add chain netdev lab first {{ type filter hook ingress device {NIC} priority 0; }}
             add rule netdev lab first tcp dport {FLOODED} tcp flags & (syn | ack) == syn drop'"
        ),
        Guard::XdpFilter => {
            format!("LIBXDP_SKIP_DISPATCHER=1 xdp-filter load -f tcp {NIC}; xdp-filter port {FLOODED}")
        }
    };
    server.sh(&script).map(|_| None)
}

/// Millions of SYNs for each second of the thread that receives them, and the percentage of P0 that connected.
fn flood(guard: Guard) -> Result<[f64; 2]> {
    let pair = Pair::new()?;
    let (_daemon, Pair { client, server }) = (protect(&pair, guard)?, &pair);
    let [listener, _flooded] = [PORT, FLOODED].map(|port| server.enter(|| server::listen(port)));
    receive_in_thread(client, UPLINK, Side::Client)?;
    // It runs only while the sender sleeps, and so takes a batch at a time as under a real flood.
    let receiver = receive_in_thread(server, NIC, Side::Server)?;
    server.sh(&format!("chrt --idle --pid 0 {receiver}"))?;
    let (socket, is_over) = (wire::packet_socket(client, UPLINK, false)?, AtomicBool::new(false));
    let mut syn = Frame::syn(false, FLOODED).sent_by(IpAddr::from([198, 51, 100, 1])).bytes();
    let (before, listener) = (cpu_time(receiver)?, listener?);
    let (sent, connected) = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let (pinned, mut sent) = (Side::Server.pin_thread(), 0);
            for number in 0..BATCH * BATCHES {
                // Each is a new flow. None gets as far as its checksum.
                syn[38..42].copy_from_slice(&number.to_be_bytes());
                sent += u32::from(socket.send(&syn).is_ok());
                if number % BATCH == 0 {
                    sleep(Duration::from_micros(400));
                }
            }
            is_over.store(true, Ordering::Relaxed);
            pinned.map(|()| sent)
        });
        let mut connected = Vec::new();
        while !is_over.load(Ordering::Relaxed) {
            let p0 = wire::connect(client, (address(false, 1), PORT).into(), None, None);
            connected.push(f64::from(p0.and_then(|_| listener.accept()).is_ok()));
            sleep(millis(20));
        }
        (sender.join().expect("no panic"), connected)
    });
    let (sent, used) = (f64::from(sent?), cpu_time(receiver)? - before);
    let counted = server.sh("nstat --ignore --noupdate --zeros TcpInSegs")?;
    let reached: f64 = counted.split_whitespace().nth(2).unwrap_or_default().parse()?;
    ensure!(reached < sent / 100.0, "{reached} of {sent} SYNs reached TCP");
    Ok([
        sent / used.as_secs_f64() / 1e6,
        100.0 * connected.iter().sum::<f64>() / connected.len() as f64,
    ])
}

fn drain(listener: &TcpListener) -> Result<u64> {
    Side::Server.pin_thread()?;
    let (mut stream, mut buffer, mut total) = (listener.accept()?.0, vec![0; 1 << 20], 0);
    while let len @ 1.. = stream.read(&mut buffer)? {
        total += len as u64;
    }
    Ok(total)
}

/// Gigabits a second to a protected port.
fn transfer(pair: &Pair) -> Result<f64> {
    let listener = pair.server.enter(|| server::listen(PORT))?;
    let mut stream = wire::connect(&pair.client, (address(false, 1), PORT).into(), None, None)?;
    thread::scope(|scope| {
        let (receiver, start) = (scope.spawn(|| drain(&listener)), Instant::now());
        let sender = scope.spawn(move || {
            Side::Client.pin_thread()?;
            let block = vec![0; 1 << 20];
            while start.elapsed() < millis(150) {
                stream.write_all(&block)?;
            }
            anyhow::Ok(())
        });
        sender.join().expect("no panic")?;
        Ok(receiver.join().expect("no panic")? as f64 * 8e-9 / start.elapsed().as_secs_f64())
    })
}

pub fn run(rounds: usize) -> Result<()> {
    let floods = interleave(rounds, &GUARDS[1..], |(guard, _), _| flood(*guard))?;
    let prepare =
        |(guard, _): &(Guard, _)| Pair::new().and_then(|pair| Ok((protect(&pair, *guard)?, pair)));
    let hosts: Vec<_> = GUARDS.iter().map(prepare).collect::<Result<_>>()?;
    let transfers = interleave(12 * rounds, &hosts, |(_, pair), _| transfer(pair))?;
    print_header(&[
        "protection",
        "million refused SYNs per CPU second",
        "P0 served %",
        "transfer, Gb/s",
        "% of nothing's",
    ]);
    for (index, (_, name)) in GUARDS.iter().enumerate() {
        let of_flood = |column: usize, decimals| {
            let runs = index.checked_sub(1).map(|it| &floods[it]);
            runs.map(|runs| Figures::of(runs, |run| run[column]).and_lowest(decimals))
                .unwrap_or_default()
        };
        let pairs: Vec<_> = transfers[index].iter().zip(&transfers[0]).collect();
        let [speed, share] =
            [Figures::of(&pairs, |it| *it.0), Figures::of(&pairs, |it| 100.0 * it.0 / it.1)];
        print_row(&[
            (*name).into(),
            of_flood(0, 2),
            of_flood(1, 0),
            speed.and_lowest(1),
            share.and_lowest(0),
        ]);
    }
    Ok(())
}
