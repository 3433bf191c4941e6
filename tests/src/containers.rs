//! Real containers under runc, and the trials of `attach = "inside"` that tests and benchmarks share.

use std::{
    fs,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    binary,
    cgroup::Cgroup,
    daemon::{Daemon, NO_SIGNALS},
    host::{Host, Process, address},
    load::{Load, Records, mix},
    node::{Guest, Node, PORT, Tenant},
    peers::wait_for_listener,
    secs, wait_until,
};

pub const CAPACITY: f64 = 200.0;
pub const CALM: Duration = secs(3);

/// The shipped example, for the cgroups of this module, with more keys.
pub fn config(keys: &str) -> String {
    let example = include_str!("../../shedder-user/dist/examples/containers.toml");
    let glob = Cgroup::name_for("docker-*.scope");
    let changes =
        [("shop.slice/docker-*.scope", &*glob), ("10.0.0.0/8", "0.0.0.0/0"), ("[80,", "[8080,")];
    changes.iter().fold(example.to_owned(), |text, (from, to)| text.replace(from, to)) + keys
}

/// The replica's name of a guest in a cgroup of [`purpose`].
pub fn name(guest: &Guest) -> String {
    format!("{:012x}", guest.number)
}

pub fn purpose(guest: &Guest) -> String {
    format!("docker-{}{:052}.scope", name(guest), 0)
}

pub fn tenant(node: &Node) -> Result<Tenant> {
    let guest = node.guest()?;
    let cgroup = Cgroup::new(&purpose(&guest))?;
    Tenant::new(guest, cgroup)
}

pub fn wait_for_replicas(daemon: &Daemon, count: usize) -> Result<Duration> {
    let replicas =
        || anyhow::Ok(daemon.status()?.leaves().filter(|leaf| leaf.replica.is_some()).count());
    wait_until(&format!("there are {count} replicas"), secs(60), || Ok(replicas()? == count))
        .map_err(|error| error.context(daemon.log()))
}

/// The lab's server in a container. Dropping it removes that, with its cgroups.
pub struct Container {
    _runc: Process,
    bundle: TempDir,
    pub guest: Guest,
}

fn runc(mut command: Command, bundle: &TempDir) -> Command {
    command.arg("--root").arg(bundle.path().join("state")).current_dir(bundle);
    command
}

impl Container {
    pub fn start(node: &Node) -> Result<Self> {
        let (guest, bundle) = (node.guest()?, tempfile::tempdir()?);
        let bind = |to: &str, from: &str| json!({ "destination": to, "source": from, "options": ["rbind", "ro"] });
        let mut mounts = ["/usr", "/lib", "/lib64"].map(|path| bind(path, path)).to_vec();
        mounts.push(bind("/lab", &binary("shedder-lab").to_string_lossy()));
        mounts.push(json!({ "destination": "/proc", "type": "proc", "source": "proc" }));
        let spec = json!({
            "ociVersion": "1.0.2",
            "root": { "path": "root" },
            "process": { "cwd": "/", "args": ["/lab", "serve", "blocked", PORT.to_string(), CAPACITY.to_string()] },
            "mounts": mounts,
            "linux": {
                "cgroupsPath": format!("/{}", Cgroup::name_for(&purpose(&guest))),
                "namespaces": [{ "type": "pid" }, { "type": "mount" }, { "type": "network", "path": guest.host.path() }],
            },
        });
        fs::create_dir(bundle.path().join("root"))?;
        fs::write(bundle.path().join("config.json"), spec.to_string())?;
        let mut command = runc(node.pair.server.command("runc"), &bundle);
        let _runc = Process::spawn(
            command.args(["run", "--no-new-keyring", "server"]).stdin(Stdio::piped()),
        )?;
        let container = Self { _runc, bundle, guest };
        wait_for_listener(&container.guest.host, PORT).map(|()| container)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ =
            runc(Command::new("runc"), &self.bundle).args(["delete", "--force", "server"]).output();
    }
}

/// Three containers behind published ports, of which the last gets five times its capacity after [`CALM`].
/// Returns what each one's client saw, and what each refused.
pub fn overload(spike: Duration, seed: u64) -> Result<Vec<(Records, u64)>> {
    let node = Node::new()?;
    let containers: Vec<_> = (0..3).map(|_| Container::start(&node)).collect::<Result<_>>()?;
    containers
        .iter()
        .zip(9000..)
        .try_for_each(|(it, port)| node.publish(port, &it.guest, false))?;
    let daemon = Daemon::start(&node.pair.server, &config(""), &[])?;
    wait_for_replicas(&daemon, 3)?;
    let offer = |port: u16, load: f64| {
        let phases = [(CALM, mix(CAPACITY, 0.7)), (spike, mix(CAPACITY, load))];
        Load {
            seed: seed + u64::from(port),
            ..Load::new((address(false, 1), port).into(), &phases)
        }
        .run(&node.pair.client)
    };
    let records = thread::scope(|scope| {
        let clients = [(9000, 0.7), (9001, 0.7), (9002, 5.0)]
            .map(|(port, load)| scope.spawn(move || offer(port, load)));
        clients
            .into_iter()
            .map(|client| client.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    let replicas = daemon.service()?.replicas.unwrap_or_default();
    Ok(records
        .into_iter()
        .zip(replicas.iter().map(|it| it.tiers.iter().map(|tier| tier.shed).sum()))
        .collect())
}

/// Starts and stops so many containers, `batch` at a time, and fails if anything of them stays. Returns
/// how long each batch took to be protected.
pub fn churn(count: usize, batch: usize) -> Result<Vec<Duration>> {
    let node = Node::new()?;
    let daemon =
        Daemon::start(&node.pair.server, &config(&NO_SIGNALS.replace("queue = false, ", "")), &[])?;
    let series =
        |host: &Host| host.sh("curl -s 127.0.0.1:9473/metrics").map(|page| page.lines().count());
    // The end of a veth goes only with the last hold on the namespace of the other.
    let traces = || {
        let devices = node.pair.server.sh("ip -oneline link")?.lines().count();
        anyhow::Ok([daemon.process.descriptors()?.len(), series(&node.pair.server)?, devices])
    };
    let _stays = tenant(&node)?;
    wait_for_replicas(&daemon, 1)?;
    thread::sleep(secs(1));
    let (before, mut times) = (traces()?, Vec::new());
    for _ in 0..count / batch {
        let tenants: Vec<_> = (0..batch).map(|_| tenant(&node)).collect::<Result<_>>()?;
        times.push(wait_for_replicas(&daemon, 1 + batch)?);
        drop(tenants);
        wait_for_replicas(&daemon, 1)?;
    }
    let is_clean = || Ok(traces()?.iter().zip(before).all(|(now, before)| *now <= before));
    let waited = wait_until("nothing is left", secs(20), is_clean);
    ensure!(
        waited.is_ok(),
        "descriptors, lines of metrics and devices were {before:?}, and are {:?}",
        traces()?
    );
    Ok(times)
}
