//! Other people's programs on test hosts: nginx, HAProxy, Node and nftables.

use std::{fs, process::Stdio};

use anyhow::Result;
use shedder::sockets::Diag;
use tempfile::TempDir;

use crate::{
    host::{Host, Process, Side},
    secs, source, wait_until,
};

pub fn wait_for_listener(host: &Host, port: u16) -> Result<()> {
    let mut diag = host.enter(Diag::open)?;
    wait_until(&format!("port {port} listens"), secs(30), || {
        Ok(!diag.listeners(&(port..=port))?.is_empty())
    })
    .map(drop)
}

/// A program on the server CPU, with a directory for its files.
pub struct Peer {
    pub process: Process,
    _directory: TempDir,
}

impl Peer {
    fn start(
        host: &Host,
        port: u16,
        config: &str,
        program: &str,
        arguments: &[&str],
    ) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        fs::write(directory.path().join("config"), config)?;
        let mut command = host.command(program);
        command.args(arguments).current_dir(&directory).stdout(Stdio::null());
        let process = Process::spawn(Side::Server.pin(&mut command))?;
        wait_for_listener(host, port)?;
        Ok(Self { process, _directory: directory })
    }

    /// `http` is what goes inside that block.
    pub fn nginx(host: &Host, port: u16, http: &str) -> Result<Self> {
        let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "error_log stderr crit; daemon off; master_process off; pid pid; events {{ worker_connections 8000; }}
             http {{ access_log off; {temporary}\n{http}\n}}"
        );
        Self::start(host, port, &config, "nginx", &["-p", ".", "-c", "config", "-e", "stderr"])
    }

    pub fn haproxy(host: &Host, port: u16, config: &str) -> Result<Self> {
        Self::start(host, port, config, "haproxy", &["-q", "-db", "-f", "config"])
    }

    /// Node's `http` server, computing for 2.5 ms a request.
    pub fn node(host: &Host, port: u16) -> Result<Self> {
        let script = fs::read_to_string(source("tests/fixtures/server.js"))?;
        Self::start(host, port, &script, "node", &["config", &port.to_string()])
    }
}

/// Puts `rules` in an input chain. They go with the host.
pub fn nftables(host: &Host, rules: &str) -> Result<()> {
    let table = format!(
        "table inet lab {{\nchain input {{\ntype filter hook input priority 0\n{rules}\n}}\n}}"
    );
    host.sh(&format!("nft -f - <<'END'\n{table}\nEND")).map(drop)
}
