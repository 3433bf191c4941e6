//! The flags of `shedder run`, and how they are laid over the file.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    time::Duration,
};

use toml::Spanned;

use super::{ActionName, InterfaceName, Law, PortSpec, Prefix, Shed, file, value::Name};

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
    /// What every service sheds: connections, requests on open ones too, or auto for those only if need be
    #[arg(long, value_name = "WHAT")]
    pub shed: Option<Shed>,
    /// How much longer than usual a request may wait before that is overload [default: 1s, or four response times]
    #[arg(long, value_name = "DURATION", value_parser = super::check::max_wait)]
    pub max_wait: Option<Duration>,
    /// Count what would be shed, and shed nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Protect the annotated pods of the node that NODE_NAME names
    #[arg(long)]
    pub kubernetes: bool,
}

const FLAG_SERVICE: &str = "default";
/// Istio's ambient mode gives the kubelet's probes these sources.
const AMBIENT_PROBES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 7, 127)),
    IpAddr::V6(Ipv6Addr::new(0xfd16, 0x9254, 0x7127, 0x1337, 0xffff, 0xffff, 0xffff, 0xffff)),
];

fn from_flag<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}

pub(super) fn apply(file: &mut file::File, flags: &Source) {
    if !flags.interfaces.is_empty() {
        file.interfaces.clone_from(&flags.interfaces);
    }
    if !flags.trust_dscp.is_empty() {
        file.trust_dscp.clone_from(&flags.trust_dscp);
    }
    // Replacing the file's list could start shedding its health checkers.
    file.exempt.extend(&flags.exempt);
    let probes = AMBIENT_PROBES.into_iter().filter(|_| flags.kubernetes);
    file.exempt.extend(probes.map(Prefix::from));
    if flags.ports.is_empty() {
        return;
    }
    let is_flag_service = |service: &file::Service| service.name.get_ref().0 == FLAG_SERVICE;
    file.service.retain_mut(|service| {
        if service.is_inside() {
            return true;
        }
        let had_ports = !service.ports.is_empty();
        for taken in &flags.ports {
            let rest = |spec: &Spanned<PortSpec>| {
                let span = spec.span();
                spec.get_ref()
                    .without(taken)
                    .into_iter()
                    .map(move |rest| Spanned::new(span.clone(), rest))
            };
            service.ports = service.ports.iter().flat_map(rest).collect();
        }
        is_flag_service(service) || !had_ports || !service.ports.is_empty()
    });
    let ports = flags.ports.iter().copied().map(from_flag).collect();
    match file.service.iter_mut().find(|service| is_flag_service(service)) {
        Some(service) => service.ports = ports,
        None => file.service.push(file::Service {
            name: from_flag(Name(FLAG_SERVICE.into())),
            ports,
            observe_ports: Vec::new(),
            observe_sockets: Vec::new(),
            addresses: Vec::new(),
            attach: None,
            cgroup: None,
            action: None,
            retry_after: None,
            shed: None,
            max_wait: None,
            max_hold: None,
            fair_share: false,
            dry_run: false,
            law: None,
            ladder: file::Ladder::default(),
            combine: None,
            evict: Vec::new(),
            inherit: false,
            signals: Default::default(),
            rule: Vec::new(),
            decide: None,
            route: Vec::new(),
        }),
    }
}
