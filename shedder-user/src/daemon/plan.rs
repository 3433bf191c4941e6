//! A configuration with the slots that it has in the maps.

use std::sync::Arc;

use anyhow::Result;

use crate::{
    config::Config,
    rules::{Compiled, Ids, compile},
};

#[derive(Clone)]
pub struct Plan {
    pub config: Arc<Config>,
    pub ids: Ids,
}

impl Plan {
    pub fn compile(config: Config, earlier: &Ids) -> Result<(Self, Compiled)> {
        let ids = earlier.carried_to(&config);
        let compiled = compile(&config, &ids)?;
        Ok((Self { config: Arc::new(config), ids }, compiled))
    }
}
