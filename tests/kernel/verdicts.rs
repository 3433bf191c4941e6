//! The loaded program's verdicts, frame by frame.

use std::{fs::File, net::IpAddr, sync::atomic::Ordering};

use anyhow::Result;
use lab::{
    daemon::AT_TC,
    endurance,
    frame::Frame,
    fuzz,
    packets::{self, Case},
    wire::{XDP_DROP, XDP_PASS, as_xdp_action},
};
use shedder::{
    capture,
    config::Mode,
    datapath::{Program, VERIFIER_LIMIT, test_run},
};
use shedder_common::{Tier, gate::Meter, packet::ACK};

use crate::rig::{PORT, Twins, captures, manual};

crate::tests![
    named_packets_get_their_verdicts_at_every_keep_tier,
    named_packets_get_them_across_fragments,
    every_program_is_well_within_the_verifiers_limit,
    a_flood_is_refused_and_counted_but_never_takes_an_admitted_syn,
    mutated_and_truncated_frames_get_the_same_verdict_natively,
    captured_frames_get_the_same_verdict_natively,
    four_thousand_prefixes_are_matched_as_a_linear_search_would,
    retransmissions_count_one_tier_lower_or_go_free,
    all_initials_of_a_quic_flow_share_one_verdict,
    quic_connections_from_one_socket_are_judged_alone,
    the_bucket_gives_one_rate_however_syns_are_spread_over_cpus,
    memory_stays_fixed_under_distinct_sources,
];

fn check<'a>(twins: &mut Twins, keep: Tier, cases: impl Iterator<Item = &'a Case>) -> Result<()> {
    for Case { name, frame, tier } in cases {
        let (is_dropped, linear) = (twins.drops(keep, frame, name)?, twins.linear);
        assert_eq!(
            is_dropped,
            tier.is_some_and(|tier| tier > keep),
            "{name} at {keep}, split at {linear:?}"
        );
    }
    Ok(())
}

fn named_packets_get_their_verdicts_at_every_keep_tier() -> Result<()> {
    let mut twins = Twins::new(packets::CONFIG)?;
    for keep in Tier::ALL {
        // The larger are for the next test, since older kernels cannot run them at tc.
        check(&mut twins, keep, packets::table().iter().filter(|case| case.frame.len() < 3000))?;
    }
    // Three tags in both families, and too long a chain, at each keep-tier.
    assert_eq!((twins.kernel.counters.unparsed()?, twins.native.unparsed()), (12, 12));
    Ok(())
}

fn named_packets_get_them_across_fragments() -> Result<()> {
    let mut twins = Twins::new(packets::CONFIG)?;
    // The kernel leaves at least an Ethernet header in the first buffer, and at tc the IP header.
    let least = if AT_TC.load(Ordering::Relaxed) { 54 } else { 14 };
    for (linear, keep) in
        [14, 20, 34, 47, 54, 60, 74, 90, 3000].into_iter().zip(Tier::ALL[..3].iter().cycle())
    {
        twins.linear = Some(linear.max(least));
        check(&mut twins, *keep, packets::table().iter())?;
    }
    assert_eq!((twins.kernel.counters.unparsed()?, twins.native.unparsed()), (27, 27));
    Ok(())
}

fn every_program_is_well_within_the_verifiers_limit() -> Result<()> {
    let program = &mut Program::load(Mode::Auto)?.program;
    program.load_timing()?;
    let counts = program.verified_instructions();
    println!("verified, of {VERIFIER_LIMIT}: {counts:?}");
    assert!(counts.len() == 8 && counts.iter().all(|(_, count)| *count < VERIFIER_LIMIT / 2));
    Ok(())
}

fn a_flood_is_refused_and_counted_but_never_takes_an_admitted_syn() -> Result<()> {
    flood(&manual(""))?;
    // A source with a quota takes another way.
    flood(&(manual("") + "[[quota]]\nname = 'g'\nsources = ['192.0.2.2']\nP1 = '100/s'"))
}

