//! Other people's programs on test hosts: nginx, HAProxy, Caddy and nftables.

use std::{fs, process::Stdio};

use anyhow::{Result, ensure};
use shedder::sockets::Diag;
use tempfile::TempDir;

use crate::{
    host::{Host, Process, Side, output},
    secs, wait_until,
};

pub const CADDY_OPTIONS: &str = "admin off\nauto_https off";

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
    pub fn start(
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
        command.envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, directory.path())));
        let (mut process, mut diag) =
            (Process::spawn(Side::Server.pin(&mut command))?, host.enter(Diag::open)?);
        wait_until(&format!("{program} listens"), secs(30), || {
            let log = || fs::read_to_string(directory.path().join("log")).unwrap_or_default();
            ensure!(process.0.try_wait()?.is_none(), "{program} has ended: {}", log());
            Ok(!diag.listeners(&(port..=port))?.is_empty())
        })?;
        Ok(Self { process, _directory: directory })
    }

    /// `http` is what goes inside that block.
    pub fn nginx(host: &Host, port: u16, http: &str) -> Result<Self> {
        Self::nginx_by("nginx", host, port, http)
    }

    pub fn nginx_by(program: &str, host: &Host, port: u16, http: &str) -> Result<Self> {
        let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "user root; error_log stderr alert; daemon off; master_process off; pid pid; events {{ worker_connections 8000; }}
             http {{ access_log off; {temporary}\n{http}\n}}"
        );
        Self::start(host, port, &config, program, &["-p", ".", "-c", "config", "-e", "stderr"])
    }

    pub fn haproxy(host: &Host, port: u16, config: &str) -> Result<Self> {
        Self::start(host, port, config, "haproxy", &["-q", "-db", "-f", "config"])
    }

    /// `options` are more global ones.
    pub fn caddy(host: &Host, port: u16, options: &str, config: &str) -> Result<Self> {
        Self::caddy_by("caddy", host, port, options, config)
    }

    pub fn caddy_by(
        program: &str,
        host: &Host,
        port: u16,
        options: &str,
        config: &str,
    ) -> Result<Self> {
        let config = format!("{{\n{CADDY_OPTIONS}\n{options}\n}}\n{config}");
        let run = "exec $0 run --config config --adapter caddyfile 2>log";
        Self::start(host, port, &config, "sh", &["-c", run, program])
    }
}

/// One that scrapes its host's daemon every second.
pub struct Prometheus<'a> {
    host: &'a Host,
    _peer: Peer,
}

impl<'a> Prometheus<'a> {
    pub fn start(host: &'a Host) -> Result<Self> {
        let config = "scrape_configs: [{ job_name: shedder, scrape_interval: 1s, static_configs: [{ targets: ['127.0.0.1:9473'] }] }]";
        let flags = [
            "--config.file=config",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:9090",
            "--log.level=error",
        ];
        let it = Self { host, _peer: Peer::start(host, 9090, config, "prometheus", &flags)? };
        wait_until("Prometheus has scraped", secs(30), || it.has_data("up == 1")).map(|_| it)
    }

    pub fn has_data(&self, query: &str) -> Result<bool> {
        let mut curl = self.host.command("curl");
        curl.args([
            "-s",
            "127.0.0.1:9090/api/v1/query",
            "--data-urlencode",
            &format!("query={query}"),
        ]);
        let answer = output(&mut curl)?;
        Ok(answer.contains("\"value\"") && !answer.contains("NaN"))
    }
}

/// Puts `rules` in an input chain. They go with the host.
pub fn nftables(host: &Host, rules: &str) -> Result<()> {
    let table = format!(
        "table inet lab {{\nchain input {{\ntype filter hook input priority 0\n{rules}\n}}\n}}"
    );
    host.sh(&format!("nft -f - <<'END'\n{table}\nEND")).map(drop)
}
