//! pgbench clients of two tiers on a real PostgreSQL, under the shipped example.

use std::{fs, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{
    cgroup::Cgroup,
    daemon::{Daemon, NO_SIGNALS},
    host::{NIC, Pair, Side, UPLINK, output},
    servers::{Kind, PORT, Running, Spec},
    source,
};

/// The example makes the first P1 and the second P3, by their subnets.
#[derive(Clone, Copy)]
pub enum Client {
    Shop,
    Batch,
}

/// What a transfer of money between two rows spends some milliseconds on.
#[derive(Clone, Copy, Debug)]
pub enum Bottleneck {
    Cpu,
    /// All use the same two rows, and sleep with the first locked.
    Lock,
}

impl Bottleneck {
    fn script(self) -> String {
        let (pairs, before, between) = match self {
            Self::Cpu => (1000, "SELECT count(*) FROM generate_series(1, 30000);", ""),
            Self::Lock => (1, "", "SELECT pg_sleep(0.005);"),
        };
        format!(
            "\\set amount random(1, 100)
             \\set payee 2 * random(1, {pairs})
             BEGIN; {before}
             UPDATE accounts SET balance = balance - :amount WHERE id = :payee - 1; {between}
             UPDATE accounts SET balance = balance + :amount WHERE id = :payee;
             INSERT INTO transfers VALUES (:amount);
             END;\n"
        )
    }
}

pub struct Database {
    directory: TempDir,
    _server: Running,
    cgroup: Cgroup,
    pub pair: Pair,
}

/// How long each transaction took from when it was due. `None` was too late to start.
pub struct Transfers(pub Vec<Option<Duration>>);

impl Database {
    pub fn start(kind: Kind, bottleneck: Bottleneck) -> Result<Self> {
        let (pair, directory) = (Pair::new()?, tempfile::tempdir()?);
        let (cgroup, _server) = (Cgroup::new("postgres")?, Running::start(Spec::of(kind), &pair)?);
        cgroup.adopt_id(_server.front.master()?.as_raw_pid() as u32)?;
        // Which of the server's addresses a client asks decides its own.
        for (server, client) in [("10.0.1.5", "10.0.3.4"), ("10.0.1.6", "10.0.7.4")] {
            pair.server.sh(&format!(
                "ip address add {server} dev {NIC}; ip route add {client} via 192.0.2.2"
            ))?;
            pair.client.sh(&format!("ip address add {client} dev {UPLINK}; ip route add {server} via 192.0.2.1 src {client}"))?;
        }
        fs::write(directory.path().join("transfer.sql"), bottleneck.script())?;
        let database = Self { directory, _server, cgroup, pair };
        database.ask(
            "CREATE TABLE accounts AS SELECT generate_series(1, 2000) id, 0 balance;
             CREATE INDEX ON accounts (id);
             CREATE TABLE transfers (amount int); CREATE ROLE batch SUPERUSER LOGIN",
        )?;
        Ok(database)
    }

    /// With no signals, only an override sheds.
    pub fn protect(&self, has_signals: bool) -> Result<Daemon> {
        let example = fs::read_to_string(source("shedder-user/dist/examples/postgres.toml"))?;
        let mut config = example.replace("eth0", NIC).replace("5432", &PORT.to_string());
        config = config.replace("system.slice/system-postgresql.slice", &self.cgroup.name);
        if !has_signals {
            config = config.replace("max-hold =", &format!("{NO_SIGNALS}\nmax-hold ="));
        }
        Daemon::start(&self.pair.server, &config, &[])
    }

    pub fn command(&self, client: Client, program: &str) -> Command {
        let (mut command, host) = (self.pair.client.command(program), 5 + client as u8);
        command.env("PGHOST", format!("10.0.1.{host}")).env("PGPORT", PORT.to_string());
        command.envs([
            ("PGUSER", "postgres"),
            ("PGDATABASE", "postgres"),
            ("PGSSLMODE", "disable"),
        ]);
        Side::Client.pin(&mut command).current_dir(&self.directory);
        command
    }

    pub fn ask(&self, query: &str) -> Result<String> {
        Ok(output(self.command(Client::Shop, "psql").args(["-XAtc", query]))?.trim().into())
    }

    /// Runs pgbench with these flags.
    pub fn transfer(&self, client: Client, flags: &str) -> Result<Transfers> {
        let logs = tempfile::tempdir()?;
        let mut pgbench = self.command(client, "pgbench");
        pgbench.args("--no-vacuum --file transfer.sql --log --log-prefix".split(' '));
        output(pgbench.arg(logs.path().join("log")).args(flags.split(' ')))?;
        let log = fs::read_to_string(fs::read_dir(&logs)?.next().context("no log")??.path())?;
        let time = |line: &str| line.split(' ').nth(2)?.parse().ok().map(Duration::from_micros);
        Ok(Transfers(log.lines().map(time).collect()))
    }

    /// It is an error unless exactly these were applied, each whole.
    pub fn audit(&self, all: &[&Transfers]) -> Result<()> {
        let made = all.iter().flat_map(|it| it.0.iter().flatten()).count();
        let found = self.ask(
            "SELECT count(*), (SELECT sum(balance) FROM accounts),
                    sum(amount) - (SELECT sum(balance) FROM accounts WHERE id % 2 = 0) FROM transfers",
        )?;
        ensure!(found == format!("{made}|0|0"), "{made} transfers left count|total|error {found}");
        Ok(())
    }
}
