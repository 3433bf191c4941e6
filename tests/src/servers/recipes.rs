//! How each server is started: its packaged configuration, with other sizes and paths.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::{
    spec::{Kind, METRICS, PORT, Spec},
    threads::Quirk,
    tree::Tree,
};
use crate::{
    binary,
    host::{Host, Pair, output},
    load::IDENTITY,
    secs, source, wait_until,
};

const BACKEND: &str = "127.0.0.1:9000";
const AS_POSTGRES: [&str; 4] =
    ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"];

/// Returns the program that listens on [`PORT`], and the one behind it.
pub(super) fn start(spec: Spec, pair: &Pair, directory: &Path) -> Result<(Tree, Option<Tree>)> {
    let here = directory.to_str().context("the temporary directory's name is not UTF-8")?;
    let site = Site { host: &pair.server, here, workers: spec.workers };
    let public = format!("0.0.0.0:{PORT}");
    let php = format!(
        "include /etc/nginx/fastcgi_params; fastcgi_param SCRIPT_FILENAME {here}/app.php;
         fastcgi_pass unix:{here}/php.sock;"
    );
    Ok(match spec.kind {
        Kind::Php => (site.nginx(1, "", &php)?, Some(site.php_fpm()?)),
        Kind::PhpReusePort => (site.nginx(4, "reuseport", &php)?, Some(site.php_fpm()?)),
        Kind::Asking(proxy) => (site.asking(proxy, &php)?, Some(site.php_fpm()?)),
        Kind::Limited => (site.limited(&php, spec)?, Some(site.php_fpm()?)),
        Kind::Gunicorn => (site.gunicorn(&["--bind", &public])?, None),
        Kind::GunicornWithBacklog(backlog) => {
            (site.gunicorn(&["--bind", &public, "--backlog", &backlog.to_string()])?, None)
        }
        Kind::Node => (site.node()?, None),
        Kind::Go => (site.go()?, None),
        Kind::Http2 => (site.go_with_http2()?, None),
        Kind::Tomcat => (site.tomcat()?, None),
        Kind::Tls => (site.nginx_with_tls()?, Some(site.gunicorn(&["--bind", BACKEND])?)),
        Kind::Postgres => (site.postgres(PORT)?, None),
        Kind::Pgbouncer | Kind::PgbouncerByTransaction => {
            let mode = if spec.kind == Kind::Pgbouncer { "session" } else { "transaction" };
            let postgres = site.postgres(5432)?;
            (site.pgbouncer(mode)?, Some(postgres))
        }
        Kind::Threads(quirk) => {
            quirk.prepare(pair)?;
            (site.threads(quirk)?, None)
        }
    })
}

/// A packaged file, with the first of each text replaced.
fn packaged(path: &str, changes: &[(&str, &str)]) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    changes.iter().try_fold(text, |text, (stock, ours)| {
        ensure!(text.contains(stock), "{path} is not as packaged: it lacks {stock:?}");
        Ok(text.replacen(stock, ours, 1))
    })
}

/// The newest version that has `file`, in a directory of versions.
fn installed_version(directory: &str, file: &str) -> Result<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let complete = entries.filter(|entry| entry.path().join(file).exists());
    let versions = complete.filter_map(|entry| entry.file_name().into_string().ok());
    versions.max().with_context(|| format!("there is no {directory}/*/{file}"))
}

/// Where a server is set up.
pub(super) struct Site<'a> {
    host: &'a Host,
    pub here: &'a str,
    pub workers: usize,
}

