//! From `helm install` to a protected pod, with a real kubelet and containerd in a virtual machine.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    path::Path,
    process::{ChildStdout, Stdio},
    thread::sleep,
};

use anyhow::{Context, Result, ensure};
use lab::{
    cluster::Cluster,
    host::{Host, Process, output},
    secs, wait_until,
};
use serde_json::{Value, json};

const PATIENCE_SECONDS: u64 = 240;
/// A client on another network than the pods', which the node routes for.
const CLIENT: &str = "ip netns add client; ip link add near up type veth peer name far netns client; \
    ip address add 192.0.2.1/24 dev near; ip -n client address add 192.0.2.2/24 dev far; \
    ip -n client link set far up; ip -n client route add default via 192.0.2.1";
/// As `kubectl exec` would, which needs a way from the API server to the kubelet.
const SHEDDER: &str = "ctr -n k8s.io tasks exec --exec-id $$ \
    $(ctr -n k8s.io containers list -q 'labels.\"io.kubernetes.container.name\"==shedder') shedder";

struct Machine {
    qemu: Process,
    console: Lines<BufReader<ChildStdout>>,
}

impl Machine {
    fn boot(host: &Host, kernel: &Path, initramfs: &Path, token: &str) -> Result<Self> {
        let mut qemu = host.command("timeout");
        // Its network ends in this test host, whose loopback it reaches as 10.0.2.1.
        qemu.args("--foreground 900 qemu-system-x86_64 -accel tcg -cpu max -m 3072 -smp 2 -nodefaults -display none -serial stdio -no-reboot".split(' '));
        qemu.args(
            "-netdev user,id=a,host=10.0.2.1 -device virtio-net-pci,netdev=a,romfile= -append"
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
    let probe = json!({ "tcpSocket": { "port": 8083 }, "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 1, "initialDelaySeconds": 10 });
    let serve = "for port in 8080 8081 8083; do busybox httpd -p $port -h /usr/bin; done; busybox sleep 3600";
    let container = json!({ "name": "web", "image": "localhost/busybox:test", "args": ["sh", "-c", serve], "readinessProbe": probe, "livenessProbe": probe });
    let metadata = json!({ "labels": { "app": "web" }, "annotations": { "shedder/ports": "8080, 8081=P0, 8083=P3" } });
    let template = json!({ "metadata": metadata, "spec": { "containers": [container] } });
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

fn check(cluster: &Cluster, machine: &mut Machine) -> Result<()> {
    cluster.install("dry-run: false")?;
    cluster.call("POST /apis/apps/v1/namespaces/default/deployments", &deployment())?;
    let status = |namespace: &str| {
        let pods =
            cluster.call(&format!("GET /api/v1/namespaces/{namespace}/pods"), &Value::Null)?;
        anyhow::Ok(pods["items"][0]["status"].clone())
    };
    for namespace in ["shedder", "default"] {
        wait_until(&format!("the pod in {namespace} is ready"), secs(PATIENCE_SECONDS), || {
            sleep(secs(2));
            Ok(status(namespace)?["containerStatuses"][0]["ready"] == true)
        })?;
    }
    let before = status("default")?;
    let address = before["podIP"].as_str().context("the pod has no address")?;
    machine.run(CLIENT)?;
    wait_until("it is protected", secs(60), || {
        machine.succeeds(&format!("{SHEDDER} status | grep default/web"))
    })?;
    for (keep, expected) in [(3, [true; 3]), (2, [true, true, false]), (0, [true, false, false])] {
        machine.run(&format!(
            "{SHEDDER} override --service default/web --keep-tier {keep} --for 10m"
        ))?;
        for (port, is_served) in [8081, 8080, 8083].into_iter().zip(expected) {
            let call = format!(
                "echo | ip netns exec client timeout 3 busybox nc {address} {port} >/dev/null"
            );
            ensure!(machine.succeeds(&call)? == is_served, "port {port} at keep-tier {keep}");
        }
    }
    sleep(secs(15));
    machine.run(&format!("{SHEDDER} status"))?;
    let after = status("default")?;
    ensure!(after == before, "a probe failed at keep-tier 0: {after}");
    println!("The pod shed by tier, and its probes passed at keep-tier 0.");
    Ok(())
}
