//! Real clients and servers of each protocol, and how shedder's view of their requests compares with the client's.

use std::{
    path::Path,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    host::{Host, NIC, Pair, Process, output},
    millis,
    peers::wait_for_listener,
    secs,
    servers::{Kind, PORT, Running, Spec},
    source,
    timed::Timed,
    tracked::spans,
    wait_until,
};

/// Shell commands, which find their programs in the folder `$FIXTURES`.
pub struct Protocol {
    pub name: &'static str,
    server: &'static str,
    client: &'static str,
}

pub const HTTP1: Protocol = Protocol {
    name: "HTTP/1, Node",
    server: "exec node $FIXTURES/web.js serve http1",
    client: "node $FIXTURES/web.js ask http1",
};
pub const HTTP2: Protocol = Protocol {
    name: "HTTP/2, Node",
    server: "exec node $FIXTURES/web.js serve http2",
    client: "node $FIXTURES/web.js ask http2",
};
pub const GRPC_IN_PYTHON: Protocol = Protocol {
    name: "gRPC, Python",
    server: "exec /usr/bin/python3 $FIXTURES/calls.py serve",
    client: "/usr/bin/python3 $FIXTURES/calls.py ask",
};
pub const GRPC_IN_GO: Protocol = Protocol {
    name: "gRPC, Go",
    server: "GO111MODULE=off GOPATH=/usr/share/gocode GOCACHE=$PWD/cache go build $FIXTURES/calls.go; exec ./calls serve",
    client: "./calls ask",
};
pub const POSTGRES: Protocol = Protocol {
    name: "PostgreSQL, psycopg",
    server: "",
    client: "/usr/bin/python3 $FIXTURES/stores.py postgres",
};
pub const MARIADB: Protocol = Protocol {
    name: "MariaDB, mysqli",
    server:
        "options=\"--no-defaults --user=root --datadir=$PWD/data --skip-name-resolve\"
        mariadb-install-db $options --skip-test-db >/dev/null
        exec /usr/sbin/mariadbd $options --socket=$PWD/socket --port=8080 --skip-grant-tables 2>log",
    client: "php $FIXTURES/mariadb.php",
};
pub const REDIS: Protocol = Protocol {
    name: "Redis, redis-py",
    server: "exec redis-server --port 8080 --protected-mode no --save '' --enable-debug-command yes >log",
    client: "/usr/bin/python3 $FIXTURES/stores.py redis",
};
pub const ALL: [Protocol; 7] = [HTTP1, HTTP2, GRPC_IN_PYTHON, GRPC_IN_GO, POSTGRES, MARIADB, REDIS];

pub struct Server {
    _process: (Option<Process>, Option<Running>),
    directory: TempDir,
}

impl Server {
    /// Runs a script in the server's folder.
    pub fn shell(&self, host: &Host, script: &str) -> Command {
        let mut shell = host.command("sh");
        shell.env("FIXTURES", source("tests/fixtures/protocols")).current_dir(&self.directory);
        shell.args(["-ec", script]);
        shell
    }
}

/// Each request's time.
pub struct Comparison {
    pub by_client: Vec<Duration>,
    pub by_shedder: Vec<Duration>,
    /// What the server was told to take.
    pub least: Vec<Duration>,
}

impl Protocol {
    pub fn serve(&self, pair: &Pair) -> Result<Server> {
        let mut server = Server { _process: (None, None), directory: tempfile::tempdir()? };
        if self.server.is_empty() {
            server._process.1 = Some(Running::start(Spec::of(Kind::Postgres), pair)?);
        } else {
            server._process.0 = Some(Process::spawn(&mut server.shell(&pair.server, self.server))?);
            wait_for_listener(&pair.server, PORT)?;
        }
        Ok(server)
    }

    /// `capture` is where to record the traffic.
    pub fn compare(&self, capture: Option<&Path>) -> Result<Comparison> {
        let pair = Pair::new()?;
        let server = self.serve(&pair)?;
        let mut timed =
            Timed::new(&pair.server, &format!("[[service]]\nname = 'a'\nports = [{PORT}]"))?;
        let _link = timed.attach(&pair.server, None)?;
        let record = |path: &Path| {
            let mut dumpcap = pair.server.command("dumpcap");
            dumpcap.args(["-q", "-B", "64", "-i", NIC, "-w"]).arg(path).stderr(Stdio::null());
            let dumpcap = Process::spawn(&mut dumpcap)?;
            wait_until("dumpcap records", secs(20), || Ok(path.exists())).map(|_| dumpcap)
        };
        let dumpcap = capture.map(record).transpose()?;
        let times = |line: &str| {
            let (took, least) = line.split_once(' ')?;
            Some((
                Duration::from_secs_f64(took.parse().ok()?),
                Duration::from_secs_f64(least.parse().ok()?),
            ))
        };
        let printed = output(&mut server.shell(&pair.client, self.client))?;
        let (by_client, least) =
            printed.lines().map(times).collect::<Option<_>>().with_context(|| printed.clone())?;
        if let Some(mut dumpcap) = dumpcap {
            // It takes packets from the kernel four times a second.
            sleep(millis(500));
            dumpcap.stop(Signal::INT)?;
        }
        let (requests, _) = timed.tick();
        if requests.untimed > 0.0 {
            bail!("{}: {} requests were not timed", self.name, requests.untimed);
        }
        let by_shedder = spans(&requests.events).iter().map(|it| it.ended - it.asked).collect();
        Ok(Comparison { by_client, by_shedder, least })
    }
}
