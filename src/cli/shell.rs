//! The SQL shell.

use std::collections::BTreeSet;

use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{CompletionType, Config, Context, Editor, Helper};
use weir::{Result, Script, Session};

use super::console::Console;
use super::{failed_to, report};

const KEYWORDS: &str = "SELECT FROM WHERE GROUP HAVING ORDER LIMIT JOIN UNION DISTINCT INTERVAL CREATE TABLE STREAM VIEW \
    WATERMARK INSERT OVERWRITE VALUES COPY DROP SHOW DESCRIBE EXPLAIN EMIT CHANGES FINAL";

pub fn run(console: &Console) -> Result<()> {
    let config = Config::builder().completion_type(CompletionType::List).history_ignore_space(true).build();
    let mut editor = Editor::<Names, FileHistory>::with_config(config).map_err(failed_to("start the shell"))?;
    editor.set_helper(Some(Names(console.session.clone())));
    // The shell works without its history, so a home that cannot be written is no error.
    let history = std::env::home_dir().map(|home| home.join(".weir_history"));
    if let Some(path) = &history {
        let _ = editor.load_history(path);
    }
    eprintln!("End a statement with `;`. Tab completes names, Ctrl-C stops a query, and Ctrl-D leaves.");
    loop {
        match editor.readline("weir> ") {
            Ok(line) if is_exit_command(&line) => return Ok(()),
            Ok(line) => {
                let _ = editor.add_history_entry(weir::hide_secrets(&line));
                if let Some(path) = &history {
                    let _ = editor.append_history(path);
                }
                if let Err(error) = console.run(vec![Script::new("shell", &line)]).result {
                    report::error(&error);
                }
            }
            Err(ReadlineError::Interrupted) => {}
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(failed_to("read the terminal")(error)),
        }
    }
}

fn is_exit_command(line: &str) -> bool {
    ["exit", "quit", "\\q"].contains(&line.trim().trim_end_matches(';').to_lowercase().as_str())
}

struct Names(Session);

impl Completer for Names {
    type Candidate = Pair;

    fn complete(&self, line: &str, position: usize, _: &Context) -> rustyline::Result<(usize, Vec<Pair>)> {
        let before = &line[..position];
        if before.matches('\'').count() % 2 == 1 {
            return FilenameCompleter::new().complete_path(line, position);
        }
        let start = before.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len();
        let typed = before[start..].to_lowercase();
        let names = self.0.names().into_iter().chain(KEYWORDS.split(' ').map(str::to_owned));
        let fitting: BTreeSet<String> = names.filter(|name| name.to_lowercase().starts_with(&typed)).collect();
        let candidate = |name: &String| Pair { display: report::printable(name), replacement: report::printable(name) };
        Ok((start, fitting.iter().map(candidate).collect()))
    }
}

impl Validator for Names {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let input = context.input();
        let is_whole = input.trim().is_empty() || is_exit_command(input) || Script::from(input).is_complete();
        Ok(if is_whole { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Hinter for Names {
    type Hint = String;
}

impl Highlighter for Names {}

impl Helper for Names {}