fn flood(config: &str) -> Result<()> {
    const FLOOD: u32 = 100_000;
    let (mut twins, at_tc) = (Twins::new(config)?, AT_TC.load(Ordering::Relaxed));
    let [admitted, refused] = [(); 2].map(|()| Frame::syn(false, PORT).marked(Tier::P3).bytes());
    let [p1, retried] = [(); 2].map(|()| Frame::syn(false, PORT).marked(Tier::P1).bytes());
    assert!(
        !twins.drops(Tier::P3, &admitted, "a SYN")? && twins.drops(Tier::P0, &retried, "a SYN")?
    );
    for (frame, expected) in
        [(&refused, XDP_DROP), (&admitted, XDP_PASS), (&p1, XDP_PASS), (&retried, XDP_DROP)]
    {
        assert_eq!(twins.drops(Tier::P1, frame, "a SYN")?, expected == XDP_DROP);
        let program = &twins.kernel.program;
        let action =
            test_run(if at_tc { program.tc()? } else { program.xdp()? }, frame, &mut [], FLOOD)?
                .action;
        assert_eq!(if at_tc { as_xdp_action(action) } else { action }, expected);
    }
    let tiers = twins.kernel.counters.service(twins.ids.service("web"))?.tiers;
    let each = u64::from(FLOOD) + 1;
    assert_eq!(tiers.map(|it| (it.admitted, it.shed)), [(0, 0), (1, 1), (0, each), (1, each)]);
    Ok(())
}

fn mutated_and_truncated_frames_get_the_same_verdict_natively() -> Result<()> {
    let (mut twins, mut random, mut dropped) =
        (Twins::new(packets::CONFIG)?, fastrand::Rng::with_seed(1), 0);
    for _ in 0..60 {
        for seed in fuzz::packet_seeds() {
            let frame = fuzz::mutate(&mut random, &[seed]);
            // The kernel runs nothing shorter than an Ethernet header.
            dropped +=
                usize::from(frame.len() >= 14 && twins.drops(Tier::P0, &frame, "a mutated frame")?);
        }
    }
    assert!(dropped > 500, "only {dropped} mutated frames were still new connections");
    for v6 in [false, true] {
        let whole =
            Frame { tags: vec![0x8100], extensions: vec![(60, 16)], ..Frame::syn(v6, 8003) }
                .bytes();
        for len in 14..=whole.len() {
            assert_eq!(
                twins.drops(Tier::P0, &whole[..len], "a truncated frame")?,
                len == whole.len()
            );
        }
    }
    Ok(())
}

fn captured_frames_get_the_same_verdict_natively() -> Result<()> {
    let paths = captures()?;
    let mut twins = Twins::new("[[service]]\nname = \"all\"\nports = [\"1-65535\", 22, 179]")?;
    let mut syns = 0;
    for path in paths {
        capture::read(File::open(&path)?, |record| {
            let Some(frame) = record.as_ethernet() else { return Ok(()) };
            let transport = etherparse::SlicedPacket::from_ethernet(frame)
                .ok()
                .and_then(|packet| packet.transport);
            let is_syn = matches!(transport, Some(etherparse::TransportSlice::Tcp(tcp)) if tcp.syn() && !tcp.ack());
            assert_eq!(
                twins.drops(Tier::P0, frame, &path.to_string_lossy())?,
                is_syn,
                "{}",
                path.display()
            );
            syns += usize::from(is_syn);
            Ok(())
        })?;
    }
    assert!(syns > 0, "the captures have no SYN");
    Ok(())
}

fn four_thousand_prefixes_are_matched_as_a_linear_search_would() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    // In small spaces, so that many nest.
    let address = |random: &mut fastrand::Rng, v6| match v6 {
        false => IpAddr::from((10 << 24 | random.u32(..1 << 22)).to_be_bytes()),
        true => IpAddr::from((0x2001 << 112 | random.u128(..1 << 22) << 53).to_be_bytes()),
    };
    let rules: Vec<(shedder::config::Prefix, Tier)> = (0..4094)
        .map(|index| {
            let (v6, host_bits) = (index % 2 == 0, random.u8(..14));
            let text =
                format!("{}/{}", address(&mut random, v6), if v6 { 75 } else { 32 } - host_bits);
            (text.parse().expect("a prefix"), Tier::ALL[random.usize(..4)])
        })
        .collect();
    let written: String = rules
        .iter()
        .map(|(prefix, tier)| {
            format!("[[service.rule]]\nsources = [\"{prefix}\"]\ntier = \"{tier}\"\n")
        })
        .collect();
    let mut twins = Twins::new(&manual(&written))?;
    for index in 0..1000 {
        let (source, keep) = (address(&mut random, index % 2 == 0), Tier::ALL[index % 3]);
        let tier = rules
            .iter()
            .find(|(prefix, _)| prefix.contains(source))
            .map_or(Tier::P2, |rule| rule.1);
        let frame = Frame::syn(source.is_ipv6(), PORT).sent_by(source).bytes();
        assert_eq!(twins.drops(keep, &frame, "a SYN")?, tier > keep, "{source} is {tier}");
    }
    Ok(())
}

