//! Random conversations in each protocol, with where their requests begin and end.

mod http1;
mod http2;
mod mysql;
mod postgres;
mod redis;
mod tls;

use fastrand::Rng;
use shedder_common::protocol::Side;

type Writer = fn(&mut Transcript);

pub const PROTOCOLS: [(&str, Writer); 6] = [
    ("http1", http1::write),
    ("http2", http2::write),
    ("tls", tls::write),
    ("postgres", postgres::write),
    ("mysql", mysql::write),
    ("redis", redis::write),
];

/// By the numbers of messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub begun: usize,
    pub asked: usize,
    pub ended: usize,
    pub has_failed: bool,
}

/// A message here is all that one side writes at once.
pub struct Transcript {
    pub messages: Vec<(Side, Vec<u8>)>,
    /// In the order in which they were asked.
    pub requests: Vec<Request>,
    /// The message that began one which never ends.
    pub unfinished: Option<usize>,
    /// The length of a PROXY header before the client's first message.
    pub header_len: usize,
    random: Rng,
}

impl Transcript {
    pub fn new(write: Writer, seed: u64) -> Self {
        let random = Rng::with_seed(seed).fork();
        let mut it = Self {
            messages: Vec::new(),
            requests: Vec::new(),
            unfinished: None,
            header_len: 0,
            random,
        };
        write(&mut it);
        let header: &[u8] = match seed % 4 {
            0 => b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 80\r\n",
            1 => b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\xc0\0\x02\x01\x9c\x40\0\x50",
            _ => b"",
        };
        it.header_len = header.len();
        let first = it.messages.iter_mut().find(|(side, _)| *side == Side::Client);
        first.expect("a client speaks").1.splice(..0, header.iter().copied());
        it
    }

    fn client(&mut self, parts: &[&[u8]]) -> usize {
        self.messages.push((Side::Client, parts.concat()));
        self.messages.len() - 1
    }

    fn server(&mut self, parts: &[&[u8]]) -> usize {
        self.messages.push((Side::Server, parts.concat()));
        self.messages.len() - 1
    }

    /// A request that began with this message has ended with the last.
    fn end(&mut self, asked: usize) -> &mut Request {
        let ended = self.messages.len() - 1;
        self.requests.push_mut(Request { begun: asked, asked, ended, has_failed: false })
    }

    /// The cases below `count`, in a random order.
    fn each_of(&mut self, count: u8) -> Vec<u8> {
        let mut cases: Vec<_> = (0..count).collect();
        self.random.shuffle(&mut cases);
        cases
    }

    /// Data that looks like messages.
    fn decoy(&mut self, like: &[u8]) -> Vec<u8> {
        like.iter().copied().cycle().take(self.random.usize(1..120)).collect()
    }
}
