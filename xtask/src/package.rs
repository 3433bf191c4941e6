//! A .deb and a tarball, from one tree, and an OCI image.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use anyhow::Result;

use crate::{
    files::{copy, write},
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

pub fn image(binary: &Path, archive: &Path) -> Result<()> {
    crate::image::build(binary, env!("CARGO_PKG_VERSION"), &["run"], archive)
}

pub fn build(binary: &Path) -> Result<()> {
    let (out, version) = (target_dir().join("package"), env!("CARGO_PKG_VERSION"));
    let name = format!("shedder-{version}-{}-linux", std::env::consts::ARCH);
    let root = out.join(&name);
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    install(binary, &root)?;
    run(Command::new("tar")
        .args(["--owner=0", "--group=0", "--sort=name", "-czf", &format!("{name}.tar.gz"), &name])
        .current_dir(&out))?;

    let architecture = output(Command::new("dpkg").arg("--print-architecture"))?;
    let libc = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let control = format!(
        "Package: shedder\nVersion: {version}\nArchitecture: {}\nMaintainer: The shedder contributors\n\
         Depends: libc6 (>= {}), libgcc-s1\nSection: net\nPriority: optional\n\
         Description: priority load shedding in the Linux kernel\n \
         Refuses low-priority connections in XDP while a service is overloaded.\n",
        architecture.trim(),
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
    run(Command::new("dpkg-deb").args(["--root-owner-group", "--build"]).args([&root, &out]))?;
    fs::remove_dir_all(root)?;
    image(binary, &out.join(format!("shedder-{version}-image.tar")))?;
    eprintln!("xtask: the packages are in {}", out.display());
    Ok(())
}
