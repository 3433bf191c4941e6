//! A real API server and etcd on a test host, with the chart installed.

use std::{
    fs::{self, File},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    cgroup::Cgroup,
    daemon::{Daemon, Files, shedder},
    host::{Host, Process, output},
    node::{Node, Tenant},
    secs, source, wait_until,
};

pub const PROGRAMS: [&str; 5] = ["etcd", "kube-apiserver", "kubectl", "helm", "curl"];

const STATE: &str = "/var/lib/shedder";

pub struct Cluster<'a> {
    pub api_server: Option<Process>,
    _etcd: Process,
    /// An administrator's.
    pub token: String,
    /// Whether pods get service accounts, which takes a controller manager.
    has_controllers: bool,
    host: &'a Host,
    files: Files,
}

impl<'a> Cluster<'a> {
    pub fn start(host: &'a Host, has_controllers: bool) -> Result<Self> {
        let (files, token) = (Files::new("")?, format!("{:032x}", fastrand::u128(..)));
        fs::write(files.path("tokens"), format!("{token},admin,admin,system:masters\n"))?;
        let key = rcgen::KeyPair::generate()?;
        fs::write(files.path("accounts.key"), key.serialize_pem() + &key.public_key_pem())?;
        let _etcd =
            Process::spawn(host.command("etcd").current_dir(files.path("")).stderr(Stdio::null()))?;
        let mut cluster = Self { api_server: None, _etcd, token, has_controllers, host, files };
        cluster.write_kubeconfig("admin", &cluster.token)?;
        cluster.start_api_server().map(|()| cluster)
    }

