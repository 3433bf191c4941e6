//! `run --kubernetes` against a real API server, as the chart runs it. Namespaces and cgroups play the pods.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use lab::{
    calls::Front,
    cluster::{Cluster, PROGRAMS, annotated},
    containers::wait_for_replicas,
    daemon::{Daemon, Files, shedder},
    host::{Host, output},
    load::{Load, mix},
    node::{Node, PORT, Tenant},
    peers::Prometheus,
    secs,
    server::{self, Server, Style},
    source, wait_until, wire,
};
use serde_json::{Value, json};
use shedder_common::Tier;

use crate::{
    calls::{call, patient_snippets},
    rig::{assert_has, at, documented, need, outcome, scrape, tiers_connecting},
};

crate::tests![
    annotations_protect_pods_whatever_their_authors_and_the_api_server_do,
    an_unfit_node_says_why_and_stays_up
];

const PAGE: &str = "docs/containers.md";
const WEB: &str = "/api/v1/namespaces/default/pods/web-5d4f8-abcde";

struct Scene<'a> {
    daemon: Daemon,
    web: Tenant,
    cluster: Cluster<'a>,
    node: &'a Node,
}

impl Scene<'_> {
    fn annotate(&self, port: u16, annotations: Value) -> Result<()> {
        self.cluster
            .request(
                port,
                &format!("PATCH {WEB}"),
                &json!({ "metadata": { "annotations": annotations } }),
            )
            .map(drop)
    }

    fn ports(&self) -> Result<Vec<String>> {
        Ok(self.daemon.status()?.services.into_iter().flat_map(|service| service.ports).collect())
    }

    fn wait_for_ports(&self, ports: &[&str]) -> Result<Duration> {
        let waited =
            wait_until(
                &format!("the ports are {ports:?}"),
                secs(20),
                || Ok(self.ports()? == ports),
            );
        waited.inspect(|time| print!("{time:.2?} ")).with_context(|| self.daemon.log())
    }

    fn wait_for_event(&self, pod: &str, part: &str) -> Result<()> {
        let path = format!(
            "GET /api/v1/namespaces/default/events?fieldSelector=involvedObject.name={pod}"
        );
        let is_there =
            || Ok(self.cluster.call(&path, &Value::Null)?["items"].to_string().contains(part));
        wait_until(&format!("an Event says {part:?}"), secs(20), is_there)
            .with_context(|| self.daemon.log())
            .map(drop)
    }
}

