//! Proxies between the clients and the server.

use std::net::SocketAddr;

use anyhow::Result;
use lab::{
    host::{Pair, address},
    peers::Peer,
    servers::PORT,
};

const LISTENS: u16 = PORT + 2;
const DEFAULTS: &str = "global\n maxconn 4000\n nbthread 1\ndefaults\n mode http\n retries 0\n \
    http-reuse always\n timeout connect 1s\n timeout client 30s\n timeout server 30s\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Gateway {
    /// On the clients' host, with a kept-alive pool for each tier from an address of its own.
    Nginx,
    Haproxy,
    /// On the server's host, in place of shedder: HAProxy with a priority queue that is tuned to the server.
    Queue,
}

/// Each tier's number and the address that its pool connects from.
fn for_each_tier(text: impl Fn(u8, std::net::IpAddr) -> String) -> String {
    (0..4).map(|tier| text(tier, address(false, 2 + tier))).collect()
}

impl Gateway {
    pub fn target(self) -> SocketAddr {
        (address(false, if self == Self::Queue { 1 } else { 2 }), LISTENS).into()
    }

    /// What gives the pools their tiers.
    pub fn rules() -> String {
        for_each_tier(|tier, from| {
            format!("[[service.rule]]\nsources = ['{from}']\ntier = {tier}\n")
        })
    }

    pub fn start(self, pair: &Pair, workers: usize) -> Result<Peer> {
        let server = SocketAddr::from((address(false, 1), PORT));
        let haproxy = |host, rest: String| {
            Peer::haproxy(host, LISTENS, &format!("{DEFAULTS}listen web\n bind :{LISTENS}\n{rest}"))
        };
        match self {
            Self::Nginx => {
                let pools = for_each_tier(|tier, _| {
                    format!("upstream p{tier} {{ server {server} max_fails=0; keepalive 64; }}\n")
                });
                let locations = for_each_tier(|tier, from| {
                    format!(
                        "location /P{tier} {{ proxy_bind {from}; proxy_pass http://p{tier}; }}\n"
                    )
                });
                let kept = "proxy_http_version 1.1; proxy_set_header Connection '';";
                Peer::nginx(
                    &pair.client,
                    LISTENS,
                    &format!("{pools} server {{ listen {LISTENS}; {kept} {locations} }}"),
                )
            }
            Self::Haproxy => {
                let choices = for_each_tier(|tier, _| {
                    format!(" use_backend p{tier} if {{ path /P{tier} }}\n")
                });
                let pools = for_each_tier(|tier, from| {
                    format!("backend p{tier}\n server one {server} source {from}\n")
                });
                haproxy(&pair.client, choices + &pools)
            }
            Self::Queue => {
                let classes = for_each_tier(|tier, _| {
                    format!(" http-request set-priority-class int({tier}) if {{ path /P{tier} }}\n")
                });
                let limit =
                    format!(" timeout queue 100ms\n server one {server} maxconn {}\n", workers + 1);
                haproxy(&pair.server, classes + &limit)
            }
        }
    }
}
