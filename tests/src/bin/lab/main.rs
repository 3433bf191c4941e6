//! The demo, benchmarks, soak and fuzzer that `cargo xtask` runs, and the server that they use.

mod bench;
mod demo;
mod kubelet;
mod soak;

use anyhow::{Result, ensure};
use clap::Parser;
use lab::{fuzz, host::private_bpffs, server};

#[derive(Parser)]
enum Command {
    Serve {
        style: server::Style,
        port: u16,
        capacity: f64,
    },
    /// Serves with a thread a connection, in front of a pool
    ServeThreads(lab::servers::threads::Threads),
    /// Connects with a mark of its own, and reads until the server closes
    Call {
        target: std::net::SocketAddr,
        tier: shedder_common::Tier,
    },
    Demo,
    /// Boots a node, and protects a pod there with the chart
    Cluster {
        kernel: std::path::PathBuf,
        initramfs: std::path::PathBuf,
    },
    Bench(bench::Bench),
    Soak(soak::Soak),
    /// Mutates inputs to each parser
    Fuzz {
        /// For each parser
        #[arg(long, default_value_t = 60)]
        seconds: u64,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Serve { style, port, capacity } => server::serve(style, port, capacity),
        Command::ServeThreads(threads) => threads.serve(),
        Command::Call { target, tier } => {
            let mut socket = lab::wire::socket(target, None, Some(tier))?;
            socket.connect_timeout(&target.into(), lab::load::DEADLINE)?;
            Ok(std::io::copy(&mut socket, &mut std::io::stdout()).map(drop)?)
        }
        Command::Cluster { kernel, initramfs } => kubelet::run(&kernel, &initramfs),
        Command::Demo => demo::run(),
        Command::Bench(bench) => private_bpffs().and_then(|()| bench.run()),
        Command::Soak(soak) => private_bpffs().and_then(|()| soak.run()),
        Command::Fuzz { seconds, seed } => fuzz::TARGETS.iter().try_for_each(|target| {
            const BATCH: u64 = 10_000;
            let (start, mut batches, mut accepted) = (std::time::Instant::now(), 0, 0);
            while start.elapsed().as_secs() < seconds {
                accepted += target.run(seed.wrapping_shl(32) + batches, BATCH);
                batches += 1;
            }
            println!("{}: {} inputs, {accepted} accepted, no fault", target.name, batches * BATCH);
            ensure!(accepted > 0, "no input got past the parser's first checks");
            Ok(())
        }),
    }
}
