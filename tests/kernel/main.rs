//! Tests against the real kernel: the loaded program, the real daemon, and real sockets between
//! network namespaces. They need root.

mod attaching;
mod calls;
mod containers;
mod control;
mod databases;
mod deciding;
mod devices;
mod eviction;
mod exec;
mod hardening;
mod hops;
mod incidents;
mod joins;
mod kubernetes;
mod lifecycle;
mod neighbours;
mod one_way;
mod operating;
mod protocols;
mod proxies;
mod quotas;
mod recipes;
mod refusals;
mod reloads;
mod replay;
mod replies;
mod requests;
mod restarts;
mod rig;
mod runner;
mod scraping;
mod servers;
mod shipped;
mod signals;
mod sites;
mod sockets;
mod threads;
mod timing;
mod timing_links;
mod timing_peers;
mod tools;
mod turns;
mod unix_sockets;
mod upgrades;
mod verdicts;

use std::process::ExitCode;

use runner::Run;

type Test = (&'static str, fn() -> anyhow::Result<()>);

/// Lists a module's tests under their names.
macro_rules! tests {
    ($($name:ident),+ $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),+];
    };
}
use tests;

/// The tests that run again in tc mode, by the start of their names.
const ALSO_AT_TC: [&str; 16] = [
    "verdicts::named_packets",
    "verdicts::retransmissions",
    "verdicts::quic_connections",
    "verdicts::a_flood",
    "replies::resets_are_valid",
    "replies::the_503",
    "replies::what_is_not",
    "turns::only_the_start",
    "turns::tls_handshakes",
    "lifecycle::everything_else",
    "restarts::the_next_daemon",
    "refusals::curl_python",
    "requests::after_a_reset",
    "requests::admitted_exchanges",
    "requests::the_law_protects",
    "hops::a_server_reads",
];

/// The tests that load the CPUs or measure them, or that depend on timing, likewise. They run one at a time.
const ALONE: &[&str] = &[
    "containers::real",
    "control::",
    "eviction::",
    "incidents::counts_are_the_clients",
    "one_way::a_daemon",
    "operating::two_overloads",
    "protocols::",
    "quotas::a_group",
    "requests::the_law",
    "requests::without_it",
    "restarts::the_laws_gate",
    "restarts::the_next_daemon",
    "servers::a_",
    "servers::php",
    "signals::a_saturated",
    "signals::a_throttled",
    "signals::cpu_load",
    "signals::run_queue",
    "sites::",
    "threads::a_server",
    "verdicts::the_bucket",
];

fn main() -> ExitCode {
    let in_vm = |tests| std::env::var_os("SHEDDER_IN_VM").map_or(&[][..], |_| tests);
    let modules = [
        verdicts::TESTS,
        replies::TESTS,
        turns::TESTS,
        lifecycle::TESTS,
        in_vm(attaching::VIRTIO_TESTS),
        attaching::TESTS,
        devices::TESTS,
        in_vm(devices::MODULE_TESTS),
        neighbours::TESTS,
        containers::TESTS,
        kubernetes::TESTS,
        reloads::TESTS,
        restarts::TESTS,
        threads::TESTS,
        hardening::TESTS,
        timing::TESTS,
        timing_links::TESTS,
        timing_peers::TESTS,
        protocols::TESTS,
        databases::TESTS,
        joins::TESTS,
        signals::TESTS,
        scraping::TESTS,
        unix_sockets::TESTS,
        control::TESTS,
        one_way::TESTS,
        servers::TESTS,
        refusals::TESTS,
        requests::TESTS,
        recipes::TESTS,
        deciding::TESTS,
        proxies::TESTS,
        sites::TESTS,
        calls::TESTS,
        quotas::TESTS,
        hops::TESTS,
        exec::TESTS,
        eviction::TESTS,
        replay::TESTS,
        shipped::TESTS,
        tools::TESTS,
        operating::TESTS,
        incidents::TESTS,
        upgrades::TESTS,
    ];
    let runs = modules.into_iter().flatten().flat_map(|&(name, test)| {
        let name = name.trim_start_matches("kernel::");
        let is_among = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let run = Run { name, test, at_tc: false, is_alone: is_among(ALONE) };
        [run].into_iter().chain(is_among(&ALSO_AT_TC).then_some(Run { at_tc: true, ..run }))
    });
    runner::run(runs.collect())
}
