//! The configuration: a file and flags, checked into types that the rest can trust.

mod check;
mod decode;
mod dscp;
mod file;
mod port;
mod signal;
#[cfg(test)]
mod tests;
mod value;

use std::{
    fmt, fs,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

pub use dscp::NamedDscp;
pub use port::{LIFELINES, PortSpec, protocol_name};
use shedder_common::{Tier, rules::Action};
pub use signal::{Signal, SignalKind, Unit};
pub use value::{
    ActionName, Combine, InterfaceName, Law, MetricsAddress, Mode, Prefix, QuotaLimit, Rate,
    parse_duration,
};

pub const DEFAULT_PATH: &str = "/etc/shedder/shedder.toml";
pub const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub interfaces: Vec<InterfaceName>,
    pub default_tier: Tier,
    pub trust_dscp: Vec<Prefix>,
    pub untrusted_may_lower: bool,
    pub exempt: Vec<Prefix>,
    /// The tier of each DSCP value.
    pub dscp: [Option<Tier>; 64],
    /// The budget for resets and 503 frames, per service.
    pub reply_rate: Rate,
    pub services: Vec<Service>,
    pub quotas: Vec<Quota>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    /// Narrowest first, so that the first to cover a port is the one that applies.
    pub ports: Vec<PortSpec>,
    pub observe_ports: Vec<PortSpec>,
    pub addresses: Vec<Prefix>,
    pub cgroup: Option<String>,
    pub actions: [Action; 4],
    pub retry_after: Duration,
    pub dry_run: bool,
    pub law: Law,
    pub ladder: Ladder,
    pub combine: Combine,
    pub evict: Vec<Tier>,
    pub inherit: bool,
    pub signals: Vec<Signal>,
    pub rules: Vec<SourceRule>,
}

impl Service {
    /// Whether sockets on this port count towards the service's signals.
    pub fn observes(&self, tcp: bool, port: u16) -> bool {
        self.ports.iter().chain(&self.observe_ports).any(|spec| spec.covers(tcp, port))
    }

    pub fn has_signal(&self, is_wanted: impl Fn(&SignalKind) -> bool) -> bool {
        self.signals.iter().any(|signal| is_wanted(&signal.kind))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ladder {
    /// One to three pressures, ascending, at which the keep-tier becomes 2, 1 and 0.
    pub thresholds: Vec<f64>,
    pub hysteresis: f64,
    pub hold: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceRule {
    pub sources: Vec<Prefix>,
    pub tier: Tier,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Quota {
    pub name: String,
    pub sources: Vec<Prefix>,
    /// Empty for all services.
    pub services: Vec<String>,
    pub limits: [Option<QuotaLimit>; 4],
}

impl Quota {
    pub fn applies_to(&self, service: &Service) -> bool {
        self.services.is_empty() || self.services.contains(&service.name)
    }
}

/// Where the configuration comes from. Flags win over the file.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Source {
    /// An interface to attach to; may be repeated
    #[arg(long = "iface", value_name = "IF", num_args = 1..)]
    pub interfaces: Vec<InterfaceName>,
    /// The configuration file [default without --port: /etc/shedder/shedder.toml]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A port to protect, as PORT[-PORT][/tcp|/quic|/udp][=TIER]; these form the service `default`
    #[arg(long = "port", value_name = "SPEC")]
    pub ports: Vec<PortSpec>,
    /// Sources whose DSCP sets their tier, in place of the file's
    #[arg(long, value_name = "CIDR")]
    pub trust_dscp: Vec<Prefix>,
    /// Sources that are never shed, in addition to the file's
    #[arg(long, value_name = "CIDR")]
    pub exempt: Vec<Prefix>,
    /// The control law of every service: adaptive or ladder
    #[arg(long)]
    pub law: Option<Law>,
    /// How every service refuses: drop, reset or http-503
    #[arg(long)]
    pub action: Option<ActionName>,
    /// Count what would be shed, and shed nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Source {
    pub fn file(path: &Path) -> Self {
        Self { config: Some(path.to_owned()), ..Self::default() }
    }

    /// The file to read, if any.
    pub fn path(&self) -> Option<&Path> {
        self.config.as_deref().or_else(|| self.ports.is_empty().then_some(Path::new(DEFAULT_PATH)))
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        let text = self.path().map_or(Ok(String::new()), read)?;
        self.parse(&text)
    }

    /// Checks `text` as the file's content, with the flags applied.
    pub fn parse(&self, text: &str) -> Result<Config, ConfigError> {
        toml::from_str(text)
            .map_err(|error| Problem { span: error.span(), message: error.message().to_owned() })
            .and_then(|file| check::config(file, self))
            .map_err(|problem| problem.locate(self.path(), text))
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let fail = |cause: &dyn fmt::Display| ConfigError(format!("{}: {cause}", path.display()));
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(&format!("{error}; give the path of a readable TOML file")))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(fail(&"larger than the limit of 1 MiB; merge prefixes or remove comments"));
    }
    String::from_utf8(bytes).map_err(|error| fail(&format!("{error}; save the file as UTF-8")))
}

/// A fault in the configuration, with the place in the file if it has one.
struct Problem {
    span: Option<Range<usize>>,
    message: String,
}

impl Problem {
    fn locate(self, path: Option<&Path>, text: &str) -> ConfigError {
        let path = path.map(|path| path.display().to_string());
        let before = self.span.filter(|span| span.end > 0).and_then(|span| text.get(..span.start));
        let place = match before {
            Some(before) => {
                let line = before.matches('\n').count() + 1;
                let column = before.rsplit('\n').next().map_or(0, |line| line.chars().count()) + 1;
                Some(format!("{}, line {line}, column {column}", path.as_deref().unwrap_or("file")))
            }
            None => path,
        };
        ConfigError(match place {
            Some(place) => format!("{place}: {}", self.message),
            None => self.message,
        })
    }
}

/// Bad configuration or bad usage: exit status 2.
#[derive(Debug)]
pub struct ConfigError(pub String);

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}
