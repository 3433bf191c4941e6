//! Proxies with TLS and HTTP/2 that sort requests for php-fpm by route.

use std::path::Path;

use anyhow::Result;

use super::{
    recipes::Site,
    spec::{PORT, Spec},
    tree::Tree,
};
use crate::{
    peers::CADDY_OPTIONS,
    proxies::{LOOPBACK, Proxy, relocated},
};

/// The lab's client does not move its requests to a new connection, as a browser would.
const NGINX_TLS: &str = "ssl http2; ssl_certificate tls.pem; ssl_certificate_key tls.pem;
    keepalive_requests 1000000; http2_max_concurrent_streams 1000";

impl Site<'_> {
    /// `php` is what makes nginx pass a request to php-fpm.
    pub fn asking(&self, proxy: Proxy, php: &str) -> Result<Tree> {
        self.write_identity()?;
        let (here, snippets) = (self.here, "/usr/share/shedder/proxies");
        let local = |text: String| relocated(&text, Path::new(here));
        match proxy {
            Proxy::Nginx => self.nginx_with(1, &local(format!(
                "upstream shedder {{ server unix:/run/shedder/shop.sock max_fails=0; keepalive 16; }}
                 server {{ listen {PORT} {NGINX_TLS}; include {snippets}/nginx-server.conf;
                   location / {{ set $shedder_checked yes; try_files '' @app; }}
                   location @app {{ include {snippets}/nginx-ask.conf; {php} }} }}"
            ))),
            Proxy::Haproxy => {
                self.write("haproxy.cfg", &local(format!(
                    "global\n maxconn 4000\n tune.h2.max-concurrent-streams 1000\n lua-load-per-thread {snippets}/haproxy.lua
                     defaults\n mode http\n timeout connect 1s\n timeout client 30s\n timeout server 30s
                     fcgi-app php\n docroot {here}\n set-param SCRIPT_FILENAME {here}/app.php\n no option keep-conn
                     frontend shop\n bind :{PORT} ssl crt tls.pem alpn h2\n default_backend app
                     backend app\n http-request lua.shedder {LOOPBACK}\n use-fcgi-app php\n server one {here}/php.sock proto fcgi\n"
                )))?;
                self.run(&["haproxy", "-db", "-f", "haproxy.cfg"])
            }
            Proxy::Caddy => {
                self.write("Caddyfile", &local(format!(
                    "{{\n{CADDY_OPTIONS}\n}}\nimport {snippets}/Caddyfile
                     :{PORT} {{\n tls tls.pem tls.pem\n import shedder unix//run/shedder/shop.sock
                       reverse_proxy unix/{here}/php.sock {{\n transport fastcgi {{\n env SCRIPT_FILENAME {here}/app.php\n }}\n }}\n }}\n"
                )))?;
                self.run(&["env", "XDG_CONFIG_HOME=.", "XDG_DATA_HOME=.", "caddy", "run"])
            }
        }
    }

    /// P2 and P3 get 95% of the half of capacity that P0 and P1 leave.
    pub fn limited(&self, php: &str, spec: Spec) -> Result<Tree> {
        self.write_identity()?;
        let rate = (0.475 * spec.workers as f64 / spec.cost.as_secs_f64()).round();
        self.nginx_with(1, &format!(
            "map $uri:$http_x_plan $low {{ /catalog:free all; /search:free all; }}
             limit_req_zone $low zone=low:1m rate={rate}r/s; limit_req_log_level info;
             server {{ listen {PORT} {NGINX_TLS}; location / {{ limit_req zone=low burst=5 nodelay; {php} }} }}"
        ))
    }
}
