//! A value that may be missing for a reason.

use std::{fmt, sync::Arc};

pub type Known<T> = Result<T, Unknown>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unknown {
    /// The first reading is still to come, which is no fault.
    Pending,
    Because(Arc<str>),
}

impl Unknown {
    pub fn fault(&self) -> Option<&Arc<str>> {
        match self {
            Self::Pending => None,
            Self::Because(why) => Some(why),
        }
    }
}

impl From<String> for Unknown {
    fn from(why: String) -> Self {
        Self::Because(why.into())
    }
}

impl From<&str> for Unknown {
    fn from(why: &str) -> Self {
        Self::Because(why.into())
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.fault().map_or("not read yet", |why| why))
    }
}
