//! What real clients see when they are refused.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use lab::{
    daemon::{Daemon, NO_SIGNALS},
    frame::Frame,
    host::{Host, UPLINK, address, output},
    millis,
    peers::Peer,
    secs,
    server::{Server, Style},
    wire,
};
use shedder_common::Tier;
use socket2::Socket;

use crate::rig::{PORT, Rig, TRUST, at, documented, manual, need};

crate::tests![
    a_reset_fails_at_once,
    curl_python_and_node_get_the_whole_503,
    curl_waits_as_told_and_then_succeeds,
    balancers_move_reset_requests_to_the_replica_with_room,
    a_transfer_passes_through_the_responders_numbers_unharmed,
    quic_handshakes_fail_by_tier_and_open_connections_go_on,
];

fn unavailable(keys: &str) -> Result<Rig> {
    let rig = Rig::new(&manual(&format!("action = \"http-503\"\n{keys}")), &[])?;
    rig.daemon.keep(Tier::P0).map(|()| rig)
}

fn a_reset_fails_at_once() -> Result<()> {
    let rig = Rig::new(&manual(""), &["--action", "reset"])?;
    let _listener = rig.listen(PORT)?;
    rig.daemon.keep(Tier::P1)?;
    for v6 in [false, true] {
        let connect = |tier| {
            wire::connect(&rig.pair.client, at(v6, PORT), None, Some(tier))
                .map(drop)
                .map_err(|error| error.kind())
        };
        assert_eq!(
            [connect(Tier::P1), connect(Tier::P2)],
            [Ok(()), Err(ErrorKind::ConnectionRefused)]
        );
    }
    Ok(())
}

/// The frames that have reached a packet socket from the server.
fn from_server(mut tap: &Socket) -> Result<Vec<Vec<u8>>> {
    tap.set_nonblocking(true)?;
    let mut buffer = vec![0; 1 << 17];
    let frames =
        std::iter::from_fn(|| tap.read(&mut buffer).ok().map(|len| buffer[..len].to_vec()));
    Ok(frames.filter(|frame| frame[6..12] == lab::host::SERVER_MAC).collect())
}

fn curl_python_and_node_get_the_whole_503() -> Result<()> {
    need(&["curl", "python3", "node", "tshark"])?;
    let rig = unavailable("")?;
    let (client, listener) = (&rig.pair.client, rig.listen(PORT)?);
    // At tc the device finishes a reply's checksum, which a veth never does unless told to.
    rig.pair.server.sh("ethtool -K nic0 tx off")?;
    let (tap, mut replies) = (wire::packet_socket(client, UPLINK, true)?, Vec::new());
    tap.set_recv_buffer_size(4 << 20)?;
    for (v6, (header, body)) in [false, true]
        .into_iter()
        .flat_map(|v6| [(1, 0), (5000, 0), (1, 100_000)].map(|sizes| (v6, sizes)))
    {
        let url = format!("http://{}/", at(v6, PORT));
        let mut curl = client.command("curl");
        curl.args([
            "-sS",
            "-m",
            "5",
            "-w",
            "%{http_code} %header{x-reason} %header{retry-after}",
            "-H",
            &format!("X-Pad: {}", "x".repeat(header)),
            &url,
        ]);
        curl.args((body > 0).then(|| format!("-d{}", "x".repeat(body))));
        let scripted =
            [("python3", "client.py"), ("node", "client.js")].map(|(program, script)| {
                let mut command = client.command(program);
                command.arg(lab::source("tests/fixtures").join(script)).args([
                    &url,
                    &header.to_string(),
                    &body.to_string(),
                ]);
                command
            });
        for mut command in scripted.into_iter().chain([curl]) {
            let seen = output(&mut command)?;
            assert!(
                (5..=8).any(|wait| seen.trim() == format!("503 load-shedding {wait}")),
                "{:?}: {seen}",
                command.get_program()
            );
            replies.extend(from_server(&tap)?);
        }
    }
    listener.set_nonblocking(true)?;
    assert_eq!(
        listener.accept().map(drop).map_err(|error| error.kind()),
        Err(ErrorKind::WouldBlock)
    );
    assert_eq!(
        (rig.daemon.service()?.replies.http_503, rig.pair.server.sh("ss -Htn state connected")?),
        (18, String::new())
    );

    let path = rig.daemon.files.path("replies.pcap");
    lab::write_capture(&path, replies.iter().map(Vec::as_slice))?;
    let matching = |filter: &str| {
        let checks =
            ["-o", "tcp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE", "-Y", filter];
        output(client.command("tshark").arg("-r").arg(&path).args(checks))
            .map(|lines| lines.lines().count())
    };
    assert!(matching("tcp.checksum.status == 1")? >= 3 * 18);
    assert_eq!(
        matching(
            "tcp && tcp.checksum.status != 1 || ip.checksum.status == 0 || tcp.flags.reset == 1 || _ws.malformed"
        )?,
        0
    );
    Ok(())
}

