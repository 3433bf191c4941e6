//! The daemon: a supervisor that loads, attaches and takes requests, and the threads that control.

mod archive;
mod endpoints;
mod evict;
mod forwarding;
mod handover;
mod incident_log;
mod installation;
mod links;
mod nesting;
mod options;
mod pace;
mod pause;
mod plan;
mod quotas;
mod reflect;
mod replicas;
mod report;
mod run;
mod selection;
mod shed_sources;
mod summary;
mod supervisor;
mod threads;
mod timed_links;
mod unfit;
mod unparsed;

pub use forwarding::forwarding_warning;
pub use options::Options;
pub use run::run;