    fn write_kubeconfig(&self, name: &str, token: &str) -> Result<()> {
        let cluster = json!({ "server": "https://127.0.0.1", "certificate-authority": self.files.path("apiserver.crt") });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{ "name": "lab", "cluster": cluster }],
            "users": [{ "name": "lab", "user": { "token": token } }],
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        });
        Ok(fs::write(self.files.path(name), config.to_string())?)
    }

    /// A program with the administrator's credentials, in the cluster's directory.
    pub fn command(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = self.host.command(program);
        command.args(arguments.split_whitespace()).current_dir(self.files.path(""));
        command.env("KUBECONFIG", self.files.path("admin")).env("HOME", self.files.path(""));
        command
    }

    /// Runs a line as an administrator would type it in the repository.
    pub fn sh(&self, line: &str) -> Result<String> {
        output(self.command("sh -ec").arg(line).current_dir(source("")))
    }

    pub fn spawn(&self, line: &str) -> Result<Process> {
        let log = File::options().create(true).append(true).open(self.files.path("log"))?;
        Process::spawn(self.command(line).stderr(log))
    }

    pub fn start_api_server(&mut self) -> Result<()> {
        self.api_server = Some(self.start_server_on(443)?);
        Ok(())
    }

    /// Another API server on the same etcd.
    pub fn start_server_on(&self, port: u16) -> Result<Process> {
        let mut server = self.spawn(&format!(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=. --secure-port={port} --bind-address=127.0.0.1
             --advertise-address=10.0.2.1 --service-cluster-ip-range=10.0.2.0/28 --endpoint-reconciler-type=none
             --kubelet-preferred-address-types=InternalIP --token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=https://lab.example
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key {}",
            if self.has_controllers { "" } else { "--disable-admission-plugins=ServiceAccount" }
        ))?;
        let is_ready = || {
            ensure!(server.0.try_wait()?.is_none(), "the API server has ended");
            Ok(self.request(port, "GET /readyz", &Value::Null).is_ok())
        };
        let log = || fs::read_to_string(self.files.path("log")).unwrap_or_default();
        wait_until("the API server is ready", secs(90), is_ready).with_context(log).map(|_| server)
    }

    /// Sends a method and a path to the API server on a port.
    pub fn request(&self, port: u16, line: &str, body: &Value) -> Result<Value> {
        let (method, path) = line.split_once(' ').context("no path")?;
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let mut curl = self.command(&format!("curl -sS --fail-with-body --cacert apiserver.crt -X {method} https://127.0.0.1:{port}{path}"));
        curl.args([
            "-H",
            &format!("Authorization: Bearer {}", self.token),
            "-H",
            &format!("Content-Type: application/{kind}"),
        ]);
        let body = (!body.is_null()).then(|| ["--data-binary".into(), body.to_string()]);
        Ok(serde_json::from_str(&output(curl.args(body.iter().flatten()))?).unwrap_or_default())
    }

    pub fn call(&self, line: &str, body: &Value) -> Result<Value> {
        self.request(443, line, body)
    }

    /// Installs the chart with these values, as the manual does.
    pub fn install(&self, values: &str) -> Result<()> {
        fs::write(self.files.path("values.yaml"), values)?;
        let mut helm = self.command("helm upgrade --install shedder --namespace shedder --create-namespace --values values.yaml");
        output(helm.arg(source("shedder-user/dist/chart"))).map(drop)
    }

    /// Runs the daemon with the installed chart's arguments, configuration, capabilities and service account.
    pub fn daemon(&self) -> Result<Daemon> {
        let get = |group: &str, kind: &str| {
            self.call(&format!("GET /{group}/v1/namespaces/shedder/{kind}/shedder"), &Value::Null)
        };
        let (config, set) = (get("api", "configmaps")?, get("apis/apps", "daemonsets")?);
        let container = &set["spec"]["template"]["spec"]["containers"][0];
        let texts = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone());
        let token = output(&mut self.command("kubectl create token shedder --namespace shedder"))?;
        self.write_kubeconfig("daemon", token.trim())?;

        let files =
            Files::new(config["data"]["shedder.toml"].as_str().context("no configuration")?)?;
        let added = texts(&container["securityContext"]["capabilities"]["add"])?;
        let mut command = self.host.command("setpriv");
        command
            .arg(format!("--bounding-set=-all,+{}", added.join(",+").to_lowercase()))
            .arg(shedder());
        command.env("NODE_NAME", "node").env("KUBECONFIG", self.files.path("daemon"));
        let arguments = texts(&container["args"])?;
        ensure!(arguments[0] == "run", "the chart runs {arguments:?}");
        let pod = &set["spec"]["template"]["spec"];
        let mounts = [&container["volumeMounts"], &pod["volumes"]].map(Value::to_string);
        ensure!(mounts.iter().all(|it| it.contains(STATE)), "{STATE} is not the node's");
        let state = files.path("state").to_string_lossy().into_owned();
        let arguments: Vec<_> = arguments.iter().map(|it| it.replace(STATE, &state)).collect();
        let flags: Vec<_> = arguments[1..].iter().map(String::as_str).collect();
        Daemon::launch(&mut files.run(command, &flags)?, files)
    }

    /// Makes a pod on the node, and plays the kubelet. `changes` are laid over the top of its metadata and spec.
    pub fn pod(
        &self,
        node: &Node,
        namespace: &str,
        name: &str,
        changes: [Value; 2],
    ) -> Result<Tenant> {
        let probe = json!({ "httpGet": { "port": "web" } });
        let container = json!({ "name": "app", "image": "app", "ports": [{ "name": "web", "containerPort": 8080 }], "readinessProbe": probe });
        let mut pod = json!({ "metadata": { "name": name }, "spec": { "nodeName": "node", "containers": [container] } });
        for (part, changes) in ["metadata", "spec"].into_iter().zip(changes) {
            changes
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, value)| pod[part][key] = value.clone());
        }
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        let made = self.call(&format!("POST {pods}"), &pod)?;
        let uid = made["metadata"]["uid"].as_str().context("no UID")?.replace('-', "_");
        let tenant = Tenant::new(node.guest()?, Cgroup::new(&format!("kubepods-pod{uid}.slice"))?)?;
        let address = tenant.guest.address;
        let status = json!({ "status": { "phase": "Running", "podIP": address, "podIPs": [{ "ip": address }] } });
        self.call(&format!("PATCH {pods}/{name}/status"), &status).map(|_| tenant)
    }
}

/// Changes for [`Cluster::pod`] that are only annotations.
pub fn annotated(annotations: Value) -> [Value; 2] {
    [json!({ "annotations": annotations }), Value::Null]
}
