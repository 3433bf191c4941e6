//! Resets and the 503 exchange, frame by frame through the loaded program.

use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use lab::{
    daemon::AT_TC,
    frame::Frame,
    host::{CLIENT_MAC, SERVER_MAC},
    wire::{XDP_DROP, XDP_PASS, XDP_TX},
};
use shedder_common::{
    Tier,
    packet::{ACK, FIN, PSH, RST, SYN},
};

use crate::rig::{PORT, Twins, assert_has, manual};

crate::tests![
    resets_are_valid_for_every_shape_of_syn,
    the_503_survives_loss_and_a_change_of_keep_tier,
    what_is_not_http1_is_reset,
    the_503_and_marks_work_across_fragments,
    only_the_refused_connection_is_answered,
    nothing_is_sent_to_groups_or_past_the_budget,
    retry_after_is_jittered_upward_and_secrets_differ_by_load,
];

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n";

#[derive(Debug, PartialEq)]
struct Reply {
    flags: u8,
    seq: u32,
    ack: u32,
    text: String,
    frame_len: usize,
}

/// The program's reply, which an independent parser must find valid and addressed to the sender.
fn reply(twins: &mut Twins, keep: Tier, sent: &Frame) -> Result<Reply> {
    let request = sent.bytes();
    let (action, frame) = twins.run(keep, &request)?;
    assert_eq!(action, XDP_TX, "no reply to {sent:?}");
    let link_len = 14 + 4 * sent.tags.len();
    assert_eq!(frame[..link_len], [&CLIENT_MAC[..], &SERVER_MAC, &request[12..link_len]].concat());
    let packet = SlicedPacket::from_ethernet(&frame)?;
    let Some(TransportSlice::Tcp(tcp)) = packet.transport else { panic!("not TCP") };
    let (from, to, checksum, len) = match packet.net.context("not IP")? {
        NetSlice::Ipv4(ip) => {
            let ip = ip.header().to_header();
            assert_eq!(ip.header_checksum, ip.calc_header_checksum());
            (
                ip.source.into(),
                ip.destination.into(),
                tcp.calc_checksum_ipv4(ip.source, ip.destination)?,
                ip.total_len,
            )
        }
        NetSlice::Ipv6(ip) => {
            let ip = ip.header().to_header();
            (
                ip.source.into(),
                ip.destination.into(),
                tcp.calc_checksum_ipv6(ip.source, ip.destination)?,
                ip.payload_length + 40,
            )
        }
        NetSlice::Arp(_) => panic!("not IP"),
    };
    let ends = [(from, tcp.source_port()), (to, tcp.destination_port())]
        .map(|(ip, port)| std::net::SocketAddr::new(ip, port));
    assert_eq!(
        (ends, tcp.checksum(), frame.len()),
        ([sent.to, sent.from], checksum, link_len + usize::from(len))
    );
    let text = String::from_utf8(tcp.payload().into())?;
    Ok(Reply {
        flags: tcp.slice()[13],
        seq: tcp.sequence_number(),
        ack: tcp.acknowledgment_number(),
        text,
        frame_len: frame.len(),
    })
}

/// A payload that takes several buffers, which at tc older kernels cannot run.
fn large() -> usize {
    if AT_TC.load(Ordering::Relaxed) { 2000 } else { 8000 }
}

fn shapes() -> impl Iterator<Item = Frame> {
    [false, true].into_iter().flat_map(|v6| {
        let syn = move || Frame::syn(v6, PORT);
        [
            syn(),
            Frame { tcp_options: Vec::new(), seq: u32::MAX, ..syn() },
            Frame {
                tags: vec![0x8100],
                ipv4_options: vec![1; 8],
                extensions: vec![(0, 8), (60, 16)],
                ..syn()
            },
            Frame { tags: vec![0x88a8, 0x8100], payload: vec![0; large()], ..syn() },
        ]
    })
}

fn responder(keys: &str) -> Result<Twins> {
    Twins::new(&manual(&format!("action = \"http-503\"\n{keys}")))
}

