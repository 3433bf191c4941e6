//! Sharing a tier between sources, through the real bucket at a fixed rate.

use std::net::IpAddr;

use lab::frame::Frame;
use shedder::{
    config::Source,
    rules::{Ids, compile, native::NativeMaps},
};
use shedder_common::{
    Tier,
    gate::Meter,
    rules::ServiceId,
    verdict::{Verdict, decide},
};

const CAPACITY: f64 = 200.0;
const TOKEN: u32 = 5_000_000;
const SECONDS: f64 = 40.0;
/// The first of them are left out.
const UNSETTLED: f64 = 2.0;

struct Outcome {
    /// What each group is served, as a share of its demand and of capacity.
    shares: Vec<[f64; 2]>,
    /// The mean of what waits at a server that works at the bucket's rate.
    backlog: f64,
}

/// Beside P1 at half of capacity. A group is so many sources that together ask for so many capacities.
fn run(groups: &[(u32, f64)], v6: bool, is_fair: bool) -> Outcome {
    let config =
        Source::default().parse("[[service]]\nname = 'a'\nports = ['1=P1', '2=P2']").unwrap();
    let mut maps = NativeMaps::new(compile(&config, &Ids::default().carried_to(&config)).unwrap());
    let meter = Meter {
        cost_ns: [TOKEN; 4],
        allowance_ns: [Meter::UNLIMITED, Meter::UNLIMITED, 2 * TOKEN, 0, 0],
        max_debt_ns: 150 * TOKEN,
        quiet_lead_ns: u32::from(is_fair) * 26 * TOKEN,
        ..Meter::NONE
    };
    let (mut random, mut now) = (fastrand::Rng::with_seed(1), 0.0);
    let all = [groups, &[(1, 0.5)]].concat();
    let (load, mut counts) = (all.iter().map(|it| it.1).sum::<f64>(), vec![[0.0; 2]; all.len()]);
    let (mut waiting, mut waited) = (0.0_f64, 0.0);
    while now < SECONDS {
        let gap = -(1.0 - random.f64()).ln() / (load * CAPACITY);
        now += gap;
        waited += waiting * gap;
        maps.set_time((1e9 * (100.0 + now)) as u64);
        maps.set_gate(ServiceId::from_bits(0), Tier::P2, meter);
        let mut draw = random.f64() * load;
        let is_drawn = |group: &(u32, f64)| {
            draw -= group.1;
            draw < 0.0
        };
        let group = all.iter().position(is_drawn).unwrap_or_default();
        let number = 10 << 24 | (group as u32) << 16 | random.u32(..all[group].0);
        let source = match v6 {
            true => IpAddr::from((u128::from(number) << 64 | random.u128(..1 << 64)).to_be_bytes()),
            false => IpAddr::from(number.to_be_bytes()),
        };
        let syn = Frame::syn(v6, if group == groups.len() { 1 } else { 2 }).sent_by(source);
        let passes = decide(&syn.bytes()[..], &maps).verdict == Verdict::Pass;
        waiting = (waiting - gap * CAPACITY).max(0.0) + f64::from(passes);
        if now > UNSETTLED {
            counts[group] = [counts[group][0] + 1.0, counts[group][1] + f64::from(passes)];
        }
    }
    let shares =
        |[asked, passed]: &[f64; 2]| [passed / asked, passed / (SECONDS - UNSETTLED) / CAPACITY];
    Outcome { shares: counts.iter().map(shares).collect(), backlog: waited / SECONDS }
}

#[test]
fn a_quiet_source_is_served_in_full_beside_heavy_ones() {
    for (heavy, quiet, v6) in [(1, 0.145, false), (1, 0.145, true), (10, 0.015, false)] {
        let groups = [(heavy, 4.35), (1, quiet)];
        let [fair, unfair] = [true, false].map(|is_fair| run(&groups, v6, is_fair).shares);
        assert!(fair[1][0] >= 0.99 && unfair[1][0] < 0.3, "{fair:?} {unfair:?}");
        assert_eq!(fair[2][0], 1.0);
    }
}

#[test]
fn heavy_sources_split_the_rest_evenly() {
    let shares = run(&[(1, 4.0), (1, 0.8)], false, true).shares;
    assert!((0.7..1.4).contains(&(shares[0][1] / shares[1][1])), "{shares:?}");
}

#[test]
fn one_balancer_or_a_thousand_equal_sources_get_as_much_as_without_it() {
    for sources in [1, 1000] {
        let [fair, unfair] =
            [true, false].map(|is_fair| run(&[(sources, 4.5)], false, is_fair).shares[0][1]);
        assert!((fair - unfair).abs() < 0.01, "{fair} {unfair}");
    }
}

#[test]
fn a_crowd_of_equals_does_not_use_up_the_lead_of_the_quiet() {
    let [fair, unfair] = [true, false].map(|is_fair| run(&[(1000, 4.5)], false, is_fair).backlog);
    assert!(fair - unfair < 1.0, "{fair} {unfair}");
}
