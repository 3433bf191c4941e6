//! A .deb and a tarball for each architecture, and one OCI image for all.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    architecture::Architecture,
    files::{copy, empty, write},
    setup,
    shell::{output, run, target_dir, workspace},
};

/// Where each file or directory of the repository goes.
const FILES: [(&str, &str); 13] = [
    ("shedder-user/dist/shedder.toml", "etc/shedder/shedder.toml"),
    ("shedder-user/dist/shedder.service", "usr/lib/systemd/system/shedder.service"),
    ("shedder-user/dist/alerts.yml", "usr/share/shedder/alerts.yml"),
    ("shedder-user/dist/dashboard.json", "usr/share/shedder/dashboard.json"),
    ("shedder-user/dist/examples", "usr/share/shedder/examples"),
    ("shedder-user/dist/chart", "usr/share/shedder/chart"),
    ("shedder-user/dist/containers.conf", "usr/share/shedder/containers.conf"),
    ("shedder-user/dist/decide.conf", "usr/share/shedder/decide.conf"),
    ("shedder-user/dist/proxies", "usr/share/shedder/proxies"),
    ("docs", "usr/share/doc/shedder/docs"),
    ("README.md", "usr/share/doc/shedder/README.md"),
    ("LICENSE-MIT", "usr/share/doc/shedder/copyright"),
    ("LICENSE-APACHE", "usr/share/doc/shedder/LICENSE-APACHE"),
];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/shedder"),
    ("zsh", "usr/share/zsh/vendor-completions/_shedder"),
    ("fish", "usr/share/fish/vendor_completions.d/shedder.fish"),
];
/// The service is never started by installing: its configuration needs the host's interface first.
const SCRIPTS: [(&str, &str); 2] = [
    ("postinst", "systemctl daemon-reload; systemctl try-restart shedder.service"),
    ("prerm", "[ \"$1\" != remove ] || systemctl disable --now shedder.service"),
];

/// Lays out under `root` what the packages install.
pub fn install(binary: &Path, root: &Path) -> Result<()> {
    copy(binary, &root.join("usr/bin/shedder"))?;
    FILES.iter().try_for_each(|(from, to)| copy(&workspace().join(from), &root.join(to)))?;
    for (shell, path) in COMPLETIONS {
        write(&root.join(path), output(Command::new(binary).args(["completions", shell]))?)?;
    }
    let pages = root.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    output(Command::new(binary).arg("manual").arg(&pages))?;
    output(Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(pages))?;
    output(Command::new("chmod").args(["--recursive", "u=rwX,go=rX"]).arg(root)).map(drop)
}

pub fn image(binaries: &[(Architecture, &Path)], archive: &Path) -> Result<()> {
    crate::image::build(binaries, env!("CARGO_PKG_VERSION"), &["run"], archive)
}

/// Returns the directory that they are in.
pub fn build(architectures: &[Architecture]) -> Result<PathBuf> {
    setup::tools(&[("dpkg-deb", "dpkg")])?;
    // It writes the manual pages and completions for all.
    let own = Architecture::OWN.build()?;
    let binaries: Vec<_> = architectures.iter().map(|it| it.build()).collect::<Result<_>>()?;
    let binaries: Vec<_> =
        architectures.iter().copied().zip(binaries.iter().map(|it| &**it)).collect();
    let out = empty(target_dir().join("package"))?;
    binaries.iter().try_for_each(|it| pack(*it, &own, &out))?;
    image(&binaries, &out.join(format!("shedder-{}-image.tar", env!("CARGO_PKG_VERSION"))))?;
    eprintln!("xtask: the packages are in {}", out.display());
    Ok(out)
}

fn pack((architecture, binary): (Architecture, &Path), own: &Path, out: &Path) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    let name = format!("shedder-{version}-{}-linux", architecture.machine());
    let root = out.join(&name);
    install(own, &root)?;
    copy(binary, &root.join("usr/bin/shedder"))?;
    run(Command::new("tar")
        .args(["--owner=0", "--group=0", "--sort=name", "-czf", &format!("{name}.tar.gz"), &name])
        .current_dir(out))?;

    let libc = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let control = format!(
        "Package: shedder\nVersion: {version}\nArchitecture: {}\nMaintainer: The shedder contributors\n\
         Depends: libc6 (>= {}), libgcc-s1\nSection: net\nPriority: optional\n\
         Description: priority load shedding in the Linux kernel\n \
         Refuses low-priority connections in XDP while a service is overloaded.\n",
        architecture.name(),
        libc.trim().trim_start_matches("glibc ")
    );
    let debian = root.join("DEBIAN");
    write(&debian.join("control"), control)?;
    write(&debian.join("conffiles"), "/etc/shedder/shedder.toml\n")?;
    for (script, commands) in SCRIPTS {
        write(
            &debian.join(script),
            format!("#!/bin/sh\nif [ -d /run/systemd/system ]; then\n  {commands}\nfi\nexit 0\n"),
        )?;
        fs::set_permissions(debian.join(script), fs::Permissions::from_mode(0o755))?;
    }
    fs::set_permissions(&debian, fs::Permissions::from_mode(0o755))?;
    run(Command::new("dpkg-deb").args(["--root-owner-group", "--build"]).args([&root, out]))?;
    Ok(fs::remove_dir_all(root)?)
}