fn retransmissions_count_one_tier_lower_or_go_free() -> Result<()> {
    let mut twins = Twins::new(&manual(""))?;
    let syn = Frame::syn(false, PORT).marked(Tier::P1).bytes();
    for (keep, is_dropped) in
        [(Tier::P0, true), (Tier::P1, true), (Tier::P1, true), (Tier::P2, false), (Tier::P0, false)]
    {
        assert_eq!(twins.drops(keep, &syn, "a retransmission")?, is_dropped, "at keep-tier {keep}");
    }
    let [_, p1, p2, _] = twins.kernel.counters.service(twins.ids.service("web"))?.tiers;
    assert_eq!((p1.shed, p1.retries, p2.shed, p2.admitted, p2.retries), (1, 0, 2, 1, 3));
    Ok(())
}

fn all_initials_of_a_quic_flow_share_one_verdict() -> Result<()> {
    let mut twins = Twins::new(packets::CONFIG)?;
    let [admitted, refused] = [(); 2].map(|()| Frame::datagram(true, 443, &packets::quic(0xc0, 1)));
    assert!(!twins.drops(Tier::P3, &admitted.bytes(), "the first Initial")?);
    assert!(!twins.drops(Tier::P0, &admitted.bytes(), "the Initial after a Retry")?);
    assert!(twins.drops(Tier::P2, &refused.bytes(), "another flow's Initial")?);
    assert!(twins.drops(
        Tier::P2,
        &refused.clone().marked(Tier::P0).bytes(),
        "its second, marked higher"
    )?);
    assert!(!twins.drops(Tier::P3, &refused.bytes(), "the same once shedding has ended")?);
    Ok(())
}

fn quic_connections_from_one_socket_are_judged_alone() -> Result<()> {
    let mut twins = Twins::new(packets::CONFIG)?;
    for (v6, id_len) in [(false, 8), (true, 20)] {
        let socket = Frame::datagram(v6, 443, &[]);
        let initial = |destination: &[u8], connection: u8, tier| {
            let source = [vec![9; id_len - 1], vec![connection]].concat();
            let ids = [destination, &source].map(|id| [&[id.len() as u8], id].concat()).concat();
            let mut payload = packets::quic(0xc0, 1);
            payload[5..][..ids.len()].copy_from_slice(&ids);
            Frame { payload, ..socket.clone() }.marked(tier).bytes()
        };
        for (connection, tier) in (0..20).zip([Tier::P3, Tier::P0].into_iter().cycle()) {
            let first = initial(&[1; 8], connection, tier);
            assert_eq!(twins.drops(Tier::P1, &first, "a first Initial")?, tier == Tier::P3);
            // The server has chosen another destination ID, and the mark counts no more.
            let later =
                initial(&[2; 16], connection, if tier == Tier::P3 { Tier::P0 } else { Tier::P3 });
            assert_eq!(twins.drops(Tier::P1, &later, "a later Initial")?, tier == Tier::P3);
        }
    }
    assert_eq!(twins.kernel.counters.service(twins.ids.service("shop"))?.tiers[0].admitted, 20);
    Ok(())
}

fn the_bucket_gives_one_rate_however_syns_are_spread_over_cpus() -> Result<()> {
    use lab::host::Side;
    let mut twins = Twins::new(&manual(""))?;
    let id = twins.ids.service("web");
    let token = 40_000_000;
    for sides in [&[Side::Server][..], &[Side::Server, Side::Client]] {
        let meter = Meter {
            cost_ns: [token; 4],
            allowance_ns: [20 * token; 5],
            max_debt_ns: 50 * token,
            ..Meter::NONE
        };
        std::thread::sleep(lab::millis(900));
        let (before, start) =
            (twins.kernel.counters.service(id)?.tiers[2], std::time::Instant::now());
        twins.kernel.gates.set(id, Tier::P3, meter)?;
        let send = |side: &Side| -> Result<()> {
            side.pin_thread()?;
            (0..100).map(|_| Frame::syn(false, PORT)).try_for_each(|syn| {
                twins.kernel.program.test_run(&syn.bytes())?;
                twins.kernel.program.test_run(&syn.then(ACK, 0, 1, &[]).bytes()).map(drop)
            })
        };
        crate::rig::together(sides, send).into_iter().collect::<Result<()>>()?;
        let after = twins.kernel.counters.service(id)?.tiers[2];
        let (admitted, refilled) = (
            after.admitted - before.admitted,
            start.elapsed().as_nanos() as u64 / u64::from(token),
        );
        assert!(
            (21..=23 + refilled).contains(&admitted),
            "{admitted} admitted on {} CPUs",
            sides.len()
        );
        assert_eq!(after.completed, after.watched);
    }
    Ok(())
}

fn memory_stays_fixed_under_distinct_sources() -> Result<()> {
    endurance::distinct_sources(40_000).map(drop)
}
