//! Accepting proxies' connections, within a fixed budget of descriptors and time.

use std::{cell::RefCell, io, rc::Rc, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, UnixListener},
    runtime::Runtime,
    sync::{mpsc::UnboundedReceiver, oneshot},
    task::{JoinHandle, LocalSet, spawn_local, yield_now},
    time::{Instant, sleep},
};

use super::{
    answer::Desk,
    connection::{self, CurrentDesk, Expiry},
    listener::Listener,
};

/// For all endpoints together. Past it, the one nearest to its expiry goes, and that is one that
/// has never asked if there is any.
const MAX_CONNECTIONS: usize = 2048;
/// So that one pod cannot crowd out the others.
const REPLICA_CONNECTIONS: usize = 256;
const FIRST_PATIENCE: Duration = Duration::from_secs(5);
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Endpoint {
    pub listener: Arc<Listener>,
    pub desk: Arc<Desk>,
    pub is_inside: bool,
}

/// Dropping it ends the task.
struct Task(JoinHandle<io::Result<()>>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Open {
    task: Task,
    expiry: Expiry,
    desk: CurrentDesk,
}

#[derive(Clone, Default)]
struct Connections {
    open: Rc<RefCell<Vec<Open>>>,
    /// Whether this handle adds those of a replica.
    is_inside: bool,
}

/// Leaves fewer than `most` of those that `counts`.
fn make_room(open: &mut Vec<Open>, most: usize, counts: impl Fn(&Open) -> bool) {
    let is_full =
        |open: &[Open]| open.len() >= most && open.iter().filter(|it| counts(it)).count() >= most;
    if is_full(open) {
        open.retain(|it| !it.task.0.is_finished());
    }
    if is_full(open) {
        let counted = (0..open.len()).filter(|at| counts(&open[*at]));
        let idlest = counted.min_by_key(|at| open[*at].expiry.get());
        open.swap_remove(idlest.unwrap_or(0));
    }
}

impl Connections {
    fn add<F: Future<Output = io::Result<()>> + 'static>(
        &self,
        desk: &CurrentDesk,
        serve: impl FnOnce(CurrentDesk, Expiry) -> F,
    ) {
        let mut open = self.open.borrow_mut();
        if self.is_inside {
            make_room(&mut open, REPLICA_CONNECTIONS, |it| Rc::ptr_eq(&it.desk, desk));
        }
        make_room(&mut open, MAX_CONNECTIONS, |_| true);
        let expiry = Rc::new((Instant::now() + FIRST_PATIENCE).into());
        let task = Task(spawn_local(serve(desk.clone(), Rc::clone(&expiry))));
        open.push(Open { task, expiry, desk: desk.clone() });
    }

    fn sweep(&self, served: &[Served]) {
        let now = Instant::now();
        let is_served = |open: &Open| served.iter().any(|it| Rc::ptr_eq(&it.desk, &open.desk));
        self.open.borrow_mut().retain(|open| {
            !open.task.0.is_finished() && now < open.expiry.get() && is_served(open)
        });
    }
}

struct Served {
    listener: Arc<Listener>,
    desk: CurrentDesk,
    _accepting: Task,
}

async fn accept(
    listener: Arc<Listener>,
    desk: CurrentDesk,
    connections: Connections,
) -> io::Result<()> {
    match &*listener {
        Listener::Unix(file) => {
            let listener = UnixListener::from_std(file.listener.try_clone()?)?;
            keep_on(async || {
                let (stream, _) = listener.accept().await?;
                connections
                    .add(&desk, |desk, expiry| connection::serve(stream, None, desk, expiry));
                Ok(())
            })
            .await
        }
        Listener::Loopback(listener) => {
            let listener = TcpListener::from_std(listener.try_clone()?)?;
            keep_on(async || {
                let (stream, peer) = listener.accept().await?;
                connections.add(&desk, |desk, expiry| {
                    connection::serve(stream, Some(peer.ip()), desk, expiry)
                });
                Ok(())
            })
            .await
        }
    }
}

async fn keep_on(accept: impl AsyncFn() -> io::Result<()>) -> io::Result<()> {
    loop {
        match accept().await {
            // A flood of connections must not hold up the answers on open ones.
            Ok(()) => yield_now().await,
            // Out of descriptors or memory: trying again at once would spin.
            Err(_) => sleep(Duration::from_millis(20)).await,
        }
    }
}

/// Serves the endpoints last given, and says when each list is in force.
pub fn run(runtime: &Runtime, mut lists: UnboundedReceiver<(Vec<Endpoint>, oneshot::Sender<()>)>) {
    LocalSet::new().block_on(runtime, async {
        let (connections, mut served) = (Connections::default(), Vec::<Served>::new());
        loop {
            tokio::select! {
                list = lists.recv() => {
                    let Some((endpoints, done)) = list else { return };
                    let mut earlier = std::mem::take(&mut served);
                    for Endpoint { listener, desk, is_inside } in endpoints {
                        served.push(match earlier.iter().position(|it| Arc::ptr_eq(&it.listener, &listener)) {
                            Some(at) => {
                                earlier[at].desk.replace(desk);
                                earlier.swap_remove(at)
                            }
                            None => {
                                let desk = Rc::new(RefCell::new(desk));
                                let accepting = spawn_local(accept(listener.clone(), desk.clone(), Connections { is_inside, ..connections.clone() }));
                                Served { listener, desk, _accepting: Task(accepting) }
                            }
                        });
                    }
                    drop(earlier);
                    connections.sweep(&served);
                    yield_now().await;
                    let _ = done.send(());
                }
                () = sleep(SWEEP_PERIOD), if !served.is_empty() => connections.sweep(&served),
            }
        }
    });
}
