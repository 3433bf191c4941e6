//! Shedding requests to MariaDB and Redis, which must never stop a transaction or a pipeline midway.

use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::TcpStream,
    process::Stdio,
    thread::{self, sleep},
};

use anyhow::{Context, Result};
use lab::{
    host::{Process, output},
    millis,
    protocols::{MARIADB, REDIS},
    secs,
};
use shedder_common::Tier;

use crate::rig::{Rig, manual, need};

crate::tests![
    a_commit_is_never_held_and_a_query_of_any_length_can_be,
    a_long_pipeline_is_applied_whole_or_not_at_all,
    with_resets_a_command_that_is_tried_again_is_applied_once,
];

fn a_commit_is_never_held_and_a_query_of_any_length_can_be() -> Result<()> {
    need(&["/usr/sbin/mariadbd", "mariadb"])?;
    let rig = Rig::new(&manual("shed = 'requests'\nmax-hold = '1m'"), &[])?;
    let server = MARIADB.serve(&rig.pair)?;
    let connect = "exec mariadb --no-defaults --skip-ssl -h 192.0.2.1 -P 8080 -nBN mysql";
    let mut shell = server.shell(&rig.pair.client, connect);
    let mut client = Process::spawn(shell.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    let mut rows = BufReader::new(client.0.stdout.take().context("no output")?).lines();
    let mut input = client.0.stdin.take().context("no input")?;
    let long: String =
        (776..=782).map(|len| format!("DO LENGTH('{}');", "a".repeat(len))).collect();
    writeln!(
        input,
        "CREATE TABLE t (n int); {long} BEGIN; INSERT INTO t VALUES (7); SELECT 'open';"
    )?;
    assert_eq!(rows.next().transpose()?.as_deref(), Some("open"));

    rig.daemon.keep(Tier::P0)?;
    writeln!(input, "COMMIT; SELECT 'held';")?;
    rig.daemon.wait_until("a query is held", secs(10), |it| it.tiers[2].requests_shed == 1)?;
    let read = "mariadb --no-defaults -S socket -BN mysql -e 'SELECT n FROM t'";
    assert_eq!(output(&mut server.shell(&rig.pair.server, read))?, "7\n");
    rig.daemon.keep(Tier::P3)?;
    assert_eq!(rows.next().transpose()?.as_deref(), Some("held"));
    Ok(())
}

fn increment(key: &str) -> String {
    format!("*2\r\n$4\r\nINCR\r\n${}\r\n{key}\r\n", key.len())
}

/// A connection that has had its first request.
fn connect(rig: &Rig, tier: Tier) -> Result<BufReader<TcpStream>> {
    let mut stream = BufReader::new(rig.connect(tier)?);
    stream.get_ref().set_nodelay(true)?;
    count(&mut stream, "first").map(|_| stream)
}

/// Adds one to a counter, and returns what that was before.
fn count(stream: &mut BufReader<TcpStream>, key: &str) -> Result<usize> {
    let mut reply = String::new();
    stream.get_mut().write_all(increment(key).as_bytes())?;
    stream.read_line(&mut reply)?;
    Ok(reply.trim_matches([':', '\r', '\n']).parse::<usize>()? - 1)
}

fn a_long_pipeline_is_applied_whole_or_not_at_all() -> Result<()> {
    const COMMANDS: usize = 5600;
    need(&["redis-server"])?;
    let rig = Rig::new(&manual("shed = 'requests'\naction = 'reset'"), &[])?;
    let _server = REDIS.serve(&rig.pair)?;
    let (mut witness, mut wholes) = (connect(&rig, Tier::P0)?, 0);
    for round in 0..12 {
        rig.daemon.keep(Tier::P3)?;
        let (mut stream, key) = (connect(&rig, Tier::P3)?, format!("k{round:02}"));
        let (mut writer, command) = (stream.get_ref().try_clone()?, increment(&key));
        thread::scope(|scope| {
            scope.spawn(move || {
                stream.by_ref().lines().take(COMMANDS).take_while(Result::is_ok).count()
            });
            // As redis-py writes it, and slowly enough for each part to be answered before the next.
            for (index, part) in
                command.repeat(COMMANDS).as_bytes().chunks(280 * command.len()).enumerate()
            {
                (index == round % 3).then(|| rig.daemon.keep(Tier::P2)).transpose()?;
                let _ = writer.write_all(part);
                sleep(millis(3));
            }
            anyhow::Ok(())
        })?;
        let applied = count(&mut witness, &key)?;
        assert!(applied == 0 || applied == COMMANDS, "{applied} in round {round}");
        wholes += usize::from(applied == COMMANDS);
    }
    assert_eq!(wholes, 8);
    Ok(())
}

fn with_resets_a_command_that_is_tried_again_is_applied_once() -> Result<()> {
    need(&["redis-server"])?;
    let rig = Rig::new(&manual("shed = 'requests'\naction = 'reset'"), &[])?;
    let _server = REDIS.serve(&rig.pair)?;
    let mut stream = connect(&rig, Tier::P3)?;
    rig.daemon.keep(Tier::P2)?;
    let error =
        count(&mut stream, "orders").expect_err("it is refused").downcast::<std::io::Error>()?;
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    rig.daemon.keep(Tier::P3)?;
    sleep(millis(500));
    assert_eq!(count(&mut connect(&rig, Tier::P3)?, "orders")?, 0);
    Ok(())
}
