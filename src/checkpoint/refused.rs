//! Rows that a sink has refused, on their way to the rejects file exactly once.
//!
//! A sink stores what it refused of a write together with that write's marker. So for as long as the write is in the
//! checkpoint's last record, a later run learns of its refusals again. They are therefore put into the record that
//! follows it, and only then into the file.

use super::Rejects;
use crate::Error;
use crate::connectors::sink::{RefusedRow, SinkId};
use crate::observe::{Observer, RejectKind, RejectMaker};

/// The rows that one sink has refused of one write.
pub struct Refused {
    sink: String,
    /// Never empty.
    rows: Vec<RefusedRow>,
    pub stops_job: bool,
}

impl Refused {
    /// `None` if there are no `rows`.
    pub fn new(sink: &SinkId, rows: Vec<RefusedRow>, stops_job: bool) -> Option<Self> {
        (!rows.is_empty()).then(|| Self { sink: sink.to_string(), rows, stops_job })
    }

    /// Counts the rows, warns of them, and adds their lines to `rejects`.
    pub fn report(&self, observer: &Observer, rejects: &mut Rejects) {
        let mut maker = RejectMaker::new(&self.sink);
        for (is_open, lines) in [(false, &mut rejects.lines), (true, &mut rejects.open)] {
            let rows = self.rows.iter().filter(|row| row.is_open == is_open);
            let made: Vec<_> = rows.map(|row| maker.make(RejectKind::Result, None, &row.reason, &row.text)).collect();
            lines.extend(observer.reject_results_apart(&made));
        }
    }

    /// The error for a job that is not to set such rows aside.
    pub fn failure(&self) -> Error {
        let first = &self.rows[0];
        let text = String::from_utf8_lossy(&first.text).escape_debug().to_string();
        Error::in_data(format!("{} refuses the row `{text:.100}`: {}", self.sink, first.reason))
            .with_help("mend the row or leave it out; or set `on_bad_row = 'reject'` to set such rows aside and go on")
    }
}
