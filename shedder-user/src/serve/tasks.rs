//! The tasks that serve the control socket and the metrics.

use std::{net::TcpListener, time::Duration};

use anyhow::Result;
use tokio::sync::{mpsc, oneshot};

use super::{
    accept,
    ctl::{self, ControlSocket, Request, Response},
    metrics_http,
};

type Requests = mpsc::Sender<(Request, oneshot::Sender<Response>)>;

async fn ask(requests: Requests, request: Request) -> Response {
    let (reply, response) = oneshot::channel();
    // If the loop has ended, the reply is dropped and that shows below.
    let _ = requests.send((request, reply)).await;
    response.await.unwrap_or_else(|_| Response::Failed("the daemon is stopping".into()))
}

pub fn spawn_control(control: &ControlSocket, requests: Requests) -> Result<()> {
    let listener = tokio::net::UnixListener::from_std(control.0.listener.try_clone()?)?;
    tokio::spawn(accept::bounded(
        move |context| listener.poll_accept(context).map_ok(|(stream, _)| stream),
        // Long enough for a reload that attaches to an interface.
        Duration::from_secs(30),
        move |stream| {
            let requests = requests.clone();
            async move { _ = ctl::serve(stream, async |request| ask(requests, request).await).await }
        },
    ));
    Ok(())
}

pub fn spawn_metrics(listener: TcpListener, requests: Requests) -> Result<()> {
    listener.set_nonblocking(true)?;
    log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tokio::spawn(accept::bounded(
        move |context| listener.poll_accept(context).map_ok(|(stream, _)| stream),
        Duration::from_secs(5),
        move |stream| {
            let requests = requests.clone();
            metrics_http::serve(stream, move || {
                let response = ask(requests.clone(), Request::Status);
                async {
                    if let Response::Status(status) = response.await { Some(*status) } else { None }
                }
            })
        },
    ));
    Ok(())
}