fn curl_waits_as_told_and_then_succeeds() -> Result<()> {
    need(&["curl"])?;
    let rig = unavailable("retry-after = \"2s\"")?;
    let _server = Server::start(&rig.pair.server, Style::Blocked, PORT, 1000.0)?;
    // Left to itself curl would try again after 1 s, while the override still holds.
    rig.daemon.run("override --keep-tier 0 --for 1800ms")?;
    let start = Instant::now();
    assert_eq!(
        rig.pair.client.sh(&format!("curl -sSf --retry 1 http://{}/", at(false, PORT)))?,
        "ok\n"
    );
    assert!(start.elapsed() >= secs(2) && rig.daemon.service()?.replies.http_503 == 1);
    Ok(())
}

fn balancers_move_reset_requests_to_the_replica_with_room() -> Result<()> {
    const PAGE: &str = "docs/refusals.md#Behind a balancer";
    need(&["haproxy", "nginx", "curl"])?;
    let (front, config) = (Host::new()?, documented(PAGE, "toml")? + NO_SIGNALS);
    let replica = |(number, network)| {
        let host = Host::new()?;
        front.join(&format!("uplink{number}"), &host, "nic0", network)?;
        let site = "server { listen 8080; listen 8081; listen 8083; return 200; }";
        anyhow::Ok((Daemon::start(&host, &config, &[])?, Peer::nginx(&host, 8083, site)?, host))
    };
    let networks = ["192.0.2", "198.51.100", "203.0.113"].into_iter().enumerate();
    let replicas: Vec<_> = networks.map(replica).collect::<Result<_>>()?;
    let resets =
        || replicas.iter().map(|it| Ok(it.0.service()?.replies.reset)).sum::<Result<u64>>();
    let codes = |path: &str| {
        front.sh(&format!(
            "curl -s -m 5 -d x -o /dev/null -w '%{{http_code}} ' 'http://127.0.0.1/{path}/[1-20]'"
        ))
    };
    for (name, start) in [("haproxy", Peer::haproxy as fn(&_, _, &_) -> _), ("nginx", Peer::nginx)]
    {
        let _balancer = start(&front, 80, &documented(PAGE, name)?)?;
        replicas
            .iter()
            .zip([Tier::P2, Tier::P2, Tier::P3])
            .try_for_each(|(it, keep)| it.0.keep(keep))?;
        assert_eq!(codes("search")?, "200 ".repeat(20), "{name}");
        replicas[2].0.keep(Tier::P2)?;
        let before = resets()?;
        assert_eq!(
            codes("search")? + &codes("checkout")?,
            "503 ".repeat(20) + &"200 ".repeat(20),
            "{name}"
        );
        assert_eq!(resets()? - before, 3 * 20, "{name}");
    }
    Ok(())
}

/// Makes a socket that is already connected, with chosen sequence numbers.
fn conjure(
    host: &Host,
    local: SocketAddr,
    peer: SocketAddr,
    [receive, send]: [u32; 2],
) -> Result<Socket> {
    let socket = host.enter(|| wire::socket(peer, None, None))?;
    let set = |option, value: &[u32]| {
        // SAFETY: the pointer and length are those of `value`.
        let status = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                option,
                value.as_ptr().cast(),
                size_of_val(value) as u32,
            )
        };
        ensure!(status == 0, std::io::Error::last_os_error());
        Ok(())
    };
    set(libc::TCP_REPAIR, &[1])?;
    for (queue, sequence) in [(1, receive), (2, send)] {
        set(libc::TCP_REPAIR_QUEUE, &[queue])
            .and_then(|()| set(libc::TCP_QUEUE_SEQ, &[sequence]))?;
    }
    socket.bind(&local.into()).and_then(|()| socket.connect(&peer.into()))?;
    set(libc::TCP_REPAIR_WINDOW, &[receive, 60_000, 60_000, 60_000, receive])?;
    // Leaves repair mode without probing a peer that may not exist yet.
    set(libc::TCP_REPAIR, &[u32::MAX])?;
    socket.set_tcp_nodelay(true).and_then(|()| socket.set_read_timeout(Some(secs(3))))?;
    Ok(socket)
}

