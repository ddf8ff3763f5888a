//! The part of the terminal that is redrawn: live tables, and a status line or progress bar.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;
use weir::Summary;

/// How often the screen is redrawn.
pub const FRAME: Duration = Duration::from_millis(100);

/// Work that ends sooner than this draws nothing.
const QUIET_START: Duration = Duration::from_millis(400);

/// The rate in the status line is that of so long a time.
const RATE_WINDOW: Duration = Duration::from_secs(2);

/// The lines of the terminal that live tables leave for the status and the prompt.
const RESERVED_LINES: usize = 3;

/// The lines of a live table that are not rows: its names, its rule, and the count of the rows left out.
const TABLE_FRAME_LINES: usize = 3;

/// How large one live table may be.
pub struct TableSize {
    /// In terminal columns.
    pub width: usize,
    pub rows: usize,
}

pub struct Screen {
    /// `None` where there is no terminal to draw on.
    bar: Option<ProgressBar>,
    stdout_is_terminal: bool,
    tables: Mutex<BTreeMap<usize, String>>,
    /// The rows read, at each frame within [`RATE_WINDOW`].
    history: Mutex<VecDeque<(Instant, u64)>>,
}

impl Screen {
    pub fn new() -> Self {
        let stdout_is_terminal = io::stdout().is_terminal();
        // A pipe's reader may print to the same terminal, and its lines would be drawn over.
        let stdout = io::stdout().as_fd().try_clone_to_owned().map(std::fs::File::from);
        let is_alone = stdout_is_terminal || stdout.and_then(|it| it.metadata()).is_ok_and(|it| it.is_file());
        let target = if io::stderr().is_terminal() {
            is_alone.then(ProgressDrawTarget::stderr)
        } else {
            stdout_is_terminal.then(ProgressDrawTarget::stdout)
        };
        let bar = target.filter(|target| !target.is_hidden()).map(|target| ProgressBar::with_draw_target(None, target));
        let screen = Self { bar, stdout_is_terminal, tables: Mutex::default(), history: Mutex::default() };
        screen.clear();
        screen
    }

    /// Whether there is anything to redraw.
    pub fn is_drawn(&self) -> bool {
        self.bar.is_some()
    }

    /// Whether results can be shown as tables that change in place.
    pub fn is_live(&self) -> bool {
        self.is_drawn() && self.stdout_is_terminal
    }

    /// The live tables share the terminal's height equally.
    pub fn table_size(&self) -> TableSize {
        let (width, height) = terminal_size::terminal_size().map_or((80, 24), |(width, height)| (width.0, height.0));
        let lines = usize::from(height).saturating_sub(RESERVED_LINES) / self.tables.lock().len().max(1);
        TableSize { width: width.into(), rows: lines.saturating_sub(TABLE_FRAME_LINES).max(1) }
    }

    /// Does some printing that stays, above the part that is redrawn.
    pub fn above<T>(&self, print: impl FnOnce() -> T) -> T {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    /// Writes results to standard output.
    pub fn print(&self, bytes: &[u8]) -> io::Result<()> {
        let print = || io::Write::write_all(&mut io::stdout(), bytes);
        if self.stdout_is_terminal && !bytes.is_empty() { self.above(print) } else { print() }
    }

    /// Sets, or removes, the live table of a query.
    pub fn show_table(&self, query: usize, table: Option<String>) {
        let mut tables = self.tables.lock();
        match table {
            Some(table) => tables.insert(query, table),
            None => tables.remove(&query),
        };
        if let Some(bar) = &self.bar {
            bar.set_prefix(tables.values().map(String::as_str).collect::<String>());
        }
    }

    pub fn show_status(&self, summary: &Summary, started: Instant) {
        let Some(bar) = &self.bar else { return };
        let mut history = self.history.lock();
        history.push_back((Instant::now(), summary.rows_read));
        let (since, rows_then) = history[0];
        if since.elapsed() > RATE_WINDOW {
            history.pop_front();
        }
        if started.elapsed() < QUIET_START {
            return;
        }
        let rate = summary.rows_read.saturating_sub(rows_then) as f64 / since.elapsed().max(FRAME).as_secs_f64();
        let mut status = format!("{} rows · {} rows/s", HumanCount(summary.rows_read), HumanCount(rate.round() as u64));
        if !summary.lag.is_zero() {
            status += &format!(" · lag {:.1} ms", summary.lag.as_secs_f64() * 1e3);
        }
        let has_end = summary.bytes_read < summary.bytes_expected;
        self.set_template(if has_end {
            "{prefix}{bar:24} {percent}% · {wide_msg:.dim}"
        } else {
            "{prefix}{wide_msg:.dim}"
        });
        bar.update(|state| {
            state.set_len(summary.bytes_expected);
            state.set_pos(summary.bytes_read);
        });
        bar.set_message(format!(
            "{status} · {} late · {} bad",
            HumanCount(summary.rows_late),
            HumanCount(summary.rows_bad)
        ));
    }

    /// Takes the status line away.
    pub fn clear(&self) {
        self.history.lock().clear();
        self.set_template("{prefix}");
        if let Some(bar) = &self.bar {
            bar.force_draw();
        }
    }

    fn set_template(&self, template: &str) {
        if let (Some(bar), Ok(style)) = (&self.bar, ProgressStyle::with_template(template)) {
            bar.set_style(style);
        }
    }
}
