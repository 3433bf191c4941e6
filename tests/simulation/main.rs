//! Seeded tests that need no kernel: the engine in closed loop on virtual time, and the parsers.

mod fairness;
mod guard;
mod host;
mod look_alikes;
mod outcome;
mod overloads;
mod parsers;
mod scenario;
mod server;
mod timing;
mod turns;
