//! The configuration: a file and flags, checked into types that the rest can trust.

pub mod annotations;
mod check;
mod checked;
mod conflict;
mod decide;
mod decode;
mod dscp;
mod error;
mod file;
mod flags;
mod load;
mod port;
mod prefix;
mod route;
mod scrape;
mod signal;
mod socket;
#[cfg(test)]
mod tests;
mod unit;
mod value;

pub use checked::{Config, Ladder, Quota, Replica, Service, SourceRule};
pub use decide::{Decide, Listen};
pub use dscp::NamedDscp;
pub use error::ConfigError;
pub use flags::Source;
pub use load::{DEFAULT_PATH, MAX_FILE_BYTES};
pub use port::{LIFELINES, PortSpec, protocol_name};
pub use prefix::Prefix;
pub use route::{MAX_ROUTES, Route};
pub use scrape::{Page, Scrape, Series};
pub use signal::{Signal, SignalKind};
pub use socket::SocketName;
pub use unit::Unit;
pub use value::{
    ActionName, Attach, Combine, InterfaceName, Law, MetricsAddress, Mode, QuotaLimit, Rate, Shed,
    parse_duration,
};
