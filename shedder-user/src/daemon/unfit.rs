//! A node whose kernel cannot run shedder. Its pod stays up and says why, since one that kept failing would stall every rollout.

use std::time::SystemTime;

use anyhow::Result;
use tokio::sync::{mpsc::Receiver, oneshot::Sender};

use crate::{
    privileges::{self, Capability},
    serve::ctl::{Request, Response},
    status::{self, Status},
    text::printable,
};

pub async fn stand_by(
    refusal: anyhow::Error,
    mut requests: Receiver<(Request, Sender<Response>)>,
    stop: impl Future,
) -> Result<()> {
    privileges::keep_only(Capability::empty())?;
    let why = printable(&format!("nothing on this node is protected: {refusal:#}"));
    log::error!("{why}");
    let status = Status {
        version: env!("CARGO_PKG_VERSION").into(),
        started: status::timestamp(SystemTime::now()),
        unfit: true,
        warnings: vec![why.clone()],
        ..Status::default()
    };
    let answer = async {
        while let Some((request, reply)) = requests.recv().await {
            let _ = reply.send(match request {
                Request::Status => Response::Status(Box::new(status.clone())),
                _ => Response::Failed(why.clone()),
            });
        }
    };
    tokio::select! {
        () = answer => Ok(()),
        _ = stop => Ok(()),
    }
}
