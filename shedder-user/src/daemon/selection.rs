//! Which services and replicas a command is for.

use std::fmt;

use super::plan::Slot;
use crate::{
    config::{Config, ConfigError, Service},
    text,
};

/// The default is all of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub service: Option<String>,
    pub replica: Option<String>,
}

impl Selection {
    pub fn has(&self, service: &Service) -> bool {
        let replica = service.replica.as_ref().map(|replica| &replica.name);
        self.service.as_ref().is_none_or(|name| name == service.family())
            && (self.replica.is_none() || self.replica.as_ref() == replica)
    }

    /// It is an error unless it names something. A service in the file need have no replica yet.
    pub fn check(&self, written: &Config, slots: &[Slot]) -> Result<(), ConfigError> {
        let all = || slots.iter().map(|slot| &*slot.service).chain(&written.services);
        if *self == Self::default() || all().any(|service| self.has(service)) {
            return Ok(());
        }
        let of_service = Self { replica: None, ..self.clone() };
        let (kind, name, mut known): (_, _, Vec<&str>) = match (&self.service, &self.replica) {
            (Some(name), _) if !all().any(|it| of_service.has(it)) => {
                ("service", name, all().map(Service::family).collect())
            }
            (service, replica) => {
                let replicas =
                    all().filter(|it| of_service.has(it)).filter_map(|it| it.replica.as_ref());
                (
                    "replica",
                    replica.as_ref().or(service.as_ref()).expect("it names one"),
                    replicas.map(|it| &*it.name).collect(),
                )
            }
        };
        known.sort_unstable();
        known.dedup();
        let known = if known.is_empty() { "none".into() } else { text::list(known) };
        Err(ConfigError(format!("there is no {kind} {name:?}; the daemon has {known}")))
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.service, &self.replica) {
            (None, None) => f.write_str("every service"),
            (Some(service), None) => write!(f, "service {service}"),
            (None, Some(replica)) => write!(f, "replica {replica}"),
            (Some(service), Some(replica)) => {
                write!(f, "service {}", text::replica_label(service, replica))
            }
        }
    }
}