/// Sends the SYN at keep-tier 0, and returns the first sequence number of the response.
fn shake(twins: &mut Twins, syn: &Frame) -> Result<u32> {
    let reply = reply(twins, Tier::P0, syn)?;
    assert_eq!((reply.flags, reply.ack), (SYN | ACK, syn.seq.wrapping_add(1)));
    assert!(reply.frame_len <= syn.bytes().len(), "the reply is larger than the SYN");
    Ok(reply.seq.wrapping_add(1))
}

fn resets_are_valid_for_every_shape_of_syn() -> Result<()> {
    let mut twins = Twins::new(&manual("action = { P2 = \"reset\" }"))?;
    for syn in shapes() {
        let reply = reply(&mut twins, Tier::P0, &syn)?;
        assert_eq!((reply.flags, reply.seq, reply.ack), (RST | ACK, 0, syn.seq.wrapping_add(1)));
    }
    assert_eq!(twins.run(Tier::P0, &Frame::syn(false, PORT).marked(Tier::P3).bytes())?.0, XDP_DROP);
    Ok(())
}

fn the_503_survives_loss_and_a_change_of_keep_tier() -> Result<()> {
    let (twins, sent) = (&mut responder("")?, 1 + large() as u32);
    for syn in shapes() {
        let start = shake(twins, &syn)?;
        assert_eq!(shake(twins, &syn)?, start, "after a lost SYN-ACK");
        let heard = |bytes: u32| syn.seq.wrapping_add(1).wrapping_add(bytes);
        assert_eq!(twins.run(Tier::P3, &syn.then(ACK, 0, start, &[]).bytes())?.0, XDP_DROP);

        let (first, second) = (
            syn.then(ACK, 0, start, &REQUEST[..1]),
            syn.then(PSH | ACK, 1, start, &vec![b'E'; large()]),
        );
        let duplicate = reply(twins, Tier::P3, &second)?;
        assert_eq!(
            (duplicate.flags, duplicate.ack, &*duplicate.text),
            (ACK, heard(0), ""),
            "after a lost first segment"
        );
        let response = reply(twins, Tier::P3, &first)?;
        assert_eq!(
            (response.flags, response.seq, response.ack),
            (FIN | PSH | ACK, start, heard(1))
        );
        assert_has(
            &response.text,
            &[
                "HTTP/1.1 503 Service Unavailable\r\n",
                "\r\nX-Reason: load-shedding\r\n",
                "\r\nRetry-After: ",
            ],
        );
        assert!(response.text.ends_with("\r\n\r\n"));
        assert_eq!(
            reply(twins, Tier::P0, &second)?,
            Reply { ack: heard(sent), ..response },
            "after a lost response"
        );

        let end = start.wrapping_add(reply(twins, Tier::P0, &first)?.text.len() as u32 + 1);
        for _lost_final_ack in 0..2 {
            let last = reply(twins, Tier::P3, &syn.then(FIN | ACK, sent, end, &[]))?;
            assert_eq!(
                (last.flags, last.seq, last.ack, &*last.text),
                (ACK, end, heard(sent + 1), "")
            );
        }
    }
    assert_eq!(twins.kernel.counters.service(twins.ids.service("web"))?.responses_503, 8);
    Ok(())
}

