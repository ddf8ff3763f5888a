//! `weir check`.

use std::io::{self, Write};
use std::path::PathBuf;

use futures::TryStreamExt;
use weir::{Options, Result, Session};

use super::report::printable;
use super::run::{Scripts, runtime};

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    scripts: Scripts,
    /// Show the sizes of the checkpoint here [default: where `weir run` would keep it]
    #[arg(long, value_name = "DIR", conflicts_with = "batch")]
    state: Option<PathBuf>,
}

pub fn command(Check { scripts, state }: Check) -> Result<()> {
    let (scripts, options) = scripts.read()?;
    runtime(&options)?.block_on(async {
        let mut run = Session::new(Options { check_only: true, state, ..options })?.run(scripts);
        while let Some(mut rows) = run.try_next().await? {
            let mut text = String::new();
            while let Some(batch) = rows.try_next().await? {
                text.extend(
                    weir::cell_text(batch.column(0))?.into_iter().flatten().map(|line| printable(&line) + "\n"),
                );
            }
            let _ = writeln!(io::stdout(), "{text}");
        }
        Ok(())
    })
}
