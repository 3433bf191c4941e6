//! From cgroups to containers: their names and their network namespaces.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    path::{Path, PathBuf},
};

use crate::{
    procfs::cgroup::{self, Hierarchies},
    sockets::Namespace,
};

/// Of a cgroup's processes, so many are asked for their namespace.
const PROCESSES_ASKED: usize = 64;
/// Bounds the search for pods.
const CGROUPS_SEARCHED: usize = 4096;

/// The names of the cgroups that match, in the first hierarchy that has any.
pub fn matching(hierarchies: &Hierarchies, pattern: &str) -> Vec<PathBuf> {
    let found =
        hierarchies.all().map(|root| cgroup::matching(root, pattern)).find(|it| !it.is_empty());
    found.unwrap_or_default()
}

/// The network namespaces of a cgroup's processes, apart from the host's and ours. `None` if it has no process.
pub fn namespaces(
    hierarchies: &Hierarchies,
    name: &Path,
    proc: &Path,
) -> Option<std::io::Result<Vec<Namespace>>> {
    let pids = hierarchies
        .all()
        .map(|root| cgroup::processes(&root.join(name)))
        .find(|it| !it.is_empty())?;
    let of = |pid: &u32| Namespace::of_process(&proc.join(pid.to_string()));
    let (host, mut found, mut is_any_known) =
        (of(&1).unwrap_or_default(), Vec::<Namespace>::new(), false);
    for namespace in pids.iter().take(PROCESSES_ASKED).map(of) {
        match namespace {
            Ok(namespace) => {
                let is_known = found
                    .iter()
                    .chain([&host, &Namespace::Own])
                    .any(|it| it.key() == namespace.key());
                found.extend((!is_known).then_some(namespace));
                is_any_known = true;
            }
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Some(Err(error));
            }
            // It has exited.
            Err(_) => {}
        }
    }
    is_any_known.then_some(Ok(found))
}

/// What Docker, Podman or containerd call the container in a cgroup, or else that cgroup's own name.
pub fn short_name(cgroup: &Path) -> String {
    let last = cgroup.file_name().unwrap_or_default().to_string_lossy();
    let id = last.trim_end_matches(".scope").rsplit(['-', ':']).next().unwrap_or_default();
    let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    crate::text::printable(if is_id { &id[..12] } else { &last })
}

/// The UID of the pod that a kubelet made a cgroup for, under either of its drivers.
fn pod_uid(directory: &str) -> Option<String> {
    let uid = match directory.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => directory.strip_prefix("pod")?.into(),
    };
    (uid.len() >= 32 && uid.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit()))
        .then_some(uid)
}

/// Each pod's cgroup, by its UID. A pod may make cgroups within its own, so those are not looked at.
pub fn pod_cgroups(hierarchies: &Hierarchies) -> BTreeMap<String, PathBuf> {
    let search = |root: &PathBuf| {
        let (mut found, mut pending) = (BTreeMap::new(), VecDeque::from([PathBuf::new()]));
        for _ in 0..CGROUPS_SEARCHED {
            let Some(parent) = pending.pop_front() else { break };
            let entries = fs::read_dir(root.join(&parent)).into_iter().flatten().flatten();
            for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
                let name = parent.join(entry.file_name());
                match pod_uid(&entry.file_name().to_string_lossy()) {
                    Some(uid) => _ = found.entry(uid).or_insert(name),
                    // Users are given their own to divide as they like.
                    None if name == Path::new("user.slice") => {}
                    None => pending.push_back(name),
                }
            }
        }
        found
    };
    hierarchies.all().map(search).find(|found| !found.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_have_their_runtimes_short_names() {
        let id = "0123456789ab".to_owned() + &"f".repeat(52);
        for layout in [
            "docker/ID",
            "system.slice/docker-ID.scope",
            "machine.slice/libpod-ID.scope",
            "libpod_parent/libpod-ID",
            "default/ID",
            "a.slice/cri-containerd-ID.scope",
        ] {
            assert_eq!(short_name(layout.replace("ID", &id).as_ref()), "0123456789ab");
        }
        assert_eq!(short_name("lxc/shop-1".as_ref()), "shop-1");
    }

    #[test]
    fn pods_are_found_under_either_driver_and_version_but_never_within_another() {
        let uid =
            |digit: char| "00000000-1111-2222-3333-44444444444".to_owned() + &digit.to_string();
        let expected = [
            format!("kubepods/burstable/pod{}", uid('a')),
            format!(
                "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{}.slice",
                uid('b').replace('-', "_")
            ),
        ];
        for (hierarchy, marker) in [("", "cgroup.controllers"), ("cpu", "cgroup.procs")] {
            let root = tempfile::tempdir().unwrap();
            let forged = format!("{}/pod{}", expected[0], uid('c'));
            for name in expected.iter().chain([&forged, &"podman".into()]) {
                fs::create_dir_all(root.path().join(hierarchy).join(name)).unwrap();
            }
            fs::write(root.path().join(hierarchy).join(marker), "").unwrap();
            let found = pod_cgroups(&Hierarchies::under(root.path()));
            assert_eq!(
                found,
                [(uid('a'), (&expected[0]).into()), (uid('b'), (&expected[1]).into())].into()
            );
        }
    }
}
