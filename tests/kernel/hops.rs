//! Carrying a tier from hop to hop: `inherit`, and gateways.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener},
    thread::{self},
};

use anyhow::Result;
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    host::{Host, address},
    load::Load,
    peers::Peer,
    secs,
    server::{Server, Style},
    wait_until, wire,
};
use rustix::process::Signal;
use shedder_common::{Tier, socket};

use crate::rig::{PORT, Rig, at, documented, manual, need};

crate::tests![
    a_server_reads_the_effective_tier_with_and_without_syn_cookies,
    a_dry_run_changes_no_packet_and_no_setting,
    the_database_sheds_the_work_that_began_as_p3,
    documented_gateways_map_paths_to_tiers,
];

fn a_server_reads_the_effective_tier_with_and_without_syn_cookies() -> Result<()> {
    let quota = "inherit = true\n[[quota]]\nname = \"none\"\nsources = [\"192.0.2.2\", \"2001:db8::2\"]\nP0 = \"0/s\"";
    let mut rig = Rig::new(&manual(quota), &[])?;
    let listener = rig.listen(PORT)?;
    for (cookies, v6) in [("0", false), ("0", true), ("2", false), ("2", true)] {
        rig.pair.server.sysctl("ipv4/tcp_syncookies", cookies)?;
        let ways = [
            (2, Some(Tier::P3), Tier::P3),
            (2, Some(Tier::P0), Tier::P1),
            (2, None, Tier::P2),
            (3, Some(Tier::P0), Tier::P2),
        ];
        for (host, mark, effective) in ways {
            let _client =
                wire::connect(&rig.pair.client, at(v6, PORT), Some(address(v6, host)), mark)?;
            assert_eq!(
                socket::tier(&listener.accept()?.0)?,
                Some(effective),
                "cookies {cookies}, IPv6 {v6}, host {host}, {mark:?}"
            );
        }
    }
    rig.daemon.run("override --keep-tier 0 --for 500ms")?;
    let retried = rig.pair.client.enter(|| wire::socket(at(false, PORT), None, Some(Tier::P1)))?;
    retried.connect_timeout(&at(false, PORT).into(), secs(5))?;
    assert_eq!(socket::tier(&listener.accept()?.0)?, Some(Tier::P2), "a retransmission");
    rig.daemon.process.stop(Signal::TERM)?;
    assert_eq!(rig.pair.server.sh("cat /proc/sys/net/ipv4/tcp_reflect_tos")?, "0\n");
    Ok(())
}

fn a_dry_run_changes_no_packet_and_no_setting() -> Result<()> {
    let rig = Rig::new(&manual("inherit = true"), &["--dry-run"])?;
    assert_eq!(rig.pair.server.sh("cat /proc/sys/net/ipv4/tcp_reflect_tos")?, "0\n");
    // So that an accepted socket shows the mark that its SYN had.
    rig.pair.server.sysctl("ipv4/tcp_reflect_tos", "1")?;
    let listener = rig.listen(PORT)?;
    let _client =
        wire::connect(&rig.pair.client, at(false, PORT), Some(address(false, 3)), Some(Tier::P0))?;
    assert_eq!(socket::tier(&listener.accept()?.0)?, Some(Tier::P0), "inheriting would make it P2");
    Ok(())
}

/// The middle host: makes one call for each request, in the request's own tier.
fn relay(host: &Host, listener: &TcpListener, database: SocketAddr) {
    let call = |mut accepted: std::net::TcpStream| -> std::io::Result<()> {
        let mut request = [0; 256];
        let len = accepted.read(&mut request)?;
        let tier = socket::tier(&accepted)?.unwrap_or(Tier::P2).for_child(Tier::P0);
        let mut onward = wire::connect(host, database, None, Some(tier))?;
        onward.write_all(&request[..len])?;
        std::io::copy(&mut onward, &mut accepted).map(drop)
    };
    thread::scope(|scope| {
        listener
            .incoming()
            .map_while(Result::ok)
            .for_each(|accepted| drop(scope.spawn(move || call(accepted))))
    });
}

fn the_database_sheds_the_work_that_began_as_p3() -> Result<()> {
    let (rig, database) = (Rig::new(&manual("inherit = true"), &[])?, Host::new()?);
    let middle = &rig.pair.server;
    middle.join("uplink1", &database, "nic1", "203.0.113")?;
    let config = "interfaces = [\"nic1\"]\ntrust-dscp = [\"203.0.113.2\"]\n[[service]]\nname = \"db\"\nports = [5432]\nmax-wait = '300ms'\naction = \"reset\"";
    let (_server, guard) = (
        Server::start(&database, Style::Blocked, 5432, 100.0)?,
        Daemon::start(&database, config, &[])?,
    );
    let listener = rig.listen(PORT)?;
    let [p0, _, _, p3] = thread::scope(|scope| {
        scope.spawn(|| relay(middle, &listener, ([203, 0, 113, 1], 5432).into()));
        let records =
            Load::new(at(false, PORT), &[(secs(5), [40.0, 0.0, 0.0, 300.0])]).run(&rig.pair.client);
        socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both)?;
        records
    })?
    .by_tier(secs(1)..secs(5));
    println!("began as P0: {p0:?}; began as P3: {p3:?}");
    assert!(p0.share() >= 0.99 && p3.share() < 0.4);
    let shed = |daemon: &Daemon| {
        daemon
            .service()
            .map(|service| service.tiers.iter().map(|tier| tier.shed > 0).collect::<Vec<_>>())
    };
    assert_eq!(
        (shed(&rig.daemon)?, shed(&guard)?),
        (vec![false; 4], vec![false, false, false, true])
    );
    Ok(())
}

fn documented_gateways_map_paths_to_tiers() -> Result<()> {
    need(&["nginx", "haproxy", "curl"])?;
    let rig = Rig::new(&format!("{}{NO_SIGNALS}", documented("docs/tiers.md", "toml")?), &[])?;
    let gateway = &rig.pair.client;
    let _servers = [8080, 8081, 8083]
        .map(|port| Server::start(&rig.pair.server, Style::Blocked, port, 4000.0));
    rig.daemon.keep(Tier::P2)?;
    for program in ["nginx", "haproxy"] {
        let start = if program == "nginx" { Peer::nginx } else { Peer::haproxy };
        let _gateway = start(gateway, 80, &documented("docs/tiers.md", program)?)?;
        let status = |path| {
            gateway.sh(&format!(
                "curl -s -m 5 -o /dev/null -w '%{{http_code}}' http://127.0.0.1{path}"
            ))
        };
        assert_eq!(
            [status("/checkout/pay")?, status("/catalog")?, status("/reports/all")?],
            ["200", "200", "503"],
            "{program}"
        );
    }
    wait_until("all are counted", secs(2), || {
        Ok(rig.daemon.service()?.tiers.iter().map(|tier| tier.admitted).eq([2, 0, 2, 0]))
    })
    .map(drop)
}