/// One test, since an API server takes long to start.
fn annotations_protect_pods_whatever_their_authors_and_the_api_server_do() -> Result<()> {
    need(&[&PROGRAMS[..], &["nft", "setpriv", "prometheus"]].concat())?;
    let node = &Node::new()?;
    let cluster = Cluster::start(&node.pair.server, false)?;
    the_chart_is_a_dry_run_by_default(&cluster)?;
    cluster.install(&documented(PAGE, "yaml")?)?;
    let quota =
        cluster.call("GET /api/v1/namespaces/shedder/resourcequotas/shedder", &Value::Null)?;
    assert_has(&quota["spec"]["scopeSelector"].to_string(), &["system-node-critical"]);
    let owner = json!([{ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d4f8", "uid": "1", "controller": true }]);
    let metadata = json!({ "labels": { "pod-template-hash": "5d4f8" }, "ownerReferences": owner });
    let web = cluster.pod(node, "default", "web-5d4f8-abcde", [metadata, Value::Null])?;
    let mut scene = Scene { daemon: cluster.daemon()?, web, cluster, node };
    let _listener = scene.web.guest.host.enter(|| server::listen(PORT))?;

    scene.annotate(443, json!({ "shedder/ports": "8080, 8443=P1" }))?;
    scene.wait_for_ports(&["8080/tcp", "8443/tcp=P1"])?;
    let service = scene.daemon.service()?;
    assert_eq!(
        (&*service.name, &*service.replicas.context("no replicas")?[0].name),
        ("default/web", "web-5d4f8-abcde")
    );
    probes_pass_and_what_the_node_forwards_is_shed(&scene)?;
    assert_has(
        &fs::read_to_string(scene.daemon.files.path("state/incidents/1.json"))?,
        &["web-5d4f8-abcde"],
    );
    the_autoscalers_recipe_finds_a_pods_load(&scene)?;
    a_client_pod_is_marked_and_cannot_raise_itself(&scene)?;
    annotations_alone_give_calls_their_tiers(&scene)?;
    bad_annotations_get_an_event_and_change_nothing(&scene)?;
    what_is_known_outlasts_the_api_server(&mut scene)?;

    scene.annotate(443, json!({ "shedder/ports": null, "shedder/config": null }))?;
    scene.wait_for_ports(&[])?;
    assert_eq!(tiers_connecting(&node.pair.client, scene.web.guest.at(PORT)), 4);
    Ok(())
}

fn the_chart_is_a_dry_run_by_default(cluster: &Cluster) -> Result<()> {
    let render = |values: &str| {
        output(
            cluster
                .command(&format!("helm template shedder {values}"))
                .arg(source("shedder-user/dist/chart")),
        )
    };
    assert_has(&render("")?, &["--dry-run", "--metrics=127.0.0.1:9473"]);
    assert_has(
        &render("--set podMonitor.enabled=true --set podMonitor.labels.a=b")?,
        &["kind: PodMonitor", "--metrics=[$(NODE_IP)]:9473"],
    );
    assert!(render("--set dryRun=false").is_err());
    Ok(())
}

fn probes_pass_and_what_the_node_forwards_is_shed(
    Scene { daemon, web, node, .. }: &Scene,
) -> Result<()> {
    let (client, target) = (&node.pair.client, web.guest.at(PORT));
    node.publish(30080, &web.guest, true)?;
    // With SNAT it has the node's address, which is in the trusted pod network.
    daemon.keep(Tier::P1)?;
    assert_eq!(
        (tiers_connecting(client, at(false, 30080)), tiers_connecting(client, target)),
        (2, 0)
    );
    daemon.keep(Tier::P0)?;
    assert_eq!((tiers_connecting(&node.pair.server, target), daemon.service()?.exempt), (4, 4));

    // As Istio's ambient mode does to the kubelet's probes.
    let host = &node.pair.server;
    host.sh(&format!(
        "nft -f - <<'END'\ntable ip ambient {{\nchain out {{\ntype nat hook postrouting priority 0\nip daddr {} snat to 169.254.7.127\n}}\n}}\nEND",
        web.guest.address
    ))?;
    assert_eq!((tiers_connecting(host, target), daemon.service()?.exempt), (4, 8));
    host.sh("nft delete table ip ambient")?;

    wait_until("a proxy on the node makes it blind", secs(30), || {
        (0..5).try_for_each(|_| wire::connect(&node.pair.server, target, None, None).map(drop))?;
        Ok(daemon.service()?.blind.is_some_and(|why| why.contains("health probe")))
    })
    .map(drop)
}

/// The adapter's part is played here: it fills in its rule, and asks Prometheus.
fn the_autoscalers_recipe_finds_a_pods_load(
    Scene { daemon, node, cluster, .. }: &Scene,
) -> Result<()> {
    let autoscaler = documented("docs/autoscaling.md#The autoscaler", "yaml")?;
    cluster.sh(&format!("kubectl apply --validate=strict -f - <<'END'\n{autoscaler}\nEND"))?;
    let pod =
        cluster.pod(node, "default", "busy", annotated(json!({ "shedder/ports": "8080" })))?;
    let server = Server::start(&pod.guest.host, Style::Backlog, PORT, 200.0)?;
    pod.cgroup.adopt(&server.0)?;
    wait_for_replicas(daemon, 2)?;
    daemon.run("override --clear")?;
    let prometheus = Prometheus::start(&node.pair.server)?;
    Load::new(pod.guest.at(PORT), &[(secs(1), mix(200.0, 0.6)), (secs(4), mix(200.0, 4.0))])
        .run(&node.pair.client)?;
    let rule = documented("docs/autoscaling.md", "yaml")?;
    let query = rule.split('\'').nth(3).context("no query")?;
    let blanks = [
        ("Series", "shedder_load"),
        ("GroupBy", "pod"),
        ("LabelMatchers", "namespace='default',pod=~'busy|other'"),
    ];
    let query = blanks
        .iter()
        .fold(query.to_owned(), |it, (name, value)| it.replace(&format!("<<.{name}>>"), value));
    wait_until("Prometheus has it", secs(30), || {
        prometheus.has_data(&format!("max_over_time(({query})[1m:1s]) > 1"))
    })?;
    cluster
        .call("DELETE /api/v1/namespaces/default/pods/busy?gracePeriodSeconds=0", &Value::Null)?;
    wait_for_replicas(daemon, 1).map(drop)
}

fn a_client_pod_is_marked_and_cannot_raise_itself(
    Scene { daemon, web, node, cluster }: &Scene,
) -> Result<()> {
    let plain = cluster.pod(node, "default", "plain", annotated(json!({})))?;
    let batch =
        cluster.pod(node, "default", "batch", annotated(json!({ "shedder/tier": "P3" })))?;
    let connects = |from: &Tenant, mark| {
        wire::connect(&from.guest.host, web.guest.at(PORT), None, mark).is_ok()
    };
    daemon.keep(Tier::P2)?;
    wait_until("it is marked", secs(20), || Ok(!connects(&batch, None)))?;
    assert_eq!([connects(&plain, None), connects(&batch, Some(Tier::P0))], [true, false]);
    daemon.keep(Tier::P0)?;
    assert!(!connects(&plain, None), "a neighbour is no probe");
    daemon.keep(Tier::P3)?;
    assert!(connects(&batch, Some(Tier::P0)));
    for name in ["plain", "batch"] {
        cluster.call(
            &format!("DELETE /api/v1/namespaces/default/pods/{name}?gracePeriodSeconds=0"),
            &Value::Null,
        )?;
    }
    Ok(())
}

fn annotations_alone_give_calls_their_tiers(
    Scene { daemon, node, cluster, .. }: &Scene,
) -> Result<()> {
    let annotations =
        json!({ "shedder/ports": "8080", "shedder/config": Front::Interceptor.settings() });
    let (pod, snippets) =
        (cluster.pod(node, "default", "shop", annotated(annotations))?, patient_snippets()?);
    wait_for_replicas(daemon, 2)?;
    let _server = Front::Interceptor.start(&pod.guest.host, snippets.0.path())?;
    daemon.run("override --keep-tier 1 --for 1m --service default/shop")?;
    for (method, outcome) in [("Browse", "OK"), ("Search", "UNAVAILABLE")] {
        assert_has(&call(&node.pair.client, pod.guest.at(PORT), method)?, &[outcome]);
    }
    cluster
        .call("DELETE /api/v1/namespaces/default/pods/shop?gracePeriodSeconds=0", &Value::Null)?;
    wait_for_replicas(daemon, 1).map(drop)
}

fn bad_annotations_get_an_event_and_change_nothing(scene: &Scene) -> Result<()> {
    scene.annotate(
        443,
        json!({ "shedder/ports": "8080=P3", "shedder/config": "shed = \"requests\"\n" }),
    )?;
    scene.wait_for_ports(&["8080/tcp=P3"])?;
    let faults = [
        (json!({ "shedder/config": "cgroup = \"*\"" }), "is not allowed here"),
        (json!({ "shedder/config": "#".repeat(100_000) }), "limit of 8192 bytes"),
        (json!({ "shedder/config": null, "shedder/ports": "80\u{1b}[2J" }), "a port is 1 to 65535"),
        (json!({ "shedder/port": "80" }), "no such annotation"),
    ];
    for (annotations, expected) in faults {
        scene.annotate(443, annotations)?;
        scene.wait_for_event("web-5d4f8-abcde", expected)?;
        assert!(scene.ports()? == ["8080/tcp=P3"] && scene.daemon.service()?.sheds_requests());
    }
    assert!(!scene.daemon.log().contains('\u{1b}'));
    let changes =
        [json!({ "annotations": { "shedder/ports": "8080" } }), json!({ "hostNetwork": true })];
    let _on_host = scene.cluster.pod(scene.node, "default", "on-host", changes)?;
    scene.wait_for_event("on-host", "left alone")?;
    let _elsewhere = scene.cluster.pod(
        scene.node,
        "default",
        "far",
        [json!({ "annotations": { "shedder/ports": "1" } }), json!({ "nodeName": "other" })],
    )?;
    scene.annotate(443, json!({ "shedder/port": null, "shedder/ports": "8080" }))?;
    scene.wait_for_ports(&["8080/tcp"])?;
    wait_for_replicas(&scene.daemon, 1).map(drop)
}

fn what_is_known_outlasts_the_api_server(scene: &mut Scene) -> Result<()> {
    scene.cluster.api_server = None;
    let warns = |scene: &Scene| {
        anyhow::Ok(scene.daemon.status()?.warnings.concat().contains("stay protected"))
    };
    wait_until("it warns", secs(20), || warns(scene))?;
    scene.daemon.keep(Tier::P1)?;
    assert_eq!(tiers_connecting(&scene.node.pair.client, at(false, 30080)), 2);

    let other = scene.cluster.start_server_on(6443)?;
    scene.annotate(6443, json!({ "shedder/ports": "8080=P1" }))?;
    drop(other);
    scene.cluster.start_api_server()?;
    wait_until("it has backed off and come back", secs(60), || Ok(!warns(scene)?))?;
    scene.wait_for_ports(&["8080/tcp=P1"]).map(drop)
}

/// In a user namespace the capabilities are there, and the kernel refuses the programs all the same.
fn an_unfit_node_says_why_and_stays_up() -> Result<()> {
    let (host, files) = (Host::new()?, Files::new("")?);
    let run = |files: &Files, flags| {
        let mut command = host.command("unshare");
        command.args(["--user", "--map-root-user"]).arg(shedder()).env("NODE_NAME", "node");
        files.run(command, flags)
    };
    assert_eq!(outcome(&mut run(&files, &["--port", "80"])?)?.0, Some(1), "on a host it fails");
    let mut daemon =
        Daemon::launch(&mut run(&files, &["--kubernetes", "--metrics=[127.0.0.1]:9473"])?, files)?;
    assert_has(
        &daemon.run("status")?,
        &["nothing on this node is protected", "Linux 6.1 or later"],
    );
    assert_has(&scrape(&host)?, &["shedder_unfit 1"]);
    daemon.process.stop(rustix::process::Signal::TERM).map(drop)
}
