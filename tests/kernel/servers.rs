//! The adaptive law on real servers that queue inside themselves. The bounds are loose, since the
//! machine may be busy; `cargo xtask bench servers` gives the figures.

use std::{
    io::{BufRead, BufReader, Write},
    thread::{self, sleep},
};

use anyhow::Result;
use lab::{
    load::{IDENTITY, mix},
    millis,
    peers::Peer,
    secs,
    servers::{Kind, PORT, Running, Spec},
};
use rustix::process::{Signal, kill_process};

use crate::rig::{Rig, assert_has, at, need, outcome, web};

crate::tests![
    php_fpm_behind_nginx_is_protected_and_stays_so_across_a_pinned_restart,
    a_pause_of_all_workers_sheds_nothing,
    a_stuck_listener_is_named_and_the_others_are_not_shed,
    early_heads_under_tls_are_blind,
    http_2_under_tls_is_blind_until_it_has_an_app_signal,
];

/// Ten workers at 100 ms, which leaves a busy machine time to spare.
const COST: std::time::Duration = millis(100);
const CAPACITY: f64 = 100.0;

fn php(kind: Kind, flags: &[&str]) -> Result<(Spec, Running, Rig)> {
    need(&["nginx", "/usr/share/doc/php-fpm/copyright"])?;
    let (spec, rig) = (Spec { cost: COST, ..Spec::of(kind) }, Rig::new(&web(""), flags)?);
    Ok((spec, Running::start(spec, &rig.pair)?, rig))
}

fn refused(rig: &Rig) -> Result<u64> {
    Ok(rig.daemon.service()?.tiers.iter().map(|tier| tier.shed).sum())
}

fn php_fpm_behind_nginx_is_protected_and_stays_so_across_a_pinned_restart() -> Result<()> {
    let flags = ["--pin", "/sys/fs/bpf/php"];
    let (spec, _server, Rig { mut daemon, pair }) = php(Kind::Php, &flags)?;
    let load = spec.load(&[(secs(4), mix(CAPACITY, 0.6)), (secs(12), mix(CAPACITY, 4.0))]);
    let (records, log) = thread::scope(|scope| {
        let clients = scope.spawn(|| load.run(&pair.client));
        sleep(secs(9));
        let log = daemon.log();
        daemon.process.stop(Signal::TERM)?;
        daemon.restart(&pair.server, &flags)?;
        anyhow::Ok((clients.join().expect("no panic")?, log))
    })?;
    assert_has(&log, &["web: shedding ", ": requests take "]);
    for window in [secs(7)..secs(9), secs(13)..secs(16)] {
        let [p0, p1, _, p3] = records.by_tier(window);
        let shares = [p0.share(), p1.share(), p3.share()];
        assert!(
            shares[0] > 0.9 && shares[1] > 0.7 && shares[2] < 0.2,
            "{shares:?}\n{}",
            daemon.log()
        );
    }
    Ok(())
}

fn a_pause_of_all_workers_sheds_nothing() -> Result<()> {
    let (spec, server, rig) = php(Kind::Php, &[])?;
    let workers = server.backend.as_ref().expect("php-fpm").workers()?;
    let signal = |signal| workers.iter().try_for_each(|pid| kill_process(*pid, signal));
    thread::scope(|scope| {
        let clients = scope.spawn(|| spec.load(&[(secs(8), mix(80.0, 0.6))]).run(&rig.pair.client));
        sleep(secs(3));
        signal(Signal::STOP)?;
        sleep(secs(2));
        let slowdown = rig.daemon.signal("slowdown");
        signal(Signal::CONT)?;
        assert!(slowdown? > Some(1.0));
        clients.join().expect("no panic")
    })?;
    assert_eq!(refused(&rig)?, 0, "{}", rig.daemon.log());
    Ok(())
}

fn a_stuck_listener_is_named_and_the_others_are_not_shed() -> Result<()> {
    let (spec, server, rig) = php(Kind::PhpReusePort, &[])?;
    kill_process(server.front.workers()?[0], Signal::STOP)?;
    spec.load(&[(secs(6), mix(CAPACITY, 0.6))]).run(&rig.pair.client)?;
    let stuck = format!("the listener on port {PORT} with socket inode");
    assert_has(&rig.daemon.service()?.warnings.concat(), &[&stuck, "is stuck"]);
    assert_eq!(refused(&rig)?, 0, "{}", rig.daemon.log());
    Ok(())
}

fn nginx_with_tls(rig: &Rig, options: &str, directives: &str) -> Result<Peer> {
    let pem = rig.daemon.files.path("tls.pem");
    std::fs::write(&pem, IDENTITY.cert.pem() + &IDENTITY.signing_key.serialize_pem())?;
    let keys = format!("ssl_certificate {0}; ssl_certificate_key {0};", pem.display());
    let site = format!("server {{ listen {PORT} ssl {options}; {keys} {directives} }}");
    Peer::nginx(&rig.pair.server, PORT, &site)
}

fn early_heads_under_tls_are_blind() -> Result<()> {
    const REQUESTS: usize = 50;
    need(&["nginx", "curl"])?;
    let rig = Rig::new(&web(""), &[])?;
    let backend = rig.listen(9000)?;
    let site = "location / { proxy_pass http://127.0.0.1:9000; proxy_buffering off; }";
    let _nginx = nginx_with_tls(&rig, "", site)?;
    thread::spawn(move || {
        backend.incoming().flatten().take(REQUESTS).try_for_each(|mut stream| {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n")?;
            sleep(millis(60));
            stream.write_all(b"the body")
        })
    });
    rig.pair.client.sh(&format!("curl -fsk -m 20 'https://{}/[1-{REQUESTS}]'", at(false, PORT)))?;
    let says_why = |why: &String| why.contains("begin at once and go on later");
    rig.daemon.wait_until("it is blind", secs(10), |it| it.warnings.iter().any(says_why)).map(drop)
}

fn http_2_under_tls_is_blind_until_it_has_an_app_signal() -> Result<()> {
    need(&["nginx", "curl"])?;
    let rig = Rig::new(&web(""), &[])?;
    let _nginx = nginx_with_tls(&rig, "http2", "return 200;")?;
    let curl = format!("curl -fsk -m 20 --http2 https://{}/", at(false, PORT));
    assert_eq!(rig.daemon.service()?.blind, None);
    lab::wait_until("it is blind", secs(10), || {
        rig.pair.client.sh(&curl)?;
        Ok(rig.daemon.service()?.blind.is_some())
    })?;
    let says = ["unnoticed: most requests cannot be told apart", "as an `app` signal"];
    assert_has(&rig.daemon.run("status")?, &says);
    assert_has(&outcome(&mut rig.daemon.command("doctor"))?.1, &says);
    assert_has(&rig.scrape()?, &["shedder_blind{service=\"web\"} 1"]);
    assert!(rig.daemon.service()?.untimed_requests > 0);

    rig.daemon.files.configure(&web("signals.app.waiting.limit = 10"))?;
    rig.daemon.run("reload").and_then(|_| rig.daemon.run("report waiting 1"))?;
    rig.daemon.wait_until("it sees again", secs(5), |service| service.blind.is_none()).map(drop)
}
