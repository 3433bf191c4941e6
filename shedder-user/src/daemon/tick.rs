//! The control thread. It ticks at a raised priority, and does other threads' jobs between ticks.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result};

use super::{survey::Findings, ticker::Ticker};
use crate::{clock, control::TICK};

type Job = Box<dyn FnOnce(&mut Ticker) + Send>;

pub struct Handle {
    jobs: mpsc::Sender<Job>,
    thread: JoinHandle<()>,
}

impl Handle {
    pub async fn call<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Ticker) -> R + Send + 'static,
    ) -> Result<R> {
        let (reply, result) = tokio::sync::oneshot::channel();
        // If the thread has gone, the reply is dropped and that shows below.
        let _ = self.jobs.send(Box::new(|ticker| _ = reply.send(job(ticker))));
        let result = tokio::time::timeout(Duration::from_secs(2), result).await;
        result
            .ok()
            .and_then(Result::ok)
            .context("the control thread does not answer; everything is admitted")
    }

    /// A function that hands the survey's findings over, and says whether the thread is there.
    pub fn findings_sink(&self) -> impl Fn(Findings) -> bool + Send + use<> {
        let jobs = self.jobs.clone();
        move |findings| jobs.send(Box::new(|ticker| ticker.take_findings(findings))).is_ok()
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }
}

fn set_scheduler(policy: i32, priority: i32) -> bool {
    // SAFETY: `sched_param` is plain data, for which zeroes are valid.
    let mut parameters: libc::sched_param = unsafe { std::mem::zeroed() };
    parameters.sched_priority = priority;
    // SAFETY: the handle is the calling thread's, and the parameters outlive the call.
    unsafe { libc::pthread_setschedparam(libc::pthread_self(), policy, &parameters) == 0 }
}

/// Starts the thread at a raised priority. A thread inherits priority and capabilities from its
/// parent, so the caller takes the priority, calls `drop_privileges`, and then gives it back.
pub fn spawn(ticker: Ticker, drop_privileges: impl FnOnce() -> Result<()>) -> Result<Handle> {
    use rustix::process::{getpriority_process, setpriority_process};
    let nice = getpriority_process(None)?;
    // Real time is not to be had in a cgroup without a real-time budget.
    let is_real_time = set_scheduler(libc::SCHED_FIFO, 1);
    if !is_real_time && setpriority_process(None, -20).is_err() {
        log::warn!(
            "the control thread may be late on a busy host: raising its priority needs CAP_SYS_NICE"
        );
    }
    drop_privileges()?;
    let (jobs, inbox) = mpsc::channel();
    let thread = thread::Builder::new().name("tick".into()).spawn(move || run(ticker, &inbox))?;
    if is_real_time {
        set_scheduler(libc::SCHED_OTHER, 0);
    }
    setpriority_process(None, nice)?;
    Ok(Handle { jobs, thread })
}

fn run(mut ticker: Ticker, inbox: &mpsc::Receiver<Job>) {
    let mut due = clock::now();
    loop {
        let now = clock::now();
        if now >= due {
            ticker.tick(now, now - due > TICK);
            // However long that took, a real-time thread must leave the CPU to others.
            due = (due + TICK).max(clock::now() + TICK / 2);
        }
        match inbox.recv_timeout(due.saturating_sub(clock::now())) {
            Ok(job) => job(&mut ticker),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
