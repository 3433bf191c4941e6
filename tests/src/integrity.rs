//! Exchanges of many kinds and sizes over a path that loses and reorders, while requests are shed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    process::Stdio,
    thread::{self, sleep},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use shedder_common::Tier;

use crate::{
    daemon::{Daemon, NO_SIGNALS},
    host::{Host, Pair, Process, output},
    load::IDENTITY,
    millis,
    peers::wait_for_listener,
    source,
};

pub const ACTIONS: [&str; 3] = ["drop", "reset", "http-503"];

#[derive(Default)]
pub struct Tally {
    /// The exchanges that were completed, by kind.
    pub kinds: BTreeMap<String, usize>,
    pub bytes: u64,
    pub refused: u64,
    pub retransmitted: u64,
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { kinds, bytes, refused, retransmitted } = self;
        write!(out, "{} exchanges of {} MB in all, ", kinds.values().sum::<usize>(), bytes >> 20)?;
        write!(out, "{refused} requests refused, {retransmitted} segments sent again: {kinds:?}")
    }
}

/// A client behind a router, which loses one large segment in 500 each way.
fn lossy_path(pair: &Pair) -> Result<Host> {
    let client = Host::new()?;
    client.join("far0", &pair.client, "near0", "198.51.100")?;
    client.sh("ip route add default via 198.51.100.1; ethtool -K far0 tso off gso off")?;
    pair.client.sysctl("ipv4/ip_forward", "1")?;
    let rule = "meta length > 200 numgen random mod 500 0 drop";
    let table = format!(
        "table ip lab {{\nchain lose {{\ntype filter hook forward priority 0\n{rule}\n}}\n}}"
    );
    pair.client.sh(&format!("nft -f - <<'END'\n{table}\nEND"))?;
    Ok(client)
}

/// Makes `count` exchanges. It is an error if one differs by a byte, or if the server saw any part
/// of one that was not completed.
pub fn run(action: &str, count: usize, seed: u64) -> Result<Tally> {
    // The quota demotes every second turn, wherever the verdict finds one.
    let config = format!(
        "[[service]]\nname = 'a'\nports = ['8080=P1']\nshed = 'requests'\naction = '{action}'\n\
         max-hold = '1s'\n{NO_SIGNALS}\n[[quota]]\nname = 'q'\nsources = ['0.0.0.0/0']\nP1 = '50%'"
    );
    let pair = Pair::new()?;
    let (client, daemon) = (lossy_path(&pair)?, Daemon::start(&pair.server, &config, &[])?);
    let (identity, log) = (daemon.files.path("tls.pem"), daemon.files.path("begun"));
    fs::write(&identity, IDENTITY.cert.pem() + &IDENTITY.signing_key.serialize_pem())?;
    let python = |host: &Host, role: &str| {
        let mut command = host.command("python3");
        command.arg("-B").arg(source("tests/fixtures/exchanges").join(role)).arg(&identity);
        command
    };
    let mut server = Process::spawn(
        python(&pair.server, "server.py").stdout(Stdio::from(fs::File::create(&log)?)),
    )?;
    wait_for_listener(&pair.server, 8080)?;
    let completed = thread::scope(|scope| {
        let mut command = python(&client, "client.py");
        command.args([action, &count.to_string(), &seed.to_string()]);
        let clients = scope.spawn(move || output(&mut command));
        // What is held gets its chance.
        for (keep, lasting) in [(Tier::P1, 230), (Tier::P2, 70)].into_iter().cycle() {
            if clients.is_finished() {
                break;
            }
            daemon.keep(keep).map(|()| sleep(millis(lasting)))?;
        }
        clients.join().expect("no panic")
    })?;
    sleep(millis(300));
    server.stop(Signal::TERM)?;

    let (mut tally, mut done) = (Tally::default(), BTreeSet::new());
    for line in completed.lines() {
        let [id, kind, bytes] =
            line.split(' ').collect::<Vec<_>>().try_into().ok().context("no result")?;
        *tally.kinds.entry(kind.into()).or_default() += 1;
        tally.bytes += bytes.parse::<u64>()?;
        done.insert(id);
    }
    let begun = fs::read_to_string(log)?;
    let cut: Vec<_> =
        begun.lines().filter(|line| !done.remove(line.split(' ').next().unwrap_or(""))).collect();
    ensure!(cut.is_empty() && done.is_empty(), "cut or seen twice: {cut:?}; never seen: {done:?}");
    tally.refused = daemon.service()?.tiers.iter().map(|tier| tier.requests_shed).sum();
    let counted = client.sh("nstat -asz TcpRetransSegs")?;
    tally.retransmitted =
        counted.split_whitespace().find_map(|word| word.parse().ok()).unwrap_or(0);
    Ok(tally)
}
