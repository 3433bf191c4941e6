//! The kernel setting that `inherit` needs: accepted sockets take on the DSCP of their handshake.

use std::fs;

use anyhow::{Context, Result};

use crate::config::Config;

pub const SWITCH: &str = "/proc/sys/net/ipv4/tcp_reflect_tos";

/// Turns the setting off again when dropped, if it was this daemon that turned it on.
#[derive(Default)]
pub struct Reflection {
    turned_on: bool,
}

impl Reflection {
    pub fn provide_for(config: &Config) -> Result<Self> {
        let is_on = || fs::read_to_string(SWITCH).is_ok_and(|text| text.trim() == "1");
        if config.services.iter().any(|service| service.inherit && service.replica.is_none())
            && !is_on()
        {
            fs::write(SWITCH, "1").context(
                "`inherit` needs net.ipv4.tcp_reflect_tos, which cannot be set from here; \
                 run `sysctl -w net.ipv4.tcp_reflect_tos=1`",
            )?;
            log::info!("set net.ipv4.tcp_reflect_tos=1, for `inherit`");
            return Ok(Self { turned_on: true });
        }
        Ok(Self::default())
    }

    /// Takes over the duty to turn it off.
    pub fn absorb(&mut self, mut other: Self) {
        self.turned_on |= std::mem::take(&mut other.turned_on);
    }

    pub fn leave_on(&mut self) {
        self.turned_on = false;
    }
}

impl Drop for Reflection {
    fn drop(&mut self) {
        if self.turned_on
            && let Err(error) = fs::write(SWITCH, "0")
        {
            log::warn!("cannot turn net.ipv4.tcp_reflect_tos off again: {error}");
        }
    }
}
