//! A gRPC server in Python, behind each thing that can ask shedder about its calls.

use std::{fs, path::Path};

use anyhow::Result;

use crate::{
    documented,
    host::Host,
    peers::Peer,
    proxies::{LOOPBACK, SNIPPETS},
    source,
};

pub const PORT: u16 = 8080;
const BACKEND: u16 = 9000;
/// Calls a second.
pub const CAPACITY: f64 = 197.0;
/// From the highest tier to the lowest.
pub const METHODS: [&str; 3] = ["Checkout", "Browse", "Search"];

/// Envoy's own protection, with the settings of its manual's example.
const ADAPTIVE_CONCURRENCY: &str = r#"                  - name: adaptive
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.adaptive_concurrency.v3.AdaptiveConcurrency
                      gradient_controller_config:
                        sample_aggregate_percentile: { value: 90 }
                        concurrency_limit_params: { concurrency_update_interval: 0.1s }
                        min_rtt_calc_params: { jitter: { value: 10 }, interval: 60s, request_count: 50 }
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Front {
    Envoy,
    Nginx,
    Haproxy,
    Caddy,
    Interceptor,
    /// It does not ask.
    AdaptiveEnvoy,
}

impl Front {
    pub const ASKING: [Self; 5] =
        [Self::Envoy, Self::Nginx, Self::Haproxy, Self::Caddy, Self::Interceptor];

    /// A service's keys but for its name and ports, as a pod's annotation has them.
    pub fn settings(self) -> String {
        let observed = if self == Self::Interceptor { PORT } else { BACKEND };
        let route =
            |(method, tier)| format!("[[route]]\npath = '/shop.Shop/{method}'\ntier = {tier}\n");
        let routes: String = METHODS.into_iter().zip([0, 1, 3]).map(route).collect();
        format!("observe-ports = [{observed}]\ndecide = {{ port = 9474 }}\n{routes}")
    }

    pub fn config(self) -> String {
        let settings = self.settings().replace("[[route", "[[service.route");
        format!("[[service]]\nname = 'shop'\nports = [{PORT}]\n{settings}")
    }

    /// The server, and any proxy.
    pub fn start(self, host: &Host, snippets: &Path) -> Result<Vec<Peer>> {
        let (script, snippets) =
            (source("tests/fixtures/sites/shop.py"), snippets.to_string_lossy());
        let serve = |port, arguments: &str| {
            let line =
                format!("PYTHONPATH={snippets} exec /usr/bin/python3 -B $0 serve {arguments}");
            Peer::start(host, port, "", "sh", &["-c", &line, &script.to_string_lossy()])
        };
        let envoy = |config: &str| {
            let line = "mv config e.yaml; exec envoy -c e.yaml --concurrency 1 --disable-hot-restart 2>log";
            Peer::start(host, PORT, config, "sh", &["-c", line])
        };
        let shipped = fs::read_to_string(format!("{snippets}/envoy.yaml"))?;
        let manual =
            |page, language| anyhow::Ok(documented(page, language)?.replace(SNIPPETS, &snippets));
        let proxy = match self {
            Self::Interceptor => return Ok(vec![serve(PORT, &format!("0.0.0.0:{PORT} 9474"))?]),
            Self::Envoy => envoy(&shipped),
            Self::AdaptiveEnvoy => {
                let at = |part| shipped.find(part).expect("envoy.yaml has it");
                let (start, end) = (
                    at("                  # shedder, 2"),
                    at("                  - name: envoy.filters.http.router"),
                );
                envoy(&[&shipped[..start], ADAPTIVE_CONCURRENCY, &shipped[end..]].concat())
            }
            Self::Nginx => Peer::nginx(host, PORT, &manual("docs/proxies.md#gRPC", "nginx")?),
            Self::Haproxy => {
                let site = manual("docs/proxies.md", "haproxy")?;
                Peer::haproxy(
                    host,
                    PORT,
                    &site.replace(":8080", ":8080 proto h2").replace(":9000", ":9000 proto h2"),
                )
            }
            Self::Caddy => {
                let site = format!(
                    "import {snippets}/Caddyfile\n:{PORT} {{\nimport shedder {LOOPBACK}\nreverse_proxy h2c://127.0.0.1:{BACKEND}\n}}"
                );
                Peer::caddy(host, PORT, "servers {\nprotocols h1 h2c\n}", &site)
            }
        }?;
        Ok(vec![serve(BACKEND, &format!("127.0.0.1:{BACKEND}"))?, proxy])
    }
}
