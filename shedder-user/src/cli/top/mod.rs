//! `shedder top`.

mod history;
mod view;

use std::{
    io::IsTerminal,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use history::History;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
    widgets::Paragraph,
};

use super::client::Daemon;
use crate::{config::ConfigError, status::Status};

const REFRESH: Duration = Duration::from_millis(500);

/// Watch pressure, signals and what is shed, live
#[derive(clap::Args)]
pub struct Top {
    #[command(flatten)]
    daemon: Daemon,
}

impl Top {
    pub fn run(self) -> Result<()> {
        if !std::io::stdout().is_terminal() {
            bail!(ConfigError(
                "top needs a terminal; for scripts use `shedder status --json`".into()
            ));
        }
        let mut history = History::default();
        history.add(Instant::now(), Ok(self.daemon.status()?));
        // In a thread, so that keys work while a hung daemon is being waited for.
        let (sender, updates) = mpsc::channel();
        thread::spawn(move || {
            thread::sleep(REFRESH);
            while sender.send((self.daemon.status(), Instant::now())).is_ok() {
                thread::sleep(REFRESH);
            }
        });
        let outcome = watch(&mut ratatui::try_init()?, history, &updates);
        ratatui::restore();
        outcome
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    mut history: History,
    updates: &mpsc::Receiver<(Result<Status>, Instant)>,
) -> Result<()> {
    // Until a key is pressed, the service under the most pressure is shown.
    let mut chosen = None;
    loop {
        updates.try_iter().for_each(|(status, at)| history.add(at, status));
        let last = history.status.services.len().saturating_sub(1);
        let selected = chosen.unwrap_or_else(|| history.most_pressed()).min(last);
        terminal.draw(|frame| {
            let area = frame.area();
            frame.render_widget(
                Paragraph::new(view::screen(
                    &history,
                    selected,
                    area.width.into(),
                    area.height.into(),
                )),
                area,
            );
        })?;
        if event::poll(Duration::from_millis(100))?
            && let Event::Key(key) = event::read()?
        {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Up | KeyCode::Char('k') => chosen = Some(selected.saturating_sub(1)),
                KeyCode::Down | KeyCode::Char('j') => chosen = Some(selected + 1),
                _ => {}
            }
        }
    }
}
