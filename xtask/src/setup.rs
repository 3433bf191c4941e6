//! Installing what is missing.

use std::{os::unix::fs::symlink, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    bpf_toolchain::{INSTALL_LINKER, INSTALL_RUST_SRC, has_linker, rust_src},
    shell::{as_root, as_root_with, cargo, output, run, which},
};

/// A program or an absolute path, and the Debian package that has it.
pub type Tool = (&'static str, &'static str);

pub const NETWORK_TOOLS: &[Tool] = &[("ip", "iproute2"), ("ethtool", "ethtool")];
pub const BENCH_TOOLS: &[Tool] = &[
    NETWORK_TOOLS[0],
    NETWORK_TOOLS[1],
    ("xdp-filter", "xdp-tools"),
    ("nft", "nftables"),
    ("haproxy", "haproxy"),
    ("nginx", "nginx-light"),
    ("wrk", "wrk"),
    ("tcpdump", "tcpdump"),
    ("editcap", "wireshark-common"),
];

/// PHP's and PostgreSQL's programs have a version in their paths, so other files stand for them.
pub const SERVERS: &[Tool] = &[
    NETWORK_TOOLS[0],
    NETWORK_TOOLS[1],
    ("nginx", "nginx-light"),
    ("/usr/share/doc/php-fpm/copyright", "php-fpm"),
    ("gunicorn", "gunicorn"),
    ("node", "nodejs"),
    ("go", "golang-go"),
    ("/etc/tomcat10/server.xml", "tomcat10"),
    ("/usr/share/doc/postgresql/copyright", "postgresql"),
    ("pgbouncer", "pgbouncer"),
    ("haproxy", "haproxy"),
    ("nft", "nftables"),
];

pub const PROTOCOLS: &[Tool] = &[
    NETWORK_TOOLS[0],
    NETWORK_TOOLS[1],
    ("node", "nodejs"),
    ("go", "golang-go"),
    ("/usr/share/gocode/src/google.golang.org/grpc", "golang-google-grpc-dev"),
    ("/usr/share/doc/python3-grpcio/copyright", "python3-grpcio"),
    ("/usr/share/doc/postgresql/copyright", "postgresql"),
    ("/usr/share/doc/python3-psycopg/copyright", "python3-psycopg"),
    ("mariadbd", "mariadb-server-core"),
    ("mariadb", "mariadb-client-core"),
    ("php", "php-cli"),
    ("/usr/share/doc/php-mysql/copyright", "php-mysql"),
    ("redis-server", "redis-server"),
    ("/usr/share/doc/python3-redis/copyright", "python3-redis"),
];

pub const APPS: &[Tool] = &[
    NETWORK_TOOLS[0],
    NETWORK_TOOLS[1],
    ("nginx", "nginx-light"),
    ("haproxy", "haproxy"),
    // The programs alone, with no service and no database in /var.
    ("mariadbd", "mariadb-server-core"),
    ("mariadb", "mariadb-client-core"),
    ("/usr/share/doc/php-fpm/copyright", "php-fpm"),
    // Or else WordPress brings in Apache.
    ("/usr/share/doc/php/copyright", "php"),
    ("/usr/share/wordpress/index.php", "wordpress"),
    (
        "/usr/share/wordpress/wp-content/themes/twentytwentythree/theme.json",
        "wordpress-theme-twentytwentythree",
    ),
    // Keeps Redmine's package from setting up a database of its own.
    ("/usr/share/doc/dbconfig-no-thanks/copyright", "dbconfig-no-thanks"),
    ("/usr/share/doc/redmine-mysql/copyright", "redmine-mysql"),
    ("/usr/share/redmine/config.ru", "redmine"),
    ("puma", "puma"),
];

/// Debian starts and enables the services that it installs, and ours run only on test hosts.
const INSTALL_WITHOUT_SERVICES: &str = r#"policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
  trap 'rm -f $policy' EXIT; trap 'exit 1' HUP INT TERM
  printf '#!/bin/sh\nexit 101\n' >$policy; chmod +x $policy
fi
enabled() { ls /etc/systemd/system/multi-user.target.wants 2>/dev/null || true; }
before=$(enabled)
apt-get install -qq --yes --no-install-recommends -oDpkg::Use-Pty=0 "$@"
for unit in $(enabled); do
  echo "$before" | grep -qxF "$unit" || ! command -v systemctl >/dev/null || systemctl disable "$unit"
done"#;

pub const VM_TOOLS: &[Tool] = &[
    NETWORK_TOOLS[0],
    NETWORK_TOOLS[1],
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("busybox", "busybox-static"),
    ("cpio", "cpio"),
    ("depmod", "kmod"),
    ("systemctl", "systemd"),
];

pub fn bpf_toolchain() -> Result<()> {
    if !rust_src("rustc").exists() {
        eprintln!("xtask: the BPF programs need rust-src; installing it");
        run(Command::new("rustup").args(INSTALL_RUST_SRC))
            .or_else(|error| rust_src_from_conda().context(error))?;
    }
    if !has_linker() {
        eprintln!(
            "xtask: the BPF programs need bpf-linker; installing it, which takes about a minute"
        );
        run(cargo(INSTALL_LINKER[0]).args(&INSTALL_LINKER[1..]))?;
        ensure!(
            has_linker(),
            "bpf-linker is installed but not found; add cargo's bin directory to PATH"
        );
    }
    Ok(())
}

/// For machines where rustup cannot download.
fn rust_src_from_conda() -> Result<()> {
    let micromamba =
        which("micromamba").context("install rust-src with rustup or your package manager")?;
    let version = output(Command::new("rustc").arg("--version"))?;
    let version = version.split(' ').nth(1).context("rustc gives no version")?;
    let wanted = rust_src("rustc");
    let sources = wanted.parent().context("rustc gives no sysroot")?;
    let prefix = sources.with_file_name("conda-src");
    let package = format!("rust-src={version}");
    run(Command::new(micromamba)
        .args(["create", "--yes", "--no-deps", "--channel", "conda-forge", &package, "--prefix"])
        .arg(&prefix))?;
    std::fs::create_dir_all(sources)?;
    Ok(symlink(prefix.join("lib/rustlib/src/rust"), &wanted)?)
}

pub fn tools(tools: &[Tool]) -> Result<()> {
    let missing: Vec<_> =
        tools.iter().filter(|(program, _)| which(program).is_none()).map(|tool| tool.1).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(which("apt-get").is_some(), "install your distribution's packages for: {names}");
    eprintln!("xtask: installing {names}");
    run(as_root("apt-get")?.args(["update", "-qq"]))?;
    run(as_root_with(&["DEBIAN_FRONTEND=noninteractive"], "sh")?
        .args(["-ec", INSTALL_WITHOUT_SERVICES, "install"])
        .args(missing))
}