fn a_transfer_passes_through_the_responders_numbers_unharmed() -> Result<()> {
    let rig = unavailable("")?;
    let program = wire::open_attached_program(&rig.pair.server, lab::host::NIC)?;
    for v6 in [false, true] {
        // The worst case: the very tuple of the transfer was refused, with the very numbers that it will reach.
        let (syn, mut reply) = (Frame::syn(v6, PORT), [0; 256]);
        assert_eq!(
            shedder::datapath::test_run(&program, &syn.bytes(), &mut reply, 1)?.action,
            wire::XDP_TX
        );
        let cookie = u32::from_be_bytes(reply[if v6 { 58 } else { 38 }..][..4].try_into()?);
        let [from_client, from_server] = [syn.seq, cookie].map(|number| number.wrapping_sub(40));
        let mut client = conjure(&rig.pair.client, syn.from, syn.to, [from_server, from_client])?;
        let mut server = conjure(&rig.pair.server, syn.to, syn.from, [from_client, from_server])?;
        for round in 0..400_u32 {
            let (sent, mut received) = ([b'A' + (round % 26) as u8], [0]);
            client
                .write_all(&sent)
                .and_then(|()| server.read_exact(&mut received))
                .context("the server lost a byte")?;
            server.write_all(&received).and_then(|()| client.read_exact(&mut received))?;
            assert_eq!(sent, received);
        }
    }
    assert_eq!(rig.daemon.service()?.replies.http_503, 0);
    Ok(())
}

fn quic_handshakes_fail_by_tier_and_open_connections_go_on() -> Result<()> {
    use quinn::rustls::{RootCertStore, pki_types::PrivatePkcs8KeyDer};
    let config = format!(
        "{TRUST}[[service]]\nname = \"h3\"\nports = [\"443/quic=P3\"]\n{NO_SIGNALS}\n[[service.rule]]\nsources = [\"192.0.2.3\"]\ntier = \"P1\""
    );
    let rig = Rig::new(&config, &[])?;
    let identity = rcgen::generate_simple_self_signed(["test".to_owned()])?;
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let server_config =
        quinn::ServerConfig::with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    let client_config = quinn::ClientConfig::with_root_certificates(Arc::new(roots))?;
    let bind =
        |host: &Host, number, port| host.enter(|| UdpSocket::bind((address(false, number), port)));
    let endpoint = |socket, config| {
        quinn::Endpoint::new(Default::default(), config, socket, Arc::new(quinn::TokioRuntime))
    };

    let serve = async |endpoint: quinn::Endpoint| {
        while let Some(incoming) = endpoint.accept().await {
            // Every handshake goes through a Retry, and so sends a second Initial.
            if !incoming.remote_address_validated() {
                incoming.retry()?;
                continue;
            }
            tokio::spawn(async {
                let connection = incoming.await?;
                while let Ok(datagram) = connection.read_datagram().await {
                    connection.send_datagram(datagram)?;
                }
                anyhow::Ok(())
            });
        }
        anyhow::Ok(())
    };
    let connect = async |from: &Host, number, to| {
        let endpoint = endpoint(bind(from, number, 0)?, None)?;
        let connecting = endpoint.connect_with(
            client_config.clone(),
            (address(false, to), 443).into(),
            "test",
        )?;
        anyhow::Ok((tokio::time::timeout(millis(1500), connecting).await??, endpoint))
    };
    let echoes = async |connection: &quinn::Connection| {
        connection.send_datagram("ping".into())?;
        ensure!(tokio::time::timeout(secs(3), connection.read_datagram()).await?? == "ping");
        Ok(())
    };
    let (client, server) = (&rig.pair.client, &rig.pair.server);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::spawn(serve(endpoint(bind(server, 1, 443)?, Some(server_config.clone()))?));
        tokio::spawn(serve(endpoint(bind(client, 2, 443)?, Some(server_config))?));
        let (open, its_endpoint) = connect(client, 2, 1).await?;
        rig.daemon.keep(Tier::P1)?;
        assert!(connect(client, 2, 1).await.is_err(), "a new P3 handshake got through");
        echoes(&connect(client, 3, 1).await?.0).await?;
        // Later connections from the socket of an admitted one are judged for themselves.
        let again = || its_endpoint.connect_with(client_config.clone(), at(false, 443), "test");
        assert!(tokio::time::timeout(millis(500), again()?).await.is_err(), "it rode on the first");
        rig.daemon.keep(Tier::P0)?;
        echoes(&open).await?;
        its_endpoint.rebind(bind(client, 5, 0)?)?;
        echoes(&open).await.context("after migrating")?;
        echoes(&connect(server, 1, 2).await?.0).await.context("the host's own outbound connection")
    })?;
    assert_eq!(
        rig.daemon.service()?.tiers.iter().map(|tier| tier.admitted).collect::<Vec<_>>(),
        [0, 1, 0, 1]
    );
    Ok(())
}
