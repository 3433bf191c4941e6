//! The verdict on a segment of an open connection, for `shed = "requests"`.

use super::{
    arrival::{Arrival, has_token, report},
    cut,
    outcome::{Outcome, Reason, Verdict},
};
use crate::{
    Tier,
    bucket::sample_is_due,
    classify::presumed_tier,
    flow::{Flow, FlowHash, Seen},
    maps::{Maps, Sample},
    packet::{ACK, FIN, Frame, Headers, Packet, RST, SYN, is_after},
    quota,
    rules::Action,
    turns::{
        Slot, State,
        ledger::{self, Standing},
        millis,
        reading::{Data, Piece},
        table,
    },
};

/// A segment this far past what was admitted is not the connection's own.
const LONGEST_TURN: u32 = 1 << 24;

/// Whether [`turn`] would do nothing, as for an acknowledgement on a connection that has its slot.
#[inline(always)]
pub(super) fn is_idle(maps: &impl Maps, packet: &Packet) -> bool {
    let Some(settings) = maps.settings() else { return true };
    let Some((slot, _)) = table::find(settings.keys.hash(&packet.tuple, 0), |at| maps.turn(at))
    else {
        return false;
    };
    packet.flags & (FIN | RST) == 0
        && matches!(slot.state.get(), State::OPEN | State::UNPROVEN)
        && (packet.payload_len == 0
            || packet.seq.wrapping_add(packet.payload_len.into()) == slot.end.get())
}

/// `None` leaves the segment alone. `is_multipath` says whether it has an MPTCP option.
#[inline(always)]
pub fn turn(
    frame: &(impl Frame + ?Sized),
    maps: &impl Maps,
    headers: &Headers,
    is_multipath: impl Fn() -> bool,
) -> Option<Outcome> {
    let arrival = Arrival::read(frame, maps, headers).ok()?;
    let (packet, service) = (&arrival.packet, arrival.port.service());
    if !arrival.rules.service(service).sheds_requests() || packet.flags & SYN != 0 {
        return None;
    }
    let hash = maps.settings()?.keys.hash(&packet.tuple, 0);
    let slot = match table::find(hash, |at| maps.turn(at)) {
        Some((slot, _)) => slot,
        None => claim(maps, &arrival, hash, is_multipath)?,
    };
    let end = packet.seq.wrapping_add(packet.payload_len.into());
    let ahead = end.wrapping_sub(slot.end.get());
    let state = slot.state.get();
    if state == State::CLOSED || ahead > LONGEST_TURN {
        return None;
    }
    let is_stopped = matches!(state, State::HELD | State::ABANDONED | State::CUT);
    if packet.flags & (ACK | RST) != ACK {
        if packet.flags & RST != 0 {
            cut::after_reset(maps, &arrival, slot, is_stopped);
        }
        return None;
    }
    let data = Data { frame, headers, packet, slot };
    let (is_new, closes) = (packet.payload_len != 0 && ahead != 0, packet.flags & FIN != 0);
    let (verdict, reason) = if state == State::CUT {
        (cut::answer(maps, &arrival, &data), Reason::Exchange)
    } else if is_stopped {
        if !is_new && !closes {
            return None;
        }
        judge(maps, &arrival, &data, Asked::Again)?
    } else {
        match if is_new { data.piece() } else { Piece::More } {
            Piece::Turn => judge(maps, &arrival, &data, Asked::Afresh)?,
            Piece::Owed => judge(maps, &arrival, &data, Asked::Owed)?,
            Piece::First => {
                let tier = Tier::from_bits(slot.tier.get().into());
                maps.count_turn(service, |counters| counters.tiers[tier.index()].first += 1);
                (Verdict::Pass, Reason::Established)
            }
            Piece::More => (Verdict::Pass, Reason::Established),
        }
    };
    if verdict == Verdict::Pass {
        if is_new {
            data.admit();
        }
        if closes {
            slot.state.set(State::CLOSED);
        }
    }
    let is_judged = !matches!(reason, Reason::Established | Reason::Exchange | Reason::Held);
    let tier = is_judged.then(|| Tier::from_bits(slot.held_tier.get().into()));
    Some(Outcome { verdict, reason, service: Some(service), tier, is_turn: is_judged })
}

