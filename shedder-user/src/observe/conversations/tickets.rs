//! The lengths of a service's TLS 1.3 session tickets, which on the wire look like answers.
//!
//! A ticket is the server's first record after the handshake, and either comes before any request
//! or is followed by more with nothing asked in between.

/// Tickets vary in length with the server's name and the client's offer.
const LENGTHS: usize = 16;
/// The evidence at which a length counts as a ticket's, and the most that it can gather.
const CONVINCED: u8 = 2;
const MAX_EVIDENCE: u8 = 16;
/// How many doubtful first records are left unjudged, before unknown lengths count as answers.
const LESSONS: u8 = 4;

#[derive(Clone, Default)]
pub struct Tickets {
    /// Each length, with the evidence for it.
    lengths: [(u16, u8); LENGTHS],
    doubts: u8,
}

impl Tickets {
    fn has(&self, len: u16) -> bool {
        self.lengths.iter().any(|&(known, evidence)| known == len && evidence >= CONVINCED)
    }

    /// Counts a doubtful record, and says whether it is too soon to judge it.
    fn is_still_learning(&mut self) -> bool {
        self.doubts = self.doubts.saturating_add(1);
        self.doubts <= LESSONS
    }

    /// The client asked again after nothing but this record, so it was probably the answer.
    fn note_alone(&mut self, len: u16) {
        for (_, evidence) in self.lengths.iter_mut().filter(|(known, _)| *known == len) {
            *evidence /= 2;
        }
    }

    fn add(&mut self, len: u16, amount: u8) {
        if let Some((_, evidence)) = self.lengths.iter_mut().find(|(known, _)| *known == len) {
            *evidence = MAX_EVIDENCE.min(*evidence + amount);
        } else if let Some(weakest) = self.lengths.iter_mut().min_by_key(|(_, evidence)| *evidence)
        {
            // Old lengths wear away one by one, so that a stray record displaces no good one.
            *weakest =
                if weakest.1 > CONVINCED { (weakest.0, weakest.1 - 1) } else { (len, amount) };
        }
    }
}

/// The first records of one connection after its handshake.
#[derive(Clone, Copy, Default)]
pub struct FirstRecords {
    /// The length of the first, until it is known whether more follows unasked, as it does after a ticket.
    doubtful: Option<u16>,
    has_begun: bool,
}

impl FirstRecords {
    pub fn is_in_doubt(&self) -> bool {
        self.doubtful.is_some()
    }

    pub fn note_request(&mut self, tickets: &mut Tickets) {
        self.doubtful.take().into_iter().for_each(|len| tickets.note_alone(len));
    }

    pub fn note_more(&mut self, tickets: &mut Tickets) {
        self.doubtful.take().into_iter().for_each(|len| tickets.add(len, 1));
    }

    /// Of a record that may be a ticket. `None` if it is too soon to tell.
    pub fn is_answer(&mut self, len: u16, is_asked: bool, tickets: &mut Tickets) -> Option<bool> {
        self.note_more(tickets);
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if is_first && !is_asked {
            tickets.add(len, CONVINCED);
        }
        self.doubtful = (is_first && is_asked).then_some(len);
        if !is_asked || tickets.has(len) {
            return Some(false);
        }
        (!is_first || !tickets.is_still_learning()).then_some(true)
    }
}