fn what_is_not_http1_is_reset() -> Result<()> {
    let twins = &mut responder("")?;
    let openings: [(&[u8], u8, u8); 7] = [
        (&[0x16, 3, 1, 2, 0, 1], ACK, RST),
        (b"PRI * HTTP/2.0\r\n", ACK, RST),
        (b"SSH-2.0-OpenSSH\r\n", ACK, RST),
        (b"", FIN | ACK, FIN | ACK),
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 80\r\n", ACK, FIN | PSH | ACK),
        (b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0GET / HTTP/1.0\r\n\r\n", ACK, FIN | PSH | ACK),
        (b"DELETE /a HTTP/1.0\r\n\r\n", FIN | ACK, FIN | PSH | ACK),
    ];
    for (opening, flags, expected) in openings {
        let syn = Frame::syn(false, PORT);
        let start = shake(twins, &syn)?;
        let reply = reply(twins, Tier::P0, &syn.then(flags, 0, start, opening))?;
        assert_eq!((reply.flags, reply.seq), (expected, start), "{}", opening.escape_ascii());
    }
    Ok(())
}

fn the_503_and_marks_work_across_fragments() -> Result<()> {
    let (twins, syn) = (&mut responder("inherit = true")?, Frame::syn(false, PORT));
    twins.linear = Some(34);
    let start = shake(twins, &syn)?;
    assert_has(&reply(twins, Tier::P0, &syn.then(ACK, 0, start, REQUEST))?.text, &["503"]);
    let admitted = Frame::syn(false, PORT);
    twins.linear = Some(if AT_TC.load(Ordering::Relaxed) { 34 } else { 14 });
    assert_eq!(
        twins.run(Tier::P3, &admitted.bytes())?,
        (XDP_PASS, admitted.marked(Tier::P2).bytes())
    );
    Ok(())
}

fn only_the_refused_connection_is_answered() -> Result<()> {
    let (twins, syn) = (&mut responder("")?, Frame::syn(false, PORT));
    let start = shake(twins, &syn)?;
    let request = syn.then(ACK, 0, start, REQUEST);
    let others = [
        Frame { from: Frame::syn(false, PORT).from, ..request.clone() },
        Frame { ack: start.wrapping_sub(1), ..request.clone() },
        Frame { ack: start.wrapping_add(1000), ..request.clone() },
        Frame { seq: syn.seq.wrapping_sub(5), ..request.clone() },
    ];
    for other in others {
        assert_eq!(twins.run(Tier::P0, &other.bytes())?, (XDP_PASS, other.bytes()));
    }
    assert_eq!(twins.run(Tier::P0, &request.bytes())?.0, XDP_TX);
    // The retransmitted SYN gets in, and the host happens to pick the same sequence number.
    assert_eq!(twins.run(Tier::P3, &syn.bytes())?.0, XDP_PASS);
    assert_eq!(twins.run(Tier::P0, &request.bytes())?.0, XDP_PASS);
    Ok(())
}

fn nothing_is_sent_to_groups_or_past_the_budget() -> Result<()> {
    let mut twins =
        Twins::new(&format!("reply-rate = \"1/min\"\n{}", manual("action = \"reset\"")))?;
    let from = |source: &str| {
        Frame::syn(source.contains(':'), PORT).sent_by(source.parse().expect("an address"))
    };
    let unanswerable = [
        from("224.0.0.1"),
        from("255.255.255.255"),
        from("0.0.0.0"),
        from("127.0.0.1"),
        from("ff02::1"),
        from("::"),
        Frame { to: "224.0.0.1:8080".parse()?, ..Frame::syn(false, PORT) },
        Frame { destination_mac: [0xff; 6], ..Frame::syn(false, PORT) },
        Frame { flags: SYN | RST, ..Frame::syn(false, PORT) },
    ];
    for syn in &unanswerable {
        assert_eq!(twins.run(Tier::P0, &syn.bytes())?.0, XDP_DROP, "{syn:?}");
    }
    for action in [XDP_TX, XDP_DROP, XDP_DROP] {
        assert_eq!(twins.run(Tier::P0, &Frame::syn(false, PORT).bytes())?.0, action);
    }
    let counters = twins.kernel.counters.service(twins.ids.service("web"))?;
    assert_eq!((counters.resets, counters.replies_dropped), (1, unanswerable.len() as u64 + 2));
    Ok(())
}

fn retry_after_is_jittered_upward_and_secrets_differ_by_load() -> Result<()> {
    let (same_syn, mut cookies) = (Frame::syn(false, PORT), std::collections::BTreeSet::new());
    for (setting, range) in [("1s", 1..=2), ("8s", 8..=12), ("15m", 900..=1350)] {
        let (twins, mut waits) = (
            &mut responder(&format!("retry-after = \"{setting}\""))?,
            std::collections::BTreeSet::new(),
        );
        cookies.insert(shake(twins, &same_syn)?);
        for _ in 0..60 {
            let syn = Frame::syn(false, PORT);
            let start = shake(twins, &syn)?;
            let text = reply(twins, Tier::P0, &syn.then(ACK, 0, start, REQUEST))?.text;
            waits.insert(
                text.split_once("Retry-After: ")
                    .context("no Retry-After")?
                    .1
                    .trim_end()
                    .parse::<u32>()?,
            );
        }
        assert!(waits.len() > 1 && waits.iter().all(|wait| range.contains(wait)), "{waits:?}");
    }
    assert_eq!(cookies.len(), 3);
    Ok(())
}