/// Gives a slot to a connection that has just been admitted, or to an older one that sends data.
#[inline(always)]
fn claim<'m>(
    maps: &'m impl Maps,
    arrival: &Arrival,
    hash: FlowHash,
    is_multipath: impl Fn() -> bool,
) -> Option<&'m Slot> {
    let (Arrival { rules, packet, port }, now) = (arrival, maps.now());
    if packet.flags & (ACK | FIN | RST) != ACK {
        return None;
    }
    let syn = maps.settings()?.keys.hash(&packet.tuple, packet.seq.wrapping_sub(1));
    let admitted = match Flow::new(maps.flow(syn.flow_slot())?, syn).recall(now) {
        Seen::Admitted { tier, .. } => Some(tier),
        _ if packet.payload_len == 0 => return None,
        _ => None,
    };
    // A subflow is only a part of its connection's stream.
    let slot = table::vacant(hash, |at| maps.turn(at), now, admitted.is_some());
    let Some(slot) = slot.filter(|_| !is_multipath()) else {
        maps.count_turn(port.service(), |counters| counters.untracked += 1);
        return None;
    };
    let source = arrival.source(maps)?;
    // A quota applies to each turn anew, so what it made of the SYN must not stick.
    let tier = admitted.filter(|_| source.group().is_none());
    let tier = tier.unwrap_or_else(|| presumed_tier(rules, *port, source, packet.dscp));
    table::occupy(slot, hash, packet, (now, tier), admitted.is_some());
    Some(slot)
}

#[derive(Clone, Copy, PartialEq)]
enum Asked {
    Afresh,
    Owed,
    /// It is held.
    Again,
}

/// Starts a turn: its tier after the quota, and its time.
#[inline(always)]
fn begin(maps: &impl Maps, arrival: &Arrival, slot: &Slot) -> Option<()> {
    let (source, now) = (arrival.source(maps)?, maps.now());
    let mut tier = Tier::from_bits(slot.tier.get().into());
    if source.is_exempt() {
        tier = Tier::P0;
    } else if let Some(group) = source.group() {
        tier = quota::charge(
            &arrival.rules.quotas[group.index()],
            maps.group_shared(group)?,
            now,
            tier,
        );
    }
    slot.held_tier.set(tier as u8);
    slot.touched.set(millis(now));
    slot.state.set(State::OPEN);
    Some(())
}

#[inline(always)]
fn judge<F: Frame + ?Sized>(
    maps: &impl Maps,
    arrival: &Arrival,
    data: &Data<F>,
    asked: Asked,
) -> Option<(Verdict, Reason)> {
    let (&Data { packet, slot, .. }, service) = (data, arrival.port.service());
    let is_held = asked == Asked::Again;
    if !is_held {
        begin(maps, arrival, slot)?;
    }
    let (settings, gate, shared) =
        (arrival.rules.service(service), maps.gate(service)?, maps.shared(service)?);
    let (tier, now) = (Tier::from_bits(slot.held_tier.get().into()), maps.now());
    let closes = packet.flags & FIN != 0;
    if is_held && closes {
        slot.state.set(State::ABANDONED);
    }
    let is_overdue = millis(now).wrapping_sub(slot.touched.get()) >= settings.max_hold_millis;
    let may_cut = !ledger::is_answering(slot, packet);
    let is_dry_run = settings.dry_run != 0;

    let is_admitted = if asked == Asked::Owed {
        true
    } else if slot.state.get() == State::ABANDONED {
        false
    } else if gate.is_open(now) || is_held && is_dry_run {
        true
    } else if is_overdue {
        !may_cut
    } else if is_after(packet.seq, slot.end.get()) {
        // The first piece speaks for the turn.
        return Some((Verdict::Drop, Reason::Held));
    } else {
        let allowance = gate.meter.turn_allowance(tier, is_held);
        has_token(maps, (service, gate), (now, tier), allowance, || Some(packet.tuple.source))?
    };
    maps.count_turn(service, |counters| {
        let counters = &mut counters.tiers[tier.index()];
        counters.admitted += u64::from(is_admitted);
        counters.again += u64::from(is_held);
        counters.shed_again += u64::from(is_held && !is_admitted);
        let is_shed = !is_admitted && !is_held;
        counters.shed += u64::from(is_shed && !is_dry_run);
        counters.would_shed += u64::from(is_shed && is_dry_run);
    });
    if is_admitted {
        gate.charge_turn(&shared.bucket, now, tier);
        slot.state.set(State::OPEN);
        return Some((Verdict::Pass, Reason::Admitted));
    }
    if !is_held {
        if sample_is_due(&shared.next_refusal_sample, &maps.all_services().refusal_samples, now) {
            report(maps, &packet.tuple, service, tier, Sample::REFUSAL);
        }
        if is_dry_run {
            return Some((Verdict::Pass, Reason::DryRun));
        }
        slot.state.set(if closes { State::ABANDONED } else { State::HELD });
    }

    let action = settings.action(Tier::from_bits(slot.tier.get().into()));
    let must_end = is_overdue || slot.state.get() == State::ABANDONED;
    let verdict = if may_cut && (must_end || action != Action::Drop) {
        let has_503 =
            action == Action::Http503 && ledger::standing(slot, packet) == Standing::Settled;
        cut::end(maps, arrival, data, has_503, must_end)
    } else {
        Verdict::Drop
    };
    Some((verdict, if is_held { Reason::Held } else { Reason::Refused }))
}
