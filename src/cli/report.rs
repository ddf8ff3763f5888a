//! Errors and notices, on standard error.

use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write as _};
use std::sync::{Arc, OnceLock};

use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource, Report};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::screen::Screen;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object to a line
    Json,
}

pub static LOG_FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// The line to log, if logs are to be JSON.
fn as_json(level: Level, target: &str, message: &str) -> Option<String> {
    if LOG_FORMAT.get() != Some(&LogFormat::Json) {
        return None;
    }
    let timestamp = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Micros, true);
    let line =
        serde_json::json!({ "timestamp": timestamp, "level": level.as_str(), "target": target, "message": message });
    Some(line.to_string())
}

/// `text` with control characters spelled out, so that data cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

pub fn error(error: &weir::Error) {
    // An error from before the first session was made without the connectors' rules for secrets.
    if let Some(line) = as_json(Level::ERROR, "weir", &weir::hide_secrets(&error.to_string())) {
        let _ = writeln!(io::stderr(), "{line}");
        return;
    }
    let mut diagnostic = MietteDiagnostic::new(printable(&weir::hide_secrets(error.message())));
    diagnostic.help = error.help().map(|help| printable(&weir::hide_secrets(help)));
    let report = match error.place() {
        Some(place) => Report::new(diagnostic.with_label(LabeledSpan::underline(place.range.clone())))
            .with_source_code(NamedSource::new(&place.script, place.text.to_string())),
        None => Report::new(diagnostic),
    };
    let coloured = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let mut theme = if coloured { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
    theme.characters.error = "error:".into();
    let mut text = String::new();
    let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false).with_context_lines(1);
    let _ = handler.render_report(&mut text, report.as_ref());
    let _ = writeln!(io::stderr(), "{}", text.trim());
}

/// Shows the library's notices above the live part of `screen`.
pub fn show_notices(screen: Arc<Screen>) {
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Notices(screen)));
}

struct Notices(Arc<Screen>);

impl<S: Subscriber> Layer<S> for Notices {
    fn enabled(&self, metadata: &tracing::Metadata, _: Context<S>) -> bool {
        metadata.target().starts_with("weir") && *metadata.level() <= Level::INFO
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut message = String::new();
        event.record(&mut |_: &_, value: &dyn fmt::Debug| {
            let _ = write!(message, "{value:?}");
        });
        show(&self.0, *event.metadata().level(), event.metadata().target(), &weir::hide_secrets(&message));
    }
}

/// Shows a notice as it is, for the one secret that is meant for whoever started weir: the dashboard's token.
pub fn notice_with_secret(screen: &Screen, message: &str) {
    show(screen, Level::INFO, "weir", message);
}

fn show(screen: &Screen, level: Level, target: &str, message: &str) {
    let label = if level == Level::INFO { "" } else { "warning: " };
    let line = as_json(level, target, message).unwrap_or(label.to_owned() + &printable(message));
    let _ = screen.above(|| writeln!(io::stderr(), "{line}"));
}
