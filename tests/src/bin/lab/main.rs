//! The demo, benchmarks and soak that `cargo xtask` runs, and the server that they use.

#[cfg(feature = "trials")]
mod bench;
mod demo;
#[cfg(feature = "trials")]
mod kubelet;
#[cfg(feature = "trials")]
mod soak;

use anyhow::Result;
use clap::Parser;
use lab::server;

#[derive(Parser)]
enum Command {
    Serve {
        style: server::Style,
        port: u16,
        capacity: f64,
    },
    /// Serves with a thread a connection, in front of a pool
    ServeThreads(lab::servers::threads::Threads),
    /// Serves the workload of this name or seed
    ServeWorkload {
        name: String,
    },
    /// Connects with a mark of its own, and reads until the server closes
    Call {
        target: std::net::SocketAddr,
        tier: shedder_common::Tier,
    },
    Demo,
    /// Boots a node, and protects a pod there with the chart
    #[cfg(feature = "trials")]
    Cluster {
        kernel: std::path::PathBuf,
        initramfs: std::path::PathBuf,
    },
    #[cfg(feature = "trials")]
    Bench(bench::Bench),
    #[cfg(feature = "trials")]
    Soak(soak::Soak),
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Serve { style, port, capacity } => server::serve(style, port, capacity),
        Command::ServeThreads(threads) => threads.serve(),
        Command::ServeWorkload { name } => lab::live::serve(&name),
        Command::Call { target, tier } => {
            let mut socket = lab::wire::socket(target, None, Some(tier))?;
            socket.connect_timeout(&target.into(), lab::load::DEADLINE)?;
            Ok(std::io::copy(&mut socket, &mut std::io::stdout()).map(drop)?)
        }
        #[cfg(feature = "trials")]
        Command::Cluster { kernel, initramfs } => kubelet::run(&kernel, &initramfs),
        Command::Demo => demo::run(),
        #[cfg(feature = "trials")]
        Command::Bench(bench) => lab::host::private_bpffs().and_then(|()| bench.run()),
        #[cfg(feature = "trials")]
        Command::Soak(soak) => lab::host::private_bpffs().and_then(|()| soak.run()),
    }
}
