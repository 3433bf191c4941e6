//! Seeded tests that need no kernel: the engine in closed loop on virtual time, and the parsers.

mod guard;
mod host;
mod known_misses;
mod outcome;
mod overloads;
mod parsers;
mod scenario;
mod server;
