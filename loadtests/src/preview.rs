//! The first requests of a workload, as text.

use std::fmt::Write;

use anyhow::Result;

use crate::Workload;
use crate::client::Call;
use crate::schedule::Subject;

impl Workload {
    /// The login and the first `count` requests of each kind, as they would be sent. Variables stay
    /// as they are written, since they may be secrets.
    pub fn preview(&self, count: usize) -> Result<String> {
        let mut text = String::new();
        if let Some((_, kind)) = &self.script.login {
            describe(&Call::new(kind, &Subject::Key(0), None), &mut text)?;
        }
        for (kind, tickets) in self.script.kinds.iter().zip(self.tickets_by_kind()) {
            for ticket in tickets.take(count) {
                describe(&Call::new(kind, &ticket?.subject, None), &mut text)?;
            }
        }
        Ok(text)
    }
}

fn describe(call: &Call<'_>, text: &mut String) -> Result<()> {
    write!(text, "  {}: {call}", call.kind.request.name)?;
    if let Some(status) = call.stated_status() {
        write!(text, " (expects {status})")?;
    }
    for (name, value) in &call.headers()? {
        write!(text, "\n      {name}: {}", String::from_utf8_lossy(value.as_bytes()))?;
    }
    for line in call.body().unwrap_or_default().lines() {
        write!(text, "\n      {line}")?;
    }
    Ok(writeln!(text)?)
}
