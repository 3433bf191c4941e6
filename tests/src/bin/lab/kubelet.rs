//! From `helm install` to a protected pod, with a real kubelet and containerd in a virtual machine.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    path::Path,
    process::{ChildStdout, Stdio},
    thread::sleep,
};

use anyhow::{Context, Result, bail, ensure};
use lab::{
    cluster::Cluster,
    documented,
    host::{Host, Process, output},
    secs, wait_until,
};
use serde_json::{Value, json};

/// A client on another network than the pods', which the node routes for.
const CLIENT: &str = "ip netns add client; ip link add near up type veth peer name far netns client; \
    ip address add 192.0.2.1/24 dev near; ip -n client address add 192.0.2.2/24 dev far; \
    ip -n client link set far up; ip -n client route add default via 192.0.2.1";
const PAGE: &str = "docs/containers.md";
const SHEDDER: &str = "kubectl exec --namespace shedder daemonset/shedder -- shedder";

struct Machine {
    qemu: Process,
    console: Lines<BufReader<ChildStdout>>,
}

impl Machine {
    fn boot(host: &Host, kernel: &Path, initramfs: &Path, token: &str) -> Result<Self> {
        // The API server reaches the kubelet at the node's address. QEMU hides only a loopback source.
        host.sh("ip route add local 10.0.2.15 dev lo src 127.0.0.1")?;
        let mut qemu = host.command("timeout");
        // Its network ends in this test host, whose loopback it reaches as 10.0.2.1.
        qemu.args("--foreground 900 qemu-system-x86_64 -accel tcg -cpu max -m 3072 -smp 2 -nodefaults -display none -serial stdio -no-reboot".split(' '));
        qemu.args(
            "-netdev user,id=a,host=10.0.2.1,hostfwd=tcp:10.0.2.15:10250-:10250 -device virtio-net-pci,netdev=a,romfile= -append"
                .split(' '),
        );
        qemu.arg(format!("console=ttyS0 quiet panic=-1 mitigations=off token={token}"));
        qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
        let mut qemu = Process::spawn(qemu.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let console = BufReader::new(qemu.0.stdout.take().context("no console")?).lines();
        let mut machine = Self { qemu, console };
        machine.read_until("NODE IS UP").map(|_| machine)
    }

    fn read_until(&mut self, marker: &str) -> Result<String> {
        let mut text = String::new();
        while !text.contains(marker) {
            let line = self.console.next().context("the machine has stopped")??;
            println!("[node] {}", line.trim_end());
            text += &(line + "\n");
        }
        Ok(text)
    }

    fn succeeds(&mut self, script: &str) -> Result<bool> {
        writeln!(self.qemu.0.stdin.as_mut().context("no console")?, "{script}")?;
        Ok(self.read_until("STATUS ")?.contains("STATUS 0"))
    }

    fn run(&mut self, script: &str) -> Result<()> {
        ensure!(self.succeeds(script)?, "`{script}` failed");
        Ok(())
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // `timeout` hands it on.
        let _ = self.qemu.stop(rustix::process::Signal::TERM);
    }
}

fn deployment() -> Value {
    let probe = json!({ "tcpSocket": { "port": 8080 }, "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 1, "initialDelaySeconds": 10 });
    let serve =
        "for port in 8080 8443; do busybox httpd -p $port -h /usr/bin; done; busybox sleep 3600";
    let container = json!({ "name": "web", "image": "localhost/busybox:test", "args": ["sh", "-c", serve], "readinessProbe": probe, "livenessProbe": probe });
    let metadata = json!({ "labels": { "app": "web" } });
    let template = json!({ "metadata": metadata, "spec": { "containers": [container], "terminationGracePeriodSeconds": 1 } });
    json!({ "metadata": { "name": "web" }, "spec": { "selector": { "matchLabels": { "app": "web" } }, "template": template } })
}

pub fn run(kernel: &Path, initramfs: &Path) -> Result<()> {
    let host = Host::new()?;
    let cluster = Cluster::start(&host, true)?;
    let common = "--kubeconfig=admin --leader-elect=false --secure-port=0";
    let _controllers =
        cluster.spawn(&format!("kube-controller-manager {common} --root-ca-file=apiserver.crt"))?;
    let _scheduler = cluster.spawn(&format!("kube-scheduler {common}"))?;
    let mut machine = Machine::boot(&host, kernel, initramfs, &cluster.token)?;
    let outcome = check(&cluster, &mut machine);
    if outcome.is_err() {
        println!(
            "{}",
            output(&mut cluster.command("kubectl get nodes,pods,events --all-namespaces"))?
        );
        machine.succeeds(
            "tail -n 20 /var/log/kubelet /var/log/containerd /var/log/pods/*/*/* | cut -c 1-400",
        )?;
    }
    outcome
}

/// Runs the manual's three commands, which end in a dry run.
fn follow_the_manual(cluster: &Cluster) -> Result<()> {
    let commands = documented(&format!("{PAGE}#Kubernetes"), "sh")?;
    let [install, annotate, status] = commands.lines().collect::<Vec<_>>()[..] else {
        bail!("{PAGE} does not have three commands");
    };
    cluster.sh(install)?;
    cluster.call("POST /apis/apps/v1/namespaces/default/deployments", &deployment())?;
    cluster.sh(annotate)?;
    await_protection(cluster)?;
    let status = cluster.sh(status)?;
    ensure!(status.contains("dry"), "it is no dry run: {status}");
    Ok(())
}

fn await_protection(cluster: &Cluster) -> Result<()> {
    for what in ["--namespace shedder daemonset/shedder", "deployment/web"] {
        cluster.sh(&format!("kubectl rollout status --timeout 4m {what}"))?;
    }
    let is_protected = || {
        sleep(secs(1));
        let has_one_pod = cluster.sh("kubectl get pods --output name")?.lines().count() == 1;
        let status = cluster.sh(&format!("{SHEDDER} status"));
        Ok(has_one_pod && status.is_ok_and(|status| status.contains("default/web")))
    };
    wait_until("the pod is protected", secs(90), is_protected)
        .map(drop)
        .with_context(|| format!("{:?}", cluster.sh(&format!("{SHEDDER} status"))))
}

fn check(cluster: &Cluster, machine: &mut Machine) -> Result<()> {
    follow_the_manual(cluster)?;
    cluster.install(&documented(PAGE, "yaml")?)?;
    await_protection(cluster)?;
    let status = || {
        let pods = cluster.call("GET /api/v1/namespaces/default/pods", &Value::Null)?;
        anyhow::Ok(pods["items"][0]["status"].clone())
    };
    let before = status()?;
    let address = before["podIP"].as_str().context("the pod has no address")?;
    machine.run(CLIENT)?;
    for (keep, expected) in [(2, [true; 2]), (1, [true, false]), (0, [false; 2])] {
        cluster.sh(&format!(
            "{SHEDDER} override --service default/web --keep-tier {keep} --for 10m"
        ))?;
        for (port, is_served) in [8443, 8080].into_iter().zip(expected) {
            let call = format!(
                "echo | ip netns exec client timeout 3 busybox nc {address} {port} >/dev/null"
            );
            ensure!(machine.succeeds(&call)? == is_served, "port {port} at keep-tier {keep}");
        }
    }
    sleep(secs(15));
    println!("{}", cluster.sh(&format!("{SHEDDER} status"))?);
    let after = status()?;
    ensure!(after == before, "a probe failed at keep-tier 0: {after}");
    cluster.sh("kubectl rollout restart --namespace shedder daemonset/shedder")?;
    await_protection(cluster)?;
    let incidents = cluster.sh(&format!("{SHEDDER} incidents"))?;
    ensure!(incidents.contains("default/web"), "a new pod lost the incidents: {incidents}");
    println!("The pod shed by tier, and its probes passed at keep-tier 0.");
    Ok(())
}