impl Site<'_> {
    fn path(&self, name: &str) -> PathBuf {
        Path::new(self.here).join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.path(name), text)?)
    }

    pub fn copy_fixture(&self, name: &str) -> Result<()> {
        self.write(name, &fs::read_to_string(source("tests/fixtures/servers").join(name))?)
    }

    pub fn write_identity(&self) -> Result<()> {
        self.write("tls.pem", &(IDENTITY.cert.pem() + &IDENTITY.signing_key.serialize_pem()))
    }

    pub fn prepare(&self, script: &str) -> Result<()> {
        output(self.host.command("sh").args(["-ec", script]).current_dir(self.here)).map(drop)
    }

    pub fn run(&self, words: &[&str]) -> Result<Tree> {
        Tree::start(self.host, Path::new(self.here), words)
    }

    /// `listen` is what follows the port in that directive, and `location` handles every request.
    fn nginx(&self, processes: usize, listen: &str, location: &str) -> Result<Tree> {
        let server = format!("server {{ listen {PORT} {listen}; location / {{ {location} }} }}");
        self.nginx_with(processes, &server)
    }

    /// `http` goes in place of the packaged sites.
    pub fn nginx_with(&self, processes: usize, http: &str) -> Result<Tree> {
        let here = self.here;
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {here}/{kind};"))
            .concat();
        let server = format!("{temporary} {http}");
        let changes = [
            ("worker_processes auto", &*format!("worker_processes {processes}")),
            ("worker_connections 768", "worker_connections 4096"),
            ("/run/nginx.pid", &format!("{here}/nginx.pid")),
            ("/var/log/nginx/error.log", "stderr"),
            ("/var/log/nginx/access.log", &format!("{here}/access.log")),
            ("include /etc/nginx/conf.d/*.conf;", ""),
            ("include /etc/nginx/sites-enabled/*;", &server),
        ];
        self.write("nginx.conf", &packaged("/etc/nginx/nginx.conf", &changes)?)?;
        self.run(&[
            "nginx",
            "-c",
            &format!("{here}/nginx.conf"),
            "-e",
            "stderr",
            "-g",
            "daemon off;",
        ])
    }

    fn nginx_with_tls(&self) -> Result<Tree> {
        self.write_identity()?;
        let listen = "ssl; ssl_certificate tls.pem; ssl_certificate_key tls.pem";
        self.nginx(
            1,
            listen,
            &format!("include /etc/nginx/proxy_params; proxy_pass http://{BACKEND};"),
        )
    }

    fn php_fpm(&self) -> Result<Tree> {
        let (here, version) = (self.here, installed_version("/etc/php", "fpm/pool.d/www.conf")?);
        let changes = [
            (
                &*format!("\nlisten = /run/php/php{version}-fpm.sock"),
                &*format!("\nlisten = {here}/php.sock"),
            ),
            ("\npm = dynamic", "\npm = static"),
            ("\npm.max_children = 5", &format!("\npm.max_children = {}", self.workers)),
        ];
        let pool = packaged(&format!("/etc/php/{version}/fpm/pool.d/www.conf"), &changes)?;
        self.write("fpm.conf", &format!("[global]\nerror_log = {here}/log\n{pool}"))?;
        self.copy_fixture("app.php")?;
        self.run(&[&format!("php-fpm{version}"), "--nodaemonize", "--fpm-config", "fpm.conf"])
    }

    fn gunicorn(&self, flags: &[&str]) -> Result<Tree> {
        self.copy_fixture("app.py")?;
        self.run(&[&["gunicorn", "--workers", &self.workers.to_string(), "app"], flags].concat())
    }

    fn node(&self) -> Result<Tree> {
        self.copy_fixture("app.js")?;
        self.run(&["node", "app.js", &PORT.to_string(), &self.workers.to_string()])
    }

    fn go(&self) -> Result<Tree> {
        self.copy_fixture("app.go")?;
        self.prepare("go build app.go")?;
        self.run(&["./app", &format!(":{PORT}")])
    }

    fn go_with_http2(&self) -> Result<Tree> {
        self.write_identity()?;
        self.copy_fixture("http2.go")?;
        self.prepare("go build http2.go")?;
        self.run(&["./http2", &format!(":{PORT}"), METRICS, &self.workers.to_string()])
    }

    fn tomcat(&self) -> Result<Tree> {
        self.copy_fixture("app.jsp")?;
        self.copy_fixture("web.xml")?;
        self.prepare(
            "cp -r /usr/share/tomcat10/etc conf; mkdir -p logs temp webapps/ROOT/WEB-INF
             mv app.jsp webapps/ROOT; mv web.xml webapps/ROOT/WEB-INF",
        )?;
        let connector = format!("<Connector port=\"{PORT}\" maxThreads=\"{}\"", self.workers);
        let changes = [("<Connector port=\"8080\"", &*connector)];
        self.write("conf/server.xml", &packaged("/usr/share/tomcat10/etc/server.xml", &changes)?)?;
        let base = format!("CATALINA_BASE={}", self.here);
        // A killed JVM would leave its counters in /tmp.
        let options = "CATALINA_OPTS=-XX:-UsePerfData";
        self.run(&["env", &base, options, "/usr/share/tomcat10/bin/catalina.sh", "run"])
    }

    fn postgres(&self, port: u16) -> Result<Tree> {
        let version = installed_version("/usr/lib/postgresql", "bin/initdb")?;
        let programs = format!("/usr/lib/postgresql/{version}/bin");
        self.prepare(&format!(
            "install -d -o postgres pg; {} {programs}/initdb --no-sync --no-locale --auth trust pg/data",
            AS_POSTGRES.join(" ")
        ))?;
        self.write_identity()?;
        self.prepare(&format!(
            "install -o postgres -m 600 tls.pem pg/data/server.key; cp tls.pem pg/data/server.crt
             echo 'host all all all trust' >>pg/data/pg_hba.conf
             printf '%s\n' 'port = {port}' \"listen_addresses = '*'\" 'ssl = on' 'fsync = off' >>pg/data/postgresql.conf"
        ))?;
        let (postgres, sockets) = (format!("{programs}/postgres"), format!("{}/pg", self.here));
        let tree =
            self.run(&[&AS_POSTGRES[..], &[&postgres, "-D", "pg/data", "-k", &sockets]].concat())?;
        // After a failed login, PgBouncer would wait 15 s before the next.
        let ready = format!("{programs}/pg_isready -h {sockets} -p {port} -U postgres");
        wait_until("PostgreSQL is ready", secs(30), || Ok(self.prepare(&ready).is_ok()))?;
        Ok(tree)
    }

    fn pgbouncer(&self, mode: &str) -> Result<Tree> {
        let here = self.here;
        self.write("users", "\"postgres\" \"\"\n")?;
        let database = format!("\n[databases]\npostgres = host={here}/pg");
        let changes = [("\n[databases]", &*database)];
        let stock = packaged("/etc/pgbouncer/pgbouncer.ini", &changes)?;
        // The last of each setting counts.
        let ours = format!(
            "[pgbouncer]\nlogfile =\npidfile =\nunix_socket_dir =\nlisten_addr = *\nlisten_port = {PORT}\n\
             pool_mode = {mode}\nauth_type = trust\nauth_file = users\nmax_client_conn = 10000\ndefault_pool_size = {}\n",
            self.workers
        );
        self.write("pgbouncer.ini", &format!("{stock}\n{ours}"))?;
        self.run(&[&AS_POSTGRES[..], &["pgbouncer", "pgbouncer.ini"]].concat())
    }

    fn threads(&self, quirk: Quirk) -> Result<Tree> {
        let (lab, quirk) = (binary("shedder-lab"), quirk.to_possible_value().context("no name")?);
        let (port, workers) = (PORT.to_string(), self.workers.to_string());
        self.run(&[&lab.to_string_lossy(), "serve-threads", &port, &workers, quirk.get_name()])
    }
}
