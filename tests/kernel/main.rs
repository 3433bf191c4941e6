//! Tests against the real kernel: the loaded program, the real daemon, and real sockets between
//! network namespaces. They need root, and run one at a time because some measure the machine.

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

use std::{process::ExitCode, sync::atomic::Ordering};

use libtest_mimic::{Arguments, Completion, Trial};
use rig::Skip;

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

fn main() -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let unusable =
        lab::host::private_bpffs().err().map(|error| format!("{error:#}; use `cargo xtask test`"));
    let is_ci = std::env::var_os("CI").is_some();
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
    let trial = |((name, test), at_tc): (Test, bool)| {
        let (unusable, suffix) = (unusable.clone(), if at_tc { " at tc" } else { "" });
        Trial::ignorable_test(format!("{name}{suffix}"), move || {
            lab::daemon::AT_TC.store(at_tc, Ordering::Relaxed);
            match unusable.map_or_else(test, |why| Err(Skip(why).into())) {
                Ok(()) => Ok(Completion::Completed),
                Err(error) if error.is::<Skip>() && !is_ci => Ok(Completion::ignored_with(error)),
                Err(error) => Err(format!("{error:?}").into()),
            }
        })
    };
    let runs = modules.into_iter().flatten().flat_map(|&(name, test)| {
        let name = name.trim_start_matches("kernel::");
        let again = ALSO_AT_TC.iter().any(|start| name.starts_with(start));
        [false].into_iter().chain(again.then_some(true)).map(move |at_tc| ((name, test), at_tc))
    });
    libtest_mimic::run(&arguments, runs.map(trial).collect()).exit_code()
}
