//! The annotated pods of this node. Nothing else uses `kube`, which the feature `kubernetes` turns on.

mod cluster;
#[cfg(feature = "kubernetes")]
mod events;
#[cfg(feature = "kubernetes")]
mod pods;
#[cfg(feature = "kubernetes")]
mod watch;

pub use cluster::{Cluster, Complaints, Pod};
#[cfg(feature = "kubernetes")]
pub use watch::watcher;

#[cfg(not(feature = "kubernetes"))]
pub fn watcher(
    _: crate::config::Source,
    _: impl Fn(Cluster),
) -> anyhow::Result<(fn(), Complaints)> {
    anyhow::bail!(crate::config::ConfigError(
        "this build has no Kubernetes client; use the package or the image, or build with `--features kubernetes`".into()
    ))
}
