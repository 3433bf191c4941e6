//! Tests against the real kernel: the loaded program, the real daemon, and real sockets between
//! network namespaces. They need root, and run one at a time because some measure the machine.

mod attaching;
mod control;
mod eviction;
mod exec;
mod hardening;
mod hops;
mod joins;
mod lifecycle;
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
mod sockets;
mod threads;
mod timing;
mod timing_links;
mod timing_peers;
mod tools;
mod turns;
mod unix_sockets;
mod verdicts;

use std::process::ExitCode;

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

fn main() -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let unusable =
        lab::host::private_bpffs().err().map(|error| format!("{error:#}; use `cargo xtask test`"));
    let is_ci = std::env::var_os("CI").is_some();
    let on_virtio = std::env::var_os("SHEDDER_IN_VM").map_or(&[][..], |_| attaching::VIRTIO_TESTS);
    let modules = [
        verdicts::TESTS,
        replies::TESTS,
        turns::TESTS,
        lifecycle::TESTS,
        on_virtio,
        attaching::TESTS,
        reloads::TESTS,
        restarts::TESTS,
        threads::TESTS,
        hardening::TESTS,
        timing::TESTS,
        timing_links::TESTS,
        timing_peers::TESTS,
        joins::TESTS,
        signals::TESTS,
        scraping::TESTS,
        unix_sockets::TESTS,
        control::TESTS,
        servers::TESTS,
        refusals::TESTS,
        requests::TESTS,
        recipes::TESTS,
        quotas::TESTS,
        hops::TESTS,
        exec::TESTS,
        eviction::TESTS,
        replay::TESTS,
        shipped::TESTS,
        tools::TESTS,
    ];
    let trial = |&(name, test): &Test| {
        let unusable = unusable.clone();
        Trial::ignorable_test(name.trim_start_matches("kernel::"), move || {
            match unusable.map_or_else(test, |why| Err(Skip(why).into())) {
                Ok(()) => Ok(Completion::Completed),
                Err(error) if error.is::<Skip>() && !is_ci => Ok(Completion::ignored_with(error)),
                Err(error) => Err(format!("{error:?}").into()),
            }
        })
    };
    libtest_mimic::run(&arguments, modules.into_iter().flatten().map(trial).collect()).exit_code()
}
