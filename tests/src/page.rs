//! An application's metrics page, whose answer a test sets.

use std::{
    io::{BufRead, BufReader, Write},
    net::{Shutdown, TcpListener},
    sync::{Arc, Mutex},
    thread,
};

use anyhow::Result;

use crate::host::Host;

#[derive(Default)]
struct State {
    /// `None` leaves requests unanswered.
    response: Option<Arc<str>>,
    requests: usize,
}

pub struct Page {
    listener: TcpListener,
    state: Arc<Mutex<State>>,
}

impl Page {
    pub fn start(host: &Host, body: &str) -> Result<Self> {
        let listener = host.enter(|| TcpListener::bind("127.0.0.1:0"))?;
        let page = Self { listener: listener.try_clone()?, state: Arc::default() };
        page.show(body);
        let state = page.state.clone();
        thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut stream in listener.incoming().map_while(Result::ok) {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                let mut state = state.lock().expect("no panic");
                state.requests += 1;
                match &state.response {
                    Some(response) => _ = stream.write_all(response.as_bytes()),
                    None => unanswered.push(stream),
                }
            }
        });
        Ok(page)
    }

    pub fn url(&self) -> Result<String> {
        Ok(format!("http://{}/metrics", self.listener.local_addr()?))
    }

    pub fn show(&self, body: &str) {
        self.answer(Some(&format!(
            "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )));
    }

    /// Sets the whole response.
    pub fn answer(&self, response: Option<&str>) {
        self.state.lock().expect("no panic").response = response.map(Into::into);
    }

    pub fn requests(&self) -> usize {
        self.state.lock().expect("no panic").requests
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // Ends the thread's accept.
        let _ = socket2::SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}
