//! Requests timed between other people's programs: curl, and nginx in front of a slow backend.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    thread,
    time::Duration,
};

use anyhow::Result;
use lab::{host::NIC, host::UPLINK, millis, peers::Peer, tracked::spans};
use shedder::engine::request::RequestKind;
use shedder_common::Tier;
use socket2::Protocol;
use tempfile::TempDir;

use crate::{
    rig::{PORT, at, need},
    sockets::{Ends, OK, Stage, asked, listen, socket},
};

crate::tests![
    tls_handshakes_and_tickets_are_neither_requests_nor_answers,
    http_2_is_timed_only_without_tls,
    a_server_bound_to_a_macvlan_is_timed_on_the_device_beneath,
];

const DELAY: Duration = millis(100);

/// Answers this many requests, each after [`DELAY`].
fn serve_slowly(listener: &TcpListener, requests: usize) {
    for mut stream in listener.incoming().flatten().take(requests) {
        let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
        lines.find(String::is_empty);
        thread::sleep(DELAY);
        let _ = stream.write_all(OK);
    }
}

struct Site {
    stage: Stage,
    _nginx: Peer,
    _keys: TempDir,
}

impl Site {
    fn new(listen: &str, directives: &str, requests: usize) -> Result<Self> {
        need(&["nginx", "curl"])?;
        let (stage, keys) = (Stage::new("", None)?, tempfile::tempdir()?);
        let identity = rcgen::generate_simple_self_signed(["test".to_owned()])?;
        let (host, at) = (&stage.pair.server, keys.path().display());
        std::fs::write(keys.path().join("cert.der"), identity.cert.der())?;
        std::fs::write(keys.path().join("key.der"), identity.signing_key.serialize_der())?;
        host.sh(&format!(
            "cd {at}; for it in CERTIFICATE:cert 'PRIVATE KEY:key'; do
               echo \"-----BEGIN ${{it%:*}}-----\"; base64 ${{it#*:}}.der; echo \"-----END ${{it%:*}}-----\"
             done > both.pem"
        ))?;
        let backend = host.enter(|| TcpListener::bind("127.0.0.1:9000"))?;
        thread::spawn(move || serve_slowly(&backend, requests));
        let http = format!(
            "server {{ listen {PORT} {listen}; ssl_certificate {at}/both.pem; ssl_certificate_key {at}/both.pem;
               {directives} location / {{ proxy_pass http://127.0.0.1:9000; }} }}"
        );
        Ok(Self { _nginx: Peer::nginx(host, PORT, &http)?, stage, _keys: keys })
    }

    /// Makes two requests in a row.
    fn curl(&self, flags: &str, scheme: &str) -> Result<()> {
        let url = format!("{scheme}://{}/", at(false, PORT));
        self.stage.pair.client.sh(&format!("curl -fsk -m 20 {flags} {url} {url}")).map(drop)
    }
}

fn tls_handshakes_and_tickets_are_neither_requests_nor_answers() -> Result<()> {
    for (directives, proxy) in [
        ("ssl_protocols TLSv1.2;", false),
        ("ssl_protocols TLSv1.3;", false),
        ("ssl_protocols TLSv1.3;", true),
        ("ssl_protocols TLSv1.3; ssl_session_tickets off;", false),
        // The client's first guess at a key is wrong, so it is asked to try again.
        ("ssl_protocols TLSv1.3; ssl_ecdh_curve secp384r1;", false),
    ] {
        let (listen, flags) =
            if proxy { ("ssl proxy_protocol", "--haproxy-protocol") } else { ("ssl", "") };
        let mut site = Site::new(listen, directives, 24)?;
        // The port first has to show that it answers.
        (0..4).try_for_each(|_| site.curl(flags, "https"))?;
        site.stage.timed.tick();
        for round in 0..8 {
            // A second connection resumes the session.
            let header = if round % 2 == 0 { "" } else { "-H 'Connection: close'" };
            site.curl(&format!("{flags} {header}"), "https")?;
            let (requests, _) = site.stage.timed.tick();
            let (events, mut answers) = (requests.events, 0);
            assert_eq!(
                (events.len(), events[0].kind),
                (6, asked(Tier::P2, true)),
                "{directives} {events:?}"
            );
            for pair in events.chunks(3).filter(|pair| pair[1].kind == RequestKind::Answered) {
                assert!(pair[1].at - pair[0].at >= DELAY, "{directives} {events:?}");
                answers += 1;
            }
            assert_eq!(answers, 2, "{directives} {events:?}");
            assert_eq!(requests.untimed_share, Some(0.0));
        }
    }
    Ok(())
}

fn http_2_is_timed_only_without_tls() -> Result<()> {
    for (listen, directives, scheme) in [
        ("ssl http2", "ssl_protocols TLSv1.2;", "https"),
        ("ssl http2", "ssl_protocols TLSv1.3;", "https"),
        ("http2", "", "http"),
    ] {
        let mut site = Site::new(listen, directives, 3)?;
        let url = format!("{scheme}://{}/", at(false, PORT));
        for _ in 0..3 {
            site.stage.pair.client.sh(&format!("curl -fsk -m 20 --http2-prior-knowledge {url}"))?;
        }
        let (requests, _) = site.stage.timed.tick();
        let is_timed = scheme == "http";
        assert_eq!(requests.untimed_share, Some(f32::from(!is_timed)), "{listen} {directives}");
        let slow = spans(&requests.events).into_iter().filter(|it| it.ended - it.asked >= DELAY);
        assert!(!is_timed || slow.count() == 3, "{:?}", requests.events);
        let count = |is_it: fn(&RequestKind) -> bool| {
            requests.events.iter().filter(|it| is_it(&it.kind)).count()
        };
        let ended = count(|kind| matches!(kind, RequestKind::Completed | RequestKind::Forgotten));
        assert_eq!(count(|kind| matches!(kind, RequestKind::Asked { .. })), ended);
    }
    Ok(())
}

fn a_server_bound_to_a_macvlan_is_timed_on_the_device_beneath() -> Result<()> {
    let mut stage = Stage::new("", None)?;
    let (client, server) = (&stage.pair.client, &stage.pair.server);
    server.sh(&format!(
        "ip link add upper0 address 02:00:00:00:00:03 link {NIC} type macvlan
         ip -4 address flush dev {NIC}; ip address add 192.0.2.1/24 dev upper0; ip link set upper0 up"
    ))?;
    client.sh(&format!("ip neighbour replace 192.0.2.1 lladdr 02:00:00:00:00:03 dev {UPLINK}"))?;
    let (bound, asking) = (socket(server, Protocol::TCP)?, socket(client, Protocol::TCP)?);
    bound.bind_device(Some(b"upper0"))?;
    let listener = listen(bound)?;
    asking.connect(&at(false, PORT).into())?;
    stage.expect_timed(&mut Ends::accept(asking.into(), &listener)?, asked(Tier::P2, true))
}
