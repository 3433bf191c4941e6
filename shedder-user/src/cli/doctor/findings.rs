//! What was found, line by line.

use crate::text::printable;

#[derive(Default)]
pub struct Findings {
    pub text: String,
    pub failures: usize,
}

impl Findings {
    fn add(&mut self, label: &str, subject: &str, found: &str, fix: Option<&str>) {
        self.text += &format!("{label:4}  {}: {}\n", printable(subject), printable(found));
        self.text.extend(fix.map(|fix| format!("      fix: {}\n", printable(fix))));
    }

    pub fn ok(&mut self, subject: &str, found: &str) {
        self.add("ok", subject, found, None);
    }

    pub fn warn(&mut self, subject: &str, found: &str, fix: &str) {
        self.add("warn", subject, found, Some(fix));
    }

    /// Something that keeps `shedder run` from starting.
    pub fn fail(&mut self, subject: &str, found: &str, fix: &str) {
        self.failures += 1;
        self.add("FAIL", subject, found, Some(fix));
    }
}

/// Splits one of shedder's messages, which give the cause and then the fix.
pub fn cause_and_fix<'a>(message: &'a str, otherwise: &'a str) -> (&'a str, &'a str) {
    message.split_once("; ").unwrap_or((message, otherwise))
}
