//! How the servers that the law is not tuned on are started.

use anyhow::Result;

use super::{
    recipes::{Site, packaged},
    spec::PORT,
    tree::Tree,
};

impl Site<'_> {
    pub fn apache(&self) -> Result<Tree> {
        let Self { here, workers, .. } = self;
        self.copy_fixture("app.php")?;
        let sizes = ["StartServers", "MinSpareServers", "MaxSpareServers", "MaxRequestWorkers"]
            .map(|name| format!("{name} {workers}\n"))
            .concat();
        let site = format!(
            "{sizes}DocumentRoot {here}\n<Directory {here}>\nRequire all granted\nFallbackResource /app.php\n</Directory>"
        );
        let changes = [
            ("\nInclude ports.conf", &*format!("\nListen {PORT}")),
            ("\nIncludeOptional sites-enabled/*.conf", &format!("\n{site}")),
        ];
        self.write("apache.conf", &packaged("/etc/apache2/apache2.conf", &changes)?)?;
        // With NO_DETACH it has a process group of its own, which it signals when it stops.
        let script = format!(
            "export APACHE_RUN_USER=www-data APACHE_RUN_GROUP=www-data APACHE_PID_FILE={here}/apache.pid \
             APACHE_RUN_DIR={here} APACHE_LOG_DIR={here}; exec apache2 -f {here}/apache.conf -DNO_DETACH"
        );
        self.run(&["sh", "-c", &script])
    }

    pub fn lighttpd(&self) -> Result<Tree> {
        let Self { here, workers, .. } = self;
        self.copy_fixture("app.php")?;
        self.prepare("install -d -o www-data run")?;
        let changes = [
            ("/var/www/html", *here),
            ("/var/log/lighttpd", &format!("{here}/run")),
            ("/run/lighttpd.pid", &format!("{here}/lighttpd.pid")),
            ("= 80\n", &format!("= {PORT}\n")),
        ];
        let main = packaged("/etc/lighttpd/lighttpd.conf", &changes)?;
        let changes = [
            ("/run/lighttpd", &*format!("{here}/run")),
            ("_CHILDREN\" => \"4\"", &format!("_CHILDREN\" => \"{workers}\"")),
        ];
        let php = packaged("/etc/lighttpd/conf-available/15-fastcgi-php.conf", &changes)?;
        let ours = r#"server.modules += ("mod_fastcgi", "mod_rewrite")
            url.rewrite-once = ("" => "/app.php${qsa}")"#;
        self.write("lighttpd.conf", &[&main, ours, &php].join("\n"))?;
        self.run(&["lighttpd", "-D", "-f", "lighttpd.conf"])
    }

    pub fn uwsgi(&self) -> Result<Tree> {
        let workers = self.workers;
        let command = format!(
            "uwsgi_python3 --master --processes {workers} --http-socket :{PORT} --wsgi-file app.py"
        );
        self.serve("app.py", &command)
    }

    pub fn waitress(&self) -> Result<Tree> {
        let workers = self.workers;
        self.serve(
            "app.py",
            &format!("waitress-serve --threads={workers} --port={PORT} app:application"),
        )
    }

    pub fn uvicorn(&self) -> Result<Tree> {
        let workers = self.workers;
        let command =
            format!("env SLOTS={workers} uvicorn --host 0.0.0.0 --port {PORT} asgi:application");
        self.serve("asgi.py", &command)
    }

    pub fn puma(&self) -> Result<Tree> {
        let workers = self.workers;
        self.serve(
            "app.ru",
            &format!("puma -e production --threads {workers}:{workers} --port {PORT} app.ru"),
        )
    }

    pub fn starman(&self) -> Result<Tree> {
        let workers = self.workers;
        self.serve("app.psgi", &format!("starman --workers {workers} --port {PORT} app.psgi"))
    }

    fn serve(&self, fixture: &str, command: &str) -> Result<Tree> {
        self.copy_fixture(fixture)?;
        self.run(&command.split(' ').collect::<Vec<_>>())
    }
}
