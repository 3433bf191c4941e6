//! Watching this node's pods, whatever becomes of the API server.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1 as api;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};
use tokio::sync::mpsc;

use super::{
    cluster::{Cluster, Complaints},
    events::{self, Notice},
    pods::Pods,
};
use crate::{
    config::{ConfigError, Source},
    text::printable,
};

/// A server that vanishes without a word is noticed soon after a watch should have ended.
const WATCH_SECONDS: u32 = 30;
const CONNECT_TIME: Duration = Duration::from_secs(1);
/// The pause before the next request doubles between these, until a watch has lasted.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(30)];
const LASTING_WATCH: Duration = Duration::from_secs(5);
const QUEUED_NOTICES: usize = 256;
const GONE: u16 = 410;

struct Watcher<F> {
    api: Api<api::Pod>,
    selector: String,
    flags: Source,
    pods: Pods,
    /// Where the next watch goes on from.
    version: Option<String>,
    watching_since: Option<Instant>,
    outage: Option<String>,
    notices: mpsc::Sender<Notice>,
    complaints: mpsc::UnboundedReceiver<(String, String)>,
    told: Cluster,
    tell: F,
}

/// The work of a thread that calls `tell` at every change. It is an error if there are no credentials.
pub fn watcher(
    flags: Source,
    tell: impl Fn(Cluster) + Send + 'static,
) -> Result<(impl FnOnce() + Send + 'static, Complaints)> {
    let node = std::env::var("NODE_NAME").unwrap_or_default().trim().to_owned();
    if node.is_empty() {
        bail!(ConfigError("--kubernetes needs the node's name; set NODE_NAME".into()));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let connect = async {
        let mut config = kube::Config::infer().await?;
        config.connect_timeout = Some(CONNECT_TIME);
        config.read_timeout = Some(Duration::from_secs((WATCH_SECONDS + 10).into()));
        anyhow::Ok(Client::try_from(config)?)
    };
    // The caller is within a runtime of its own.
    let client = std::thread::scope(|scope| {
        scope.spawn(|| runtime.block_on(connect)).join().expect("no panic")
    });
    let client = match client {
        Ok(client) => client,
        Err(error) => {
            runtime.shutdown_background();
            bail!(ConfigError(format!(
                "cannot use the cluster ({error}); run in a pod with a service account, or set KUBECONFIG"
            )));
        }
    };
    let ((notices, posted), (to_pods, complaints)) =
        (mpsc::channel(QUEUED_NOTICES), mpsc::unbounded_channel());
    let (pods, version, watching_since, outage, told) = Default::default();
    let (api, selector) = (Api::all(client.clone()), format!("spec.nodeName={node}"));
    let watcher = Watcher {
        api,
        selector,
        flags,
        pods,
        version,
        watching_since,
        outage,
        notices,
        complaints,
        told,
        tell,
    };
    runtime.spawn(events::post(client, node, posted));
    Ok((move || runtime.block_on(watcher.run()), to_pods))
}

impl<F: Fn(Cluster)> Watcher<F> {
    async fn run(mut self) {
        let mut pause = PAUSES[0];
        loop {
            self.watching_since = None;
            if let Err(error) = self.follow().await {
                // The first cause stands for the whole outage.
                self.outage
                    .get_or_insert_with(|| printable(&format!("{error}: {}", error.root_cause())));
                self.publish();
            }
            let has_lasted = self.watching_since.is_some_and(|it| it.elapsed() > LASTING_WATCH);
            pause = if has_lasted { PAUSES[0] } else { (2 * pause).min(PAUSES[1]) };
            // At random, so that a cluster's nodes do not all come back at once.
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    fn publish(&mut self) {
        let outage =
            self.outage.iter().map(|why| format!("{why}; the pods that are known stay protected"));
        let cluster = Cluster {
            pods: self.pods.running(),
            warnings: outage.chain(self.pods.warnings()).collect(),
        };
        if cluster != self.told {
            self.told = cluster.clone();
            (self.tell)(cluster);
        }
    }

    fn update(&mut self, pod: &api::Pod) {
        for (pod, message) in self.pods.update(pod, &self.flags) {
            let _ = self.notices.try_send(Notice { pod, reason: "InvalidAnnotation", message });
        }
    }

    async fn list(&mut self) -> Result<String> {
        // From the server's cache, which spares etcd. The watch brings what that lacks.
        let all = self.api.list(&ListParams::default().fields(&self.selector).match_any()).await;
        let all = all.context("cannot list the node's pods")?;
        self.pods.retain(|uid| all.iter().any(|pod| pod.uid().as_deref() == Some(uid)));
        all.iter().for_each(|pod| self.update(pod));
        self.publish();
        Ok(all.metadata.resource_version.unwrap_or_default())
    }

    /// Returns when the server ends the watch.
    async fn follow(&mut self) -> Result<()> {
        // After any failure, a list is the surest way to catch up.
        let version = match self.version.take() {
            Some(version) => version,
            None => self.list().await?,
        };
        let parameters = WatchParams::default().fields(&self.selector).timeout(WATCH_SECONDS);
        let api = self.api.clone();
        let mut changes =
            pin!(api.watch(&parameters, &version).await.context("cannot watch the node's pods")?);
        let mut version = Some(version.clone());
        (self.outage, self.watching_since) = (None, Some(Instant::now()));
        loop {
            self.publish();
            let change = tokio::select! {
                change = changes.try_next() => change.context("lost the watch on the node's pods")?,
                Some((uid, message)) = self.complaints.recv() => {
                    let notice = self.pods.reference(&uid).map(|pod| Notice { pod, reason: "NotProtected", message });
                    notice.into_iter().for_each(|notice| _ = self.notices.try_send(notice));
                    continue;
                }
            };
            version = match change {
                None => break,
                Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => {
                    self.update(&pod);
                    pod.resource_version()
                }
                Some(WatchEvent::Deleted(pod)) => {
                    self.pods.retain(|uid| pod.uid().as_deref() != Some(uid));
                    pod.resource_version()
                }
                Some(WatchEvent::Bookmark(mark)) => Some(mark.metadata.resource_version),
                Some(WatchEvent::Error(status)) if status.code == GONE => return Ok(()),
                Some(WatchEvent::Error(status)) => {
                    bail!("cannot watch the node's pods: {}", status.message)
                }
            };
        }
        self.version = version;
        Ok(())
    }
}
